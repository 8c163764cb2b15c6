"""What a run leaves behind: an outcome for each of its messages, and the counters of the session's row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Final, Literal

import trio
from msgspec import Struct, structs

from clawtrio.context.estimate import context_tokens
from clawtrio.engine.conversation import LiveConversation
from clawtrio.engine.ledger import Ledger
from clawtrio.engine.supervision import marking
from clawtrio.envelope import Inbound, Outcome, Status
from clawtrio.keys import chat_type, is_common
from clawtrio.storage.rows import RowChanges

_ROW_STATUS: Final = {"answered": "done", "aborted": "killed", "failed": "failed"}


class Ending(Struct, frozen=True):
    status: Literal["answered", "aborted", "failed"]
    reason: str | None = None
    is_stored: bool = False
    """The transcript says so already, from before a restart."""


def first_fields(message: Inbound) -> tuple[str, RowChanges]:
    """The key of a message's session, and what its row begins with if it is new."""
    key = message.session_key
    return key, {"chatType": chat_type(key), "channel": message.route.channel, **marking(None, (), message)}


def outcomes_of(
    ledger: Ledger, messages: Sequence[Inbound], ending: Ending, conversation: LiveConversation | None
) -> list[Outcome]:
    """The first message carries the reply and its cost. The others name it."""
    text = conversation.reply.text if conversation else ""
    status: Status = "silent" if ending.status == "answered" and not text else ending.status
    lead, *joined = (ledger.outcome(message, status, reason=ending.reason) for message in messages)
    if conversation:
        usages = [answer.usage for answer in conversation.answers]
        lead = structs.replace(
            lead,
            input_tokens=sum(usage.all_input for usage in usages),
            output_tokens=sum(usage.output for usage in usages),
            cost_usd=sum(usage.cost.total for usage in usages),
        )
        footer = _usage_footer(lead, conversation.claim.row.response_usage) if status == "answered" else ""
        lead = structs.replace(lead, text=text + footer)
    return [lead, *(structs.replace(outcome, answered_by=lead.run_id) for outcome in joined)]


def row_after_run(conversation: LiveConversation, ending: Ending, now_ms: int) -> RowChanges:
    runtime_ms = round((trio.current_time() - conversation.pulse.began_s) * 1000)
    changes: dict[str, Any] = {
        "status": "timeout" if ending.reason == "timeout" else _ROW_STATUS[ending.status],
        "startedAt": now_ms - runtime_ms,
        "endedAt": now_ms,
        "runtimeMs": runtime_ms,
        "systemSent": True,
        "abortedLastRun": ending.status == "aborted",
        "contextTokens": conversation.job.models[0].context_window,
    }
    if conversation.answers:
        changes |= _counters(conversation)
    latest = conversation.taken[-1]
    if not latest.options.background:
        route = latest.route
        changes["lastInteractionAt"] = max(latest.accepted_at, conversation.claim.row.session_started_at or 0)
        # Neither the terminal nor a guest in the owner's session takes over the chat to which announcements go.
        if route.to and (latest.sender.owner or not is_common(latest.session_key)):
            target = {
                "channel": route.channel,
                "to": route.to,
                "accountId": route.account_id,
                "threadId": route.thread_id,
            }
            changes |= {f"last{name[0].upper()}{name[1:]}": value for name, value in target.items()}
            changes["deliveryContext"] = {name: value for name, value in target.items() if value}
    return changes


def _counters(conversation: LiveConversation) -> RowChanges:
    """Tokens are summed over the run's calls, but the context is only as large as the last one."""
    answers, last = conversation.answers, conversation.answers[-1]
    return {
        "modelProvider": last.provider,
        "model": last.model,
        "inputTokens": sum(answer.usage.input for answer in answers),
        "outputTokens": sum(answer.usage.output for answer in answers),
        "cacheRead": last.usage.cache_read,
        "cacheWrite": last.usage.cache_write,
        "totalTokens": last.usage.prompt or context_tokens(conversation.claim.branch, conversation.job.overhead_tokens),
        "totalTokensFresh": True,
        "estimatedCostUsd": sum(answer.usage.cost.total for answer in answers),
    }


def _usage_footer(outcome: Outcome, level: str | None) -> str:
    if level not in ("on", "tokens", "full"):
        return ""
    more = f", ${outcome.cost_usd:.4f}, session {outcome.session_key}" if level == "full" else ""
    return f"\n\nUsage: {outcome.input_tokens:,} in, {outcome.output_tokens:,} out{more}"
