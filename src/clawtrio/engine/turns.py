"""`engine.turns`: what became of a message, or what it waits behind."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Final, Literal

import trio
from msgspec import structs

from clawtrio.engine.core import Core
from clawtrio.engine.session import BusySessions, Session
from clawtrio.engine.turn import Turn
from clawtrio.engine.watchdog import finding_about
from clawtrio.envelope import Inbound, Outcome, Record

PREVIEW_CHARS: Final = 200


class TurnState(Record, frozen=True, kw_only=True):
    run_id: str
    session_key: str
    phase: Literal["queued", "running", "ended"]
    lane: str | None = None
    accepted_at: int | None = None
    preview: str | None = None
    """The start of the message."""
    position: int | None = None
    """From 1, among the messages that wait in its session."""
    behind: str | None = None
    """The run id just ahead of it, or `lane:<name>` when it waits only for a place in its lane."""
    joined: str | None = None
    """The run that it has steered or been joined to."""
    activity: str | None = None
    """Of a running turn: `model`, `tool`, `waiting` or `stopping`."""
    quiet_ms: int | None = None
    """How long a running turn has made no progress."""
    stalled: bool = False
    """Whether that is longer than the watchdog allows."""
    reply: str | None = None
    """What a running turn has said so far."""
    outcome: Outcome | None = None


class Turns:
    def __init__(self, core: Core, busy: BusySessions) -> None:
        self._core, self._busy = core, busy

    def __len__(self) -> int:
        """How many messages have no outcome yet."""
        return len(self._core.ledger.open)

    @property
    def are_stored(self) -> bool:
        """False while the disk refuses outcomes that have been announced."""
        return not self._core.ledger.unwritten

    def handle(self, run_id: str) -> Turn | None:
        """The turn that `submit` returned, as long as it has no outcome. Also for one from before a restart."""
        return self._core.ledger.open.get(run_id)

    async def get(self, run_id: str) -> TurnState | None:
        """None for a run id that was never accepted, or whose outcome has expired."""
        if turn := self.handle(run_id):
            busy = self._busy.by_key.get(turn.session_key)
            here = _states(self._core, busy, only=run_id) if busy else ()
            states = (state for state in chain(here, self.pending(turn.session_key)) if state.run_id == run_id)
            return next(states, state_of(turn.message, "running" if turn.message.command else "queued"))
        known = self._core.ledger.unwritten.get(run_id) or await self._core.storage.turn(run_id)
        return _ended(known) if isinstance(known, Outcome) else None

    def pending(self, session_key: str | None = None) -> Iterator[TurnState]:
        """The turns that run or wait, each session's in order. Use up the iterator before the next `await`."""
        if session_key is None:
            for session in self._busy.by_key.values():
                yield from _states(self._core, session)
        elif busy := self._busy.by_key.get(self._core.key(session_key)):
            yield from _states(self._core, busy)

    async def ended(self, session_key: str | None = None, limit: int = 50) -> list[TurnState]:
        """The latest first."""
        key = None if session_key is None else self._core.key(session_key)
        return [_ended(outcome) for outcome in await self._core.storage.outcomes(key, limit)]

    def is_running(self, full_key: str) -> bool:
        """Whether the session has a run that has begun. One that waits does not count."""
        session = self._busy.by_key.get(full_key)
        return bool(session and session.run and session.run.is_active)


def _states(core: Core, session: Session, only: str | None = None) -> Iterator[TurnState]:
    """With `only`, no state is made for any other run id that waits."""
    run = session.run
    waiting: Iterable[Inbound] = session.inbox
    behind = run.lead.run_id if run else None
    if run and (live := run.conversation):
        finding = finding_about(core, live)
        yield structs.replace(
            state_of(run.lead, "running"),
            activity=live.pulse.activity,
            quiet_ms=round((trio.current_time() - live.pulse.progress_s) * 1000),
            stalled=finding is not None and finding.kind != "session.long_running",
            reply=live.reply.text,
        )
        for message in run.messages[1:]:
            yield structs.replace(state_of(message, "running"), joined=behind)
    elif run:
        waiting, behind = chain(run.messages, waiting), f"lane:{run.slot.lane}"
    for position, message in enumerate(waiting, 1):
        if only in (None, message.run_id):
            yield structs.replace(state_of(message, "queued"), position=position, behind=behind)
        behind = message.run_id


def state_of(message: Inbound, phase: Literal["queued", "running"]) -> TurnState:
    return TurnState(
        run_id=message.run_id,
        session_key=message.session_key,
        phase=phase,
        lane=message.options.lane,
        accepted_at=message.accepted_at,
        preview=message.text[:PREVIEW_CHARS],
    )


def _ended(outcome: Outcome) -> TurnState:
    return TurnState(run_id=outcome.run_id, session_key=outcome.session_key, phase="ended", outcome=outcome)
