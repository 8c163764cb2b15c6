"""The providers and models that need no config. `docs/models.md` names the sources of these figures."""

from __future__ import annotations

import re
from typing import Any, Final, NamedTuple

from msgspec import structs

from clawtrio.config.models import ModelSettings, Price
from clawtrio.messages import Cost, Usage


class KnownProvider(NamedTuple):
    api: str
    base_url: str
    key_variables: tuple[str, ...]
    default_model: str | None = None
    compat: dict[str, Any] = {}  # noqa: RUF012


_CHAT: Final = "openai-completions"

PROVIDERS: Final = {
    "anthropic": KnownProvider(
        "anthropic-messages", "https://api.anthropic.com", ("ANTHROPIC_API_KEY",), "claude-sonnet-5"
    ),
    "openai": KnownProvider("openai-responses", "https://api.openai.com/v1", ("OPENAI_API_KEY",), "gpt-6-sol"),
    "google": KnownProvider(
        "google-generative-ai",
        "https://generativelanguage.googleapis.com/v1beta",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        "gemini-3.7-flash",
    ),
    "openrouter": KnownProvider(_CHAT, "https://openrouter.ai/api/v1", ("OPENROUTER_API_KEY",), "openrouter/auto"),
    "xai": KnownProvider(
        "openai-responses",
        "https://api.x.ai/v1",
        ("XAI_API_KEY",),
        "grok-4.7",
        {"supportsReasoningEffort": False, "supportsTemperature": True},
    ),
    "deepseek": KnownProvider(
        _CHAT,
        "https://api.deepseek.com",
        ("DEEPSEEK_API_KEY",),
        "deepseek-v4-pro",
        {"thinkingFormat": "deepseek", "requiresReasoningContentOnAssistantMessages": True},
    ),
    "mistral": KnownProvider(
        _CHAT,
        "https://api.mistral.ai/v1",
        ("MISTRAL_API_KEY",),
        "mistral-medium-latest",
        {"supportsReasoningEffort": False},
    ),
    "groq": KnownProvider(_CHAT, "https://api.groq.com/openai/v1", ("GROQ_API_KEY",)),
    "cerebras": KnownProvider(_CHAT, "https://api.cerebras.ai/v1", ("CEREBRAS_API_KEY",)),
    "together": KnownProvider(_CHAT, "https://api.together.xyz/v1", ("TOGETHER_API_KEY",)),
    "ollama": KnownProvider("ollama", "http://127.0.0.1:11434", ("OLLAMA_API_KEY",)),
}
"""In the order in which they are tried for a default model."""

# The id, the window, the output limit, then dollars for a million tokens: input, output, cache read, cache write.
# A dash is a limit that no source gives, and leaves it to the default.
_MODELS: Final = {
    "anthropic": """
        claude-fable-5-2        1000000 128000  8     40    0.2   10
        claude-fable-5-1        1000000 128000  10    50    0.25  12.5
        claude-fable-5          1000000 128000  10    50    1     12.5
        claude-opus-5-6         -       -       4     20    0.2   5
        claude-opus-5-5         1000000 128000  4     20    0.2   5
        claude-opus-5           1000000 128000  5     25    0.5   6.25
        claude-opus-4-8         1000000 128000  5     25    0.5   6.25
        claude-opus-4-7         1000000 128000  5     25    0.5   6.25
        claude-opus-4-6         1000000 128000  5     25    0.5   6.25
        claude-opus-4-5         200000  64000   5     25    0.5   6.25
        claude-sonnet-5-6       -       -       2     10    0.1   2.5
        claude-sonnet-5-5       1000000 128000  2     10    0.1   2.5
        claude-sonnet-5         1000000 128000  2     10    0.2   2.5
        claude-sonnet-4-6       1000000 128000  3     15    0.3   3.75
        claude-haiku-5-5        1000000 128000  0.1   0.5   0.01  0.125
        claude-haiku-4-5        200000  64000   1     5     0.1   1.25""",
    "openai": """
        gpt-6.3-astra           1050000 128000  8     40    0.4   10
        gpt-6.2-astra           1050000 128000  8     40    0.4   10
        gpt-6.2-sol             1050000 128000  2     10    0.1   2.5
        gpt-6.1-sol             1050000 128000  2     10    0.1   2.5
        gpt-6.1-terra           1050000 128000  1     5     0.05  1.25
        gpt-6-astra             1050000 128000  10    50    1     12.5
        gpt-6-sol               1050000 128000  2     10    0.2   2.5
        gpt-6-luna              1050000 128000  0.1   0.5   0.01  0.125
        gpt-5.6                 1050000 128000  5     30    0.5   6.25
        gpt-5.6-sol             1050000 128000  5     30    0.5   6.25
        gpt-5.6-terra           1050000 128000  2     12    0.2   2.5
        gpt-5.6-luna            1050000 128000  0.2   1.2   0.02  0.25
        gpt-5.5                 1050000 128000  5     30    0.5   0
        gpt-5.4                 1050000 128000  2.5   15    0.25  0
        gpt-5.4-mini            400000  128000  0.75  4.5   0.075 0
        gpt-5.4-nano            400000  128000  0.2   1.25  0.02  0""",
    "google": """
        gemini-3.8-flash        1048576 65536   0.75  3.75  0.075 0
        gemini-3.7-flash        1048576 65536   0.75  3.75  0.075 0
        gemini-3.6-flash        1048576 65536   0.75  3.75  0.075 0
        gemini-3.5-flash        1048576 65536   1.5   9     0.15  0
        gemini-3.5-flash-lite   1048576 65536   0.3   2.5   0.03  0
        gemini-3.1-pro-preview  1048576 65536   2     12    0.2   0
        gemini-3.1-flash-lite   1048576 65536   0.25  1.5   0.025 0
        gemini-3-flash-preview  1048576 65536   0.5   3     0.05  0""",
    "xai": """
        grok-4.7                500000  64000   2     6     0.5   0
        grok-4.3                1000000 64000   1.25  2.5   0.2   0""",
    "deepseek": """
        deepseek-v4-pro         1000000 393216  1.32  3.96  0.044 0
        deepseek-flash          1000000 393216  0.3   1.2   0.006 0""",
    "mistral": """
        mistral-medium-latest   262144  8192    1.5   7.5   0.15  0
        mistral-small-latest    262144  16384   0.15  0.6   0.015 0""",
}
_TEXT_ONLY: Final = ("deepseek-v4-pro",)
_EFFORTS: Final = {
    r"gpt-6.*-astra|gpt-6\.\d-sol|grok-4\.7": ("low", "medium", "high", "xhigh"),
    r"gpt-.*": ("none", "low", "medium", "high", "xhigh"),
    r"grok-4\.3": ("none", "low", "medium", "high"),
    r"mistral-.*": ("high",),  # `none` is their default, and an alias may lead to a model that refuses the field.
}
"""The reasoning efforts that the models above take. The first match counts."""

OPENAI_PROMPT_TOKENS: Final = 272_000
"""A longer prompt is refused by the smaller models, and costs more than the listed price with the larger ones."""


def known_models(provider: str) -> list[ModelSettings]:
    return [_model(provider, *line.split()) for line in _MODELS.get(provider, "").strip().splitlines()]


def _model(provider: str, model_id: str, window: str, max_tokens: str, *prices: str) -> ModelSettings:
    efforts = next((levels for pattern, levels in _EFFORTS.items() if re.fullmatch(pattern, model_id)), None)
    return ModelSettings(
        id=model_id,
        context_window=None if window == "-" else int(window),
        context_tokens=OPENAI_PROMPT_TOKENS if provider == "openai" else None,
        max_tokens=None if max_tokens == "-" else int(max_tokens),
        reasoning=True,
        input=("text",) if model_id in _TEXT_ONLY else ("text", "image"),
        cost=Price(*map(float, prices)),
        compat={"supportsReasoningEffort": True, "supportedReasoningEfforts": efforts} if efforts else {},
    )


def undated(model_id: str) -> str:
    """The model that a dated snapshot has its window and its prices from."""
    return re.sub(r"-20\d\d-?\d\d-?\d\d$", "", model_id.lower())


def price_of(model: ModelSettings) -> Cost:
    return Cost(*structs.astuple(model.cost or Price()))


def priority_factor(model_id: str) -> float:
    """How many times the listed price OpenAI's priority tier costs."""
    return 2.5 if undated(model_id) == "gpt-5.5" else 2


def priced(usage: Usage, price: Cost, factor: float = 1) -> Usage:
    """A cost that the provider itself reports is kept."""
    parts = (
        factor * usage.input * price.input / 1e6,
        factor * usage.output * price.output / 1e6,
        factor * usage.cache_read * price.cache_read / 1e6,
        factor * usage.cache_write * price.cache_write / 1e6,
    )
    cost = usage.cost if usage.cost.total else Cost(*parts, sum(parts))
    return structs.replace(usage, total_tokens=usage.total_tokens or usage.prompt + usage.output, cost=cost)
