"""A message as it travels through the engine: who sent it, where its answer goes, and how it ended."""

from __future__ import annotations

from typing import Final, Literal

from msgspec import Struct

QueueMode = Literal["steer", "followup", "collect", "interrupt"]
DropPolicy = Literal["summarize", "old", "new"]
Status = Literal["answered", "silent", "dropped", "aborted", "failed"]
TOOK_TOO_LONG: Final = ("timeout", "stalled")
"""The reasons of an abort that nobody asked for."""


class Record(Struct, frozen=True, kw_only=True, omit_defaults=True, rename="camel"):
    """An immutable value with a compact JSON form."""


class Sender(Record, frozen=True, kw_only=True):
    """Who a message is from, and with what rights."""

    id: str
    """`device:<id>`, `connection:<id>`, `telegram:123`. Whoever has this id may abort the turn."""
    name: str | None = None
    owner: bool = False
    """Whether the turn gets the owner's tools and commands."""
    admin: bool = False
    """Whether this sender may abort anyone's turn, reset sessions and change their settings."""
    approver: bool = False
    """Whether this sender may approve a command that the model wants to run."""
    evidence: str | None = None
    """What a check given to `engine.check_rights` needs, besides the id, to judge this sender again."""

    def may_abort(self, other: Sender) -> bool:
        return self.admin or self.id == other.id


OWNER: Final = Sender(id="owner", owner=True, admin=True, approver=True)


class Route(Record, frozen=True, kw_only=True):
    """Where a message came from, which is where its answer goes. Ids are kept exactly as the service gave them."""

    channel: str = "webchat"
    to: str | None = None
    """The chat to deliver to. Without one the answer is only published as events."""
    account_id: str | None = None
    thread_id: str | None = None


class Attachment(Record, frozen=True, kw_only=True):
    """An image for the model."""

    data: bytes
    mime_type: str


class QueueOptions(Record, frozen=True, kw_only=True):
    """What `/queue` can set. None leaves the choice to the next source in the order of precedence."""

    mode: QueueMode | None = None
    debounce_ms: int | None = None
    cap: int | None = None
    drop: DropPolicy | None = None


class TurnOptions(Record, frozen=True, kw_only=True):
    """Choices for one turn. None leaves each to the session and the config."""

    lane: str = "main"
    model: str | None = None
    thinking: str | None = None
    timeout_s: float | None = None
    instructions: str | None = None
    """Added to the end of the system prompt."""
    tools: tuple[str, ...] | None = None
    """Offer only these of the tools that the sender may use."""
    attributed: bool = False
    """The model is told who wrote the message, in a form that no message's text can imitate."""
    supervised: bool = False
    """Each call of a tool that only the owner has needs approval, in this turn and until the session is reset."""
    background: bool = False
    """Not from a person: never read as a command, never steers or interrupts, and is no activity for a reset."""
    from_session: bool = False
    """Another session wrote this background message, and not a job or a program. The transcript says which."""
    quiet_failure: bool = False
    """Its chat is told nothing if it gets no answer."""
    ack_max_chars: int | None = None
    """A reply with `HEARTBEAT_OK` and no more than this much else is silent. It is not streamed."""


class Inbound(Record, frozen=True, kw_only=True):
    """An accepted message, as the journal holds it until it has an outcome."""

    run_id: str
    session_key: str
    text: str
    accepted_at: int
    sender: Sender = OWNER
    route: Route = Route()
    images: tuple[Attachment, ...] = ()
    options: TurnOptions = TurnOptions()
    queue: QueueOptions = QueueOptions()
    """From a `/queue` directive inside the message."""
    command: bool = False
    """Answered by the engine, and never shown to the model."""
    resumes: int = 0
    """How often its run has been started again after a crash."""


class Outcome(Record, frozen=True, kw_only=True):
    """How a message ended. Every accepted message gets exactly one."""

    run_id: str
    session_key: str
    status: Status
    ended_at: int
    text: str = ""
    """The reply, or as much of it as there was."""
    reason: str | None = None
    """Why it was dropped or aborted, as one word (`user`, `interrupt`, `reset`, `overflow`), or why it failed."""
    answered_by: str | None = None
    """The run that carries the reply, when this message steered it or was joined to it."""
    command: bool = False
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float = 0.0


class Outgoing(Record, frozen=True, kw_only=True):
    """A reply on its way to a channel. It stays in the outbox until the service has taken it."""

    id: str
    session_key: str
    route: Route
    text: str
