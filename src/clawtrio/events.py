"""What the engine tells its listeners. Each accepted message gets exactly one `Ended`, under its own run id."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct

from clawtrio.envelope import Inbound, Outcome, Sender
from clawtrio.messages import Message, ToolResult


class Event(Struct, frozen=True):
    session_key: str
    run_id: str
    """Empty for an event that belongs to no run."""


class Accepted(Event, frozen=True):
    """The message is on disk."""

    message: Inbound


class Queued(Event, frozen=True):
    position: int
    """From 1, among the messages that wait in its session."""


class Steered(Event, frozen=True):
    into: str
    """The run that will be given the message before its next model call."""


class Started(Event, frozen=True):
    waited_ms: int


class TextDelta(Event, frozen=True):
    """More of the reply."""

    text: str


class TextReset(Event, frozen=True):
    """An answer broke off and is asked for again. `text` is what stands of the reply."""

    text: str


class ThinkingDelta(Event, frozen=True):
    """Sent after `/reasoning stream`."""

    text: str


class ToolStarted(Event, frozen=True):
    call_id: str
    name: str
    arguments: dict[str, Any]


class ToolProgress(Event, frozen=True):
    call_id: str
    name: str
    text: str


class ToolEnded(Event, frozen=True):
    result: ToolResult


class ApprovalAsked(Event, frozen=True):
    approval_id: str
    action: str
    expires_at: int


class ApprovalSettled(Event, frozen=True):
    approval_id: str
    allowed: bool


class Notice(Event, frozen=True):
    """A line from the engine for the people in the chat. It is no part of the reply or the transcript."""

    text: str


class MessageAdded(Event, frozen=True):
    """A user's message, or one that was injected, has joined the conversation."""

    entry_id: str
    message: Message


class CompactionStarted(Event, frozen=True):
    trigger: Literal["threshold", "overflow", "manual"]


class CompactionEnded(Event, frozen=True):
    completed: bool
    will_retry: bool
    """Whether a turn was waiting for it."""


class SessionChanged(Event, frozen=True):
    reason: Literal["create", "patch", "reset", "delete", "compact", "branch"]


class SessionStopped(Event, frozen=True):
    """All of a session's work is to stop, as far as `by` may stop it. That goes for what it began elsewhere too."""

    by: Sender


class Diagnostic(Event, frozen=True):
    kind: Literal["session.long_running", "session.stalled", "session.stuck"]
    age_ms: int


class Ended(Event, frozen=True):
    outcome: Outcome
