"""Asks a model for a summary of messages, however many there are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Final

import trio

from clawtrio.config.resolved import Agent
from clawtrio.context.silence import visible_text
from clawtrio.context.summary import SUMMARY_SYSTEM_PROMPT, render, summary_budget, take_piece
from clawtrio.engine.core import Core
from clawtrio.errors import ModelError
from clawtrio.messages import Message, UserMessage, text_of
from clawtrio.providers.api import Model, OnDelta, Request

SMALLEST_PIECE_TOKENS: Final = 256

Ask = Callable[[str, str | None], str]
"""Makes the prompt from a piece of the conversation and the summary so far."""


def preferring(core: Core, agent: Agent, ref: str | None, models: Sequence[Model]) -> list[Model]:
    """A model configured for housekeeping, with the session's own behind it so that its failure wedges nothing."""
    with suppress(ModelError):
        if ref:
            preferred = core.models.chain(agent, ref)
            return [*preferred, *(model for model in models if model not in preferred)]
    return list(models)


async def summarise(
    core: Core,
    agent: Agent,
    session_models: Sequence[Model],
    messages: Sequence[Message],
    ask: Ask,
    so_far: str | None = None,
    on_delta: OnDelta = lambda _: None,
    *,
    profile: str | None,
) -> str:
    """Raises `ModelError` unless every piece got a summary with words in it."""
    settings = agent.compaction
    models = preferring(core, agent, settings.model, session_models)
    window = min(models[0].context_window, session_models[0].context_window)
    piece_tokens, summary_tokens = summary_budget(settings, window, models[0].max_tokens)
    rest = await trio.to_thread.run_sync(render, messages)
    brevity = ""
    while rest:
        piece, after = take_piece(rest, piece_tokens)
        question = UserMessage(ask(piece, so_far) + brevity, core.clock())
        request = Request(model=models[0], system=SUMMARY_SYSTEM_PROMPT, messages=[question], max_tokens=summary_tokens)
        try:
            with trio.fail_after(settings.timeout_seconds):
                answer = await core.meter.complete(models, request, on_delta, profile=profile)
        except trio.TooSlowError:
            raise ModelError(f"The summary took more than {settings.timeout_seconds:g} s.", "timeout") from None
        except ModelError as error:
            if error.fault != "overflow" or piece_tokens <= SMALLEST_PIECE_TOKENS:
                raise
            piece_tokens //= 2  # The window is smaller than configured, or the text denser than estimated.
            continue
        if answer.stop_reason == "length" and not brevity:
            # Its last sections are missing. A model that rambles on even now is taken as it is, or nothing would fit.
            brevity = f"\n\nWrite at most {summary_tokens // 3} words, and put the facts first."
            continue
        so_far, rest = visible_text(text_of(answer.content)).strip(), after
        if not any(map(str.isalnum, so_far)):
            raise ModelError("The summary was blank.")
    return so_far or "Nothing of note was said."
