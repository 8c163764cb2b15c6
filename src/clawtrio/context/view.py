"""A branch as a model is shown it: three roles, dated user messages, and tool results that fit."""

from __future__ import annotations

from datetime import UTC, datetime, tzinfo
from functools import lru_cache
from typing import Final

from msgspec.structs import replace

from clawtrio.config.resolved import Agent
from clawtrio.context.estimate import cap_content, equal_share, estimate_content, result_tokens
from clawtrio.context.mend import is_transcript_only
from clawtrio.context.prune import prune
from clawtrio.messages import (
    AssistantMessage,
    BashExecution,
    BranchSummary,
    CompactionSummary,
    CustomMessage,
    Message,
    ModelMessage,
    Text,
    Thinking,
    ToolResult,
    UserMessage,
)
from clawtrio.transcript.branch import Branch

BATCH_SHARE: Final = 0.4
"""Of the window, for all the results of one reply. Compaction cannot part them, so together they must fit."""
_DAYS: Final = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_YEAR_9000_MS: Final = 221_845_392_000_000


def model_messages(branch: Branch, agent: Agent, window: int, now_ms: int) -> list[ModelMessage]:
    """The messages for the next request, before `mend`."""
    messages: list[ModelMessage] = []
    batch: dict[int, ToolResult] = {}
    for at, item in enumerate(branch.items):
        message = item.message
        if type(message) is ToolResult:
            batch[len(messages)] = message
            messages.append(message)
        elif isinstance(message, UserMessage):
            messages.append(_dated(message, agent.timezone))
        elif type(message) is AssistantMessage:
            if is_transcript_only(message):
                continue
            if batch:
                _cap_batch(messages, batch, window)
                batch = {}
            messages.append(_without_stale_thinking(message) if at < branch.compacted_through else message)
        elif spoken := as_user_message(message):
            messages.append(spoken)
    if batch:
        _cap_batch(messages, batch, window)
    return prune(messages, agent.context_pruning, window, now_ms)


def as_user_message(message: Message) -> UserMessage | None:
    """What a model is told of a message whose role it does not know."""
    match message:
        case CompactionSummary():
            text = f"The earlier part of this conversation, in summary:\n<summary>\n{message.summary}\n</summary>"
        case BranchSummary():
            text = f"The conversation took another path here, then came back:\n<summary>\n{message.summary}\n</summary>"
        case BashExecution(exclude_from_context=False):
            ending = "It was cancelled." if message.cancelled else f"Its exit code was {message.exit_code}."
            known = message.cancelled or message.exit_code is not None
            text = f"I ran `{message.command}`.\n<output>\n{message.output}\n</output>\n{ending if known else ''}"
        case CustomMessage():
            return UserMessage(message.content, message.timestamp)
        case _:
            return None
    return UserMessage(text.rstrip(), message.timestamp)


@lru_cache(maxsize=8192)  # Every request dates the same messages again.
def _date_label(minute: int, zone: tzinfo | None) -> str:
    moment = datetime.fromtimestamp(minute * 60, UTC).astimezone(zone)
    return f"[{_DAYS[moment.weekday()]} {moment:%Y-%m-%d %H:%M %Z}] "


def date_label(timestamp: int, zone: tzinfo | None) -> str:
    """`[Sat 2027-01-02 08:37 UTC] `, or nothing if the time is not known."""
    return _date_label(timestamp // 60_000, zone) if 0 < timestamp < _YEAR_9000_MS else ""


def _dated(message: UserMessage, zone: tzinfo | None) -> UserMessage:
    """The model learns the time from the messages, which never change, and not from the system prompt."""
    content, label = message.content, date_label(message.timestamp, zone)
    if not label:
        return UserMessage(content, message.timestamp)
    if isinstance(content, str):
        return UserMessage(label + content, message.timestamp)
    if content and isinstance(content[0], Text):
        return UserMessage((Text(label + content[0].text), *content[1:]), message.timestamp)
    return UserMessage((Text(label), *content), message.timestamp)


def _without_stale_thinking(message: AssistantMessage) -> AssistantMessage:
    """Anthropic's signatures are bound to what came before them, which a compaction has replaced."""
    if message.api != "anthropic-messages":
        return message
    content = tuple(block for block in message.content if type(block) is not Thinking)
    return message if len(content) == len(message.content) else replace(message, content=content)


def _cap_batch(messages: list[ModelMessage], batch: dict[int, ToolResult], window: int) -> None:
    """Cut the largest results of one reply to an equal size, at which all of them fit."""
    sizes = [estimate_content(result.content) for result in batch.values()]
    limit = result_tokens(window)
    if sum(sizes) <= limit:
        return
    limit = min(limit, equal_share(sizes, int(window * BATCH_SHARE)))
    for at, result in batch.items():
        if (content := cap_content(result.content, limit)) is not result.content:
            messages[at] = replace(result, content=content)
