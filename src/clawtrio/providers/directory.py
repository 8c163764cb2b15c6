"""Which models there are, and which one a name means: the config laid over the catalog. No I/O."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any, Final

from msgspec import structs

from clawtrio.config.models import ModelSettings, ProviderSettings
from clawtrio.config.resolved import Agent, Config
from clawtrio.errors import InvalidRequest, ModelError
from clawtrio.providers.api import Model, Provider
from clawtrio.providers.catalog import PROVIDERS, known_models, price_of, undated

DEFAULT_WINDOW: Final = 200_000
DEFAULT_OLLAMA_WINDOW: Final = 32_768
"""Ollama sets memory aside for the whole window."""
DEFAULT_MAX_TOKENS: Final = 8192
CUSTOM_API: Final = "custom"
MAX_CHOICES_SHOWN: Final = 40
CODEX: Final = "codex"
CLAUDE_CLI: Final = "claude-cli"
_MAKERS: Final = {CODEX: "openai", CLAUDE_CLI: "anthropic"}
_RUNTIME_ALIASES: Final = {"codex-app-server": CODEX, **dict.fromkeys(("auto", "pi", "openclaw", "embedded"))}

_log = logging.getLogger(__name__)


class Directory:
    """Provider names are in lower case here."""

    def __init__(self, config: Config, own: Mapping[str, Provider]) -> None:
        self._config = config
        self._own = own
        self._providers = {name.strip().lower(): settings for name, settings in config.models.providers.items()}
        backends = (name for agent in config.agents_by_id.values() for name in agent.settings.cli_backends)
        self._programs = {*(_MAKERS.keys() - self._providers.keys() - own.keys()), *map(str.lower, backends)}
        self._listings: dict[str, dict[str, ModelSettings]] = {}
        self._chains: dict[str, list[Model]] = {}

    def provider(self, name: str) -> ProviderSettings:
        return self._providers.get(name) or ProviderSettings()

    def settings(self, provider: str, model_id: str) -> ModelSettings:
        listing = self._listing(provider)
        if found := listing.get(model_id.lower()):
            return found
        if original := listing.get(undated(model_id)):
            return structs.replace(original, id=model_id, name=None)
        return self._with_provider_limits(provider, ModelSettings(model_id))

    def base_url(self, provider: str, model_id: str) -> str:
        known = PROVIDERS.get(provider)
        given = self.settings(provider, model_id).base_url or self.provider(provider).base_url
        return (given or (known.base_url if known else "")).strip().rstrip("/")

    def resolve(self, ref: str, agent: Agent) -> Model:
        if (model := self._find(ref, agent)) is not None and (
            self._is_named(model, agent) or self._is_open(model, agent)
        ):
            return model
        choices = [choice.ref for choice in self.available(agent)]
        shown = ", ".join(choices[:MAX_CHOICES_SHOWN]) + (", …" if len(choices) > MAX_CHOICES_SHOWN else "")
        problem = "is not among this agent's models" if model and agent.models else "is not known"
        raise InvalidRequest(
            f"The model {ref.strip()[:200]!r} {problem}. {f'The choices are: {shown}. ' if shown else ''}"
            "To add one, list it under models.providers or agents.defaults.models in the config."
        )

    def available(self, agent: Agent) -> list[Model]:
        refs = self._named(agent)
        if not agent.models or any(name.endswith("/*") for name in agent.models):
            providers = dict.fromkeys([*self._providers, *filter(self._has_key, PROVIDERS)])
            refs += [f"{name}/{model.id}" for name in providers for model in self._listing(name).values()]
        found = [model for ref in refs if (model := self._find(ref, agent))]
        allowed = [model for model in found if self._is_open(model, agent) or self._is_named(model, agent)]
        return list({model.ref: model for model in allowed}.values())

    def chain(self, agent: Agent, chosen: str | None) -> list[Model]:
        if chosen:
            try:
                return [self.resolve(chosen, agent)]
            except InvalidRequest as error:
                raise ModelError(str(error), "not_found") from None
        if agent.id not in self._chains:
            self._chains[agent.id] = self._configured_chain(agent)
        return list(self._chains[agent.id])

    def _configured_chain(self, agent: Agent) -> list[Model]:
        refs = [ref for ref in (agent.model or self._default(), *agent.fallbacks) if ref]
        if not refs:
            variables = ", ".join(known.key_variables[0] for known in PROVIDERS.values() if known.default_model)
            raise ModelError(
                f"No model is set. Run `clawtrio setup`, or put an API key in one of the variables {variables} (in the "
                f"environment, or as a line NAME=key in {self._config.state_dir / '.env'}) and start again. "
                "For a local model, set "
                f'{{agents: {{defaults: {{model: "ollama/<name>"}}}}}} in {self._config.path}.',
                "not_found",
            )
        found = {ref: self._find(ref, agent) for ref in refs}
        models = {model.ref: model for model in found.values() if model}
        if unknown := [ref for ref, model in found.items() if model is None]:
            problem = (
                f"No provider is known for the model {', '.join(unknown)} in {self._config.path}. Write it as "
                f"provider/model, with a provider from models.providers or one of: {', '.join(PROVIDERS)}."
            )
            if not models:
                raise ModelError(problem, "not_found")
            _log.warning("%s", problem)
        return list(models.values())

    def _default(self) -> str | None:
        for name, provider in self._providers.items():
            if provider.models:
                return f"{name}/{provider.models[0].id}"
        for name, known in PROVIDERS.items():
            if known.default_model and self._has_key(name):
                return f"{name}/{known.default_model}"
        return None

    def _has_key(self, provider: str) -> bool:
        config = self._config
        return bool(
            any(config.environ.get(name, "").strip() for name in PROVIDERS[provider].key_variables)
            or self.provider(provider).api_key
            or any(profile.provider == provider for profile in config.auth.profiles.values())
        )

    def _named(self, agent: Agent) -> list[str]:
        """The models that the agent's config names. They exist on the word of whoever wrote it."""
        refs = [agent.model or self._default(), *agent.fallbacks, *agent.models]
        refs += [agent.compaction.model, agent.compaction.memory_flush.model, agent.settings.subagents.primary]
        refs += [agent.settings.heartbeat.model] if agent.settings.heartbeat else []
        return [ref for ref in refs if ref and not ref.endswith("/*")]

    def _is_named(self, model: Model, agent: Agent) -> bool:
        return any(self._split(ref, agent) == (model.provider, model.id) for ref in self._named(agent))

    def _is_open(self, model: Model, agent: Agent) -> bool:
        """Whether the model may be chosen without being named."""
        if agent.models and not any(name.strip().lower() == f"{model.provider}/*" for name in agent.models):
            return False
        if model.provider in self._programs:  # The program knows its own models. The id will be one of its arguments.
            return not model.id.startswith("-")
        listing = self._listing(model.provider)
        # For a provider that lists nothing, `provider/*` is the only way to open all of its models.
        return model.provider in self._own or model.id.lower() in listing or bool(agent.models and not listing)

    def _split(self, ref: str, agent: Agent) -> tuple[str, str] | None:
        """The provider and the id that a name stands for, spelled as the config or the catalog spells them."""
        ref = ref.strip()
        aliases = {listed.alias.strip().lower(): name for name, listed in agent.models.items() if listed.alias}
        ref = aliases.get(ref.lower(), ref).strip()
        provider, _, model_id = ref.partition("/")
        provider = provider.lower()
        named = [name.strip().partition("/") for name in self._named(agent)]
        spelled = {(name.lower(), its_id.lower()): its_id for name, _, its_id in named if its_id}
        if not model_id or not self._is_provider(provider):
            # A bare id, which may hold a slash too. The agent's own providers have the first claim on it.
            order = [*(name for name, _ in spelled), *self._providers, *PROVIDERS]
            owners = (name for name in order if (name, ref.lower()) in spelled or ref.lower() in self._listing(name))
            provider, model_id = next(owners, ""), ref
            if not provider and len(self._own) == 1 and ref == (agent.model or "").strip():
                provider = next(iter(self._own))
        if not self._is_provider(provider):
            return None
        if (provider, model_id.lower()) == ("openrouter", "auto"):  # How OpenClaw's configs name OpenRouter's router.
            return provider, "openrouter/auto"
        listed = self._listing(provider).get(model_id.lower())
        return provider, listed.id if listed else spelled.get((provider, model_id.lower()), model_id)

    def _is_provider(self, name: str) -> bool:
        return name in self._providers or name in PROVIDERS or name in self._own or name in self._programs

    def _listing(self, provider: str) -> dict[str, ModelSettings]:
        """The provider's models by their ids in lower case."""
        if provider not in self._listings:
            catalog = known_models(_MAKERS.get(provider, provider))
            known = {model.id: self._with_provider_limits(provider, model) for model in catalog}
            listing = dict(known) if self._config.models.mode == "merge" else {}
            for model in self.provider(provider).models:
                base = known.get(model.id.lower()) or self._with_provider_limits(provider, model)
                given = {name: value for name, value in structs.asdict(model).items() if value is not None}
                if model.context_window:  # The catalog's cap must not undo a window that was set on purpose.
                    given["context_tokens"] = model.context_tokens or self.provider(provider).context_tokens
                listing[model.id.lower()] = structs.replace(base, **given | {"compat": base.compat | model.compat})
            self._listings[provider] = listing
        return self._listings[provider]

    def _with_provider_limits(self, provider: str, model: ModelSettings) -> ModelSettings:
        general = self.provider(provider)
        return structs.replace(
            model,
            context_window=general.context_window or model.context_window,
            context_tokens=general.context_tokens or (None if general.context_window else model.context_tokens),
            max_tokens=general.max_tokens or model.max_tokens,
        )

    def _api(self, provider: str, model_id: str) -> str:
        default = CUSTOM_API if provider in self._own else PROVIDERS[provider].api if provider in PROVIDERS else None
        api = self.provider(provider).api or default or "openai-completions"
        if api == "openai-completions" and self.base_url(provider, model_id).endswith(":11434/v1"):
            api = "ollama"  # That is Ollama's port, where this API would silently drop context.
        return self.settings(provider, model_id).api or api

    def _runtime(self, provider: str, model_id: str, agent: Agent) -> str | None:
        listed = [each for ref, each in agent.models.items() if self._split(ref, agent) == (provider, model_id)]
        listed += [each for ref, each in agent.models.items() if ref.strip().lower() == f"{provider}/*"]
        general = self.settings(provider, model_id).agent_runtime, self.provider(provider).agent_runtime
        names = (each.id for each in (*(one.agent_runtime for one in listed), *general) if each and each.id)
        name = provider if provider in self._programs else next(names, "auto").strip().lower()
        return _RUNTIME_ALIASES.get(name, name)

    def _find(self, ref: str, agent: Agent) -> Model | None:
        if (name := self._split(ref, agent)) is None:
            return None
        provider, model_id = name
        settings = self.settings(provider, model_id)
        own, known = self._own.get(provider), PROVIDERS.get(provider)
        params: dict[str, Any] = {**settings.params, **agent.settings.params}
        for listed_ref, listed in agent.models.items():
            if listed.params and self._split(listed_ref, agent) == name:
                params |= listed.params
        max_tokens = params.get("maxTokens")
        api = self._api(provider, model_id)
        usual_window = DEFAULT_OLLAMA_WINDOW if api == "ollama" else DEFAULT_WINDOW
        window = settings.context_window or getattr(own, "context_window", None) or usual_window
        capped = min(window, settings.context_tokens or window, agent.context_tokens or window)
        if api == "ollama":  # There the window is what we ask for.
            window = asked if type(asked := params.get("num_ctx")) is int and asked > 0 else capped
            capped = min(capped, window)
        is_multimodal = own is not None or (provider in ("anthropic", "openai", "google"))
        return Model(
            provider=provider,
            id=model_id,
            name=settings.name or model_id,
            api=api,
            context_window=capped,
            uncapped_window=window if capped < window else None,
            max_tokens=max_tokens if isinstance(max_tokens, int) else settings.max_tokens or DEFAULT_MAX_TOKENS,
            reasoning=bool(settings.reasoning),
            sees_images=is_multimodal if settings.input is None else "image" in settings.input,
            price=price_of(settings),
            agent_id=agent.id,
            runtime=self._runtime(provider, model_id, agent),
            params=params,
            compat=(known.compat if known else {}) | settings.compat,
        )
