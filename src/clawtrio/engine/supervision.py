"""The mark of a session that strangers have written in.

Their words stay in its context, and in its summaries, until it is reset. So any later call of a tool may be their idea,
whoever sent the message that began the turn.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final, Literal

from msgspec import structs

from clawtrio.envelope import Inbound
from clawtrio.keys import chat_type
from clawtrio.messages import AssistantMessage, CompactionSummary, ToolResult, UserMessage
from clawtrio.storage.rows import RowChanges, SessionRow
from clawtrio.transcript.branch import Branch, Item

FIELD: Final = "supervised"
WEBHOOK_SENDER_ID: Final = "hook"

Mark = Literal["all", "background"]
"""In which turns the owner's tools need approval."""


def mark_of(row: SessionRow | None) -> Mark | None:
    stored = row.stored.get(FIELD) if row else None
    return "background" if stored == "background" else "all" if stored else None


def marking(row: SessionRow | None, context: Sequence[Item], message: Inbound) -> RowChanges:
    """What must be stored in the row before the message enters the transcript."""
    if mark_of(row) == "all":
        return {}
    # A group's own message is attributed, and says by `supervised` whether the group admits guests. No other can tell.
    if chat_type(message.session_key) != "direct" and not message.options.attributed and _is_taken_over(context):
        return {FIELD: "all"}
    if message.sender.owner and not message.options.supervised:
        return {}
    # A webhook holds the owner's token, and may write to the main session all day. As with a tool's result, the owner
    # is trusted to watch what their own turn makes of its text.
    is_webhook = message.sender.id == WEBHOOK_SENDER_ID and message.options.background
    mark = "background" if is_webhook else "all"
    return {} if mark == mark_of(row) else {FIELD: mark}


def inherited(parent: SessionRow | None) -> RowChanges:
    """For a session that is given another's context."""
    return {FIELD: mark} if (mark := mark_of(parent)) else {}


def as_run_in(row: SessionRow, message: Inbound) -> Inbound:
    """The message as tools and runtimes are to see it."""
    mark = mark_of(row)
    if message.sender.owner and (mark == "all" or (mark and message.options.background)):
        return structs.replace(message, options=structs.replace(message.options, supervised=True))
    return message


def watched_part(branch: Branch) -> Branch:
    """The turns that a person began, which is all that a session marked `background` may put into memory.

    Any background turn and any summary may repeat a webhook's words, with nobody watching.
    """
    kept, is_watched = [], False
    for item in branch.items:
        if isinstance(item.message, UserMessage):
            is_watched = not item.message.provenance
        if is_watched and isinstance(item.message, UserMessage | AssistantMessage | ToolResult):
            kept.append(item)
    # As after a compaction, signed thinking no longer follows what it was signed for.
    return Branch(items=kept, compacted_through=len(kept))


def unmarked(row: SessionRow) -> SessionRow:
    """The row that goes with `watched_part`. It is not for storing."""
    return structs.replace(row, stored={**row.stored, FIELD: None})


def _is_taken_over(context: Sequence[Item]) -> bool:
    """Whether another gateway has stored people's words since the last run here."""
    for item in reversed(context):
        if item.run_ids or isinstance(item.message, UserMessage | CompactionSummary):
            return not item.run_ids
    return False
