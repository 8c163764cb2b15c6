"""Shortens old tool results in a request, at moments when the provider's prompt cache has expired anyway.

Such a moment shows as a pause between the times of two messages. What is pruned depends only on the messages before
the last pause, so it needs no stored state and stays the same until the next one.
"""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from clawtrio.config.agents import ContextPruning, SoftTrim
from clawtrio.config.policy import matches
from clawtrio.context.estimate import estimate, without_middle
from clawtrio.messages import AssistantMessage, ModelMessage, Text, ToolResult, UserMessage


def prune(messages: list[ModelMessage], settings: ContextPruning, window: int, now_ms: int) -> list[ModelMessage]:
    if settings.mode == "off":
        return messages
    old = messages[: _last_pause(messages, settings.ttl.total_seconds() * 1000, now_ms)]
    tokens = sum(map(estimate, old))
    if tokens < settings.soft_trim_ratio * window:
        return messages

    results = _candidates(old, settings)
    for at, result in results.items():
        if (trimmed := _trimmed(result, settings.soft_trim)) is not result:
            tokens += estimate(trimmed) - estimate(result)
            results[at] = trimmed
    if settings.hard_clear.enabled and 4 * sum(map(estimate, results.values())) >= settings.min_prunable_tool_chars:
        placeholder = (Text(settings.hard_clear.placeholder),)
        for at, result in results.items():
            if tokens < settings.hard_clear_ratio * window:
                break
            cleared = replace(result, content=placeholder)
            if (saved := estimate(result) - estimate(cleared)) > 0:
                tokens -= saved
                results[at] = cleared
    return [results.get(at, message) for at, message in enumerate(messages)]


def _last_pause(messages: Sequence[ModelMessage], ttl_ms: float, now_ms: int) -> int:
    """How many of the messages came before the last pause of `ttl_ms` or more."""
    pause = latest = 0
    for at, message in enumerate(messages):
        if (time := message.timestamp) > latest:
            if latest and time - latest >= ttl_ms:
                pause = at
            latest = time
    return len(messages) if latest and now_ms - latest >= ttl_ms else pause


def _candidates(old: Sequence[ModelMessage], settings: ContextPruning) -> dict[int, ToolResult]:
    """The results that may be pruned, oldest first, by their place."""
    replies = [at for at, message in enumerate(old) if type(message) is AssistantMessage]
    if len(replies) < settings.keep_last_assistants:
        return {}
    end = replies[-settings.keep_last_assistants] if settings.keep_last_assistants else len(old)
    start = next((at for at, message in enumerate(old) if type(message) is UserMessage), end)
    results = {at: message for at, message in enumerate(old[start:end], start) if type(message) is ToolResult}
    allow, deny = settings.tools.allow or ("*",), settings.tools.deny
    names = {result.tool_name for result in results.values()}
    names = {name for name in names if matches(allow, name) and not matches(deny, name)}
    return {at: result for at, result in results.items() if result.tool_name in names}


def _trimmed(result: ToolResult, trim: SoftTrim) -> ToolResult:
    parts = [block.text if isinstance(block, Text) else "[An old image is left out here.]" for block in result.content]
    text = "\n".join(parts)
    if len(text) > trim.max_chars:
        text = without_middle(text, trim.head_chars, trim.tail_chars)
    content = (Text(text),)
    return result if content == result.content else replace(result, content=content)
