"""The open turns of all nodes. Events of those that run here go out, and the others are followed by theirs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Final

import msgspec
from msgspec import Raw, structs

from clawtrio import events
from clawtrio.clock import Clock
from clawtrio.engine.cluster.bus import Bus
from clawtrio.engine.delivery import Delivery
from clawtrio.engine.intake import check_same_session
from clawtrio.engine.ledger import Ledger, Listener
from clawtrio.engine.turn import Turn
from clawtrio.engine.turns import TurnState, state_of
from clawtrio.envelope import Inbound, Outcome, Outgoing
from clawtrio.errors import InvalidRequest, Unavailable
from clawtrio.events import Accepted, ApprovalAsked, Ended, Event
from clawtrio.storage.postgres.node import LeaseLost
from clawtrio.storage.postgres.storage import PostgresStorage

REMEMBERED_ENDS: Final = 20_000
_RUN_IDS_AT_ONCE: Final = 500
_KINDS: Final = {kind.__name__: kind for kind in Event.__subclasses__()}


class ClusterLedger(Ledger):
    def __init__(self, storage: PostgresStorage, delivery: Delivery, clock: Clock, bus: Bus) -> None:
        super().__init__(storage, delivery, clock)
        self.elsewhere: dict[str, dict[str, TurnState]] = {}
        """By session and run id, the accepted turns that are not in a queue of this node."""
        self.approvals: dict[str, ApprovalAsked] = {}
        """Those that other nodes wait for."""
        self._shared, self._bus = storage, bus
        self._here: set[str] = set()
        self._ended: dict[str, None] = {}  # An outcome can come both as an event and from the table.
        self._is_relaying = False
        bus.offer("event", self._hear)
        bus.offer("taken", self._hear_taken)
        bus.offer("standing", self._hear_standing)

    @contextmanager
    def listening(self, listener: Listener, *, own: bool = False) -> Iterator[None]:
        with super().listening((lambda event: None if self._is_relaying else listener(event)) if own else listener):
            yield

    def publish(self, event: Event) -> None:
        self._bus.send("event", type(event).__name__, event)
        if isinstance(event, Ended):
            self._here.discard(event.run_id)
            self._note_end(event.run_id)
        super().publish(event)

    async def store(self, outcomes: Sequence[Outcome]) -> list[Outgoing]:
        outbox = await super().store(outcomes)
        if outcomes[0].run_id in self.unwritten and self._shared.node.term.is_over:
            raise LeaseLost  # It will never be written, and the message goes on to another outcome.
        return outbox

    async def follow_journal(self) -> None:
        for message in await self._shared.pending():
            if self._is_foreign(message.run_id):  # Word of its end can be quicker than the database.
                self.follow(structs.replace(message, images=()))

    def take(self, message: Inbound, is_inherited: bool) -> Turn:
        """Make a message one of this node's."""
        self._bus.send("taken", structs.replace(message, images=()), is_inherited)
        turn = self.follow(message, is_inherited)
        self._forget(turn)
        self._here.add(turn.run_id)
        turn.message, turn.origin = message, "recovered" if is_inherited else "new"
        return turn

    def follow(self, message: Inbound, starts_over: bool = False) -> Turn:
        """Take note of a message that is in the journal, wherever it will run."""
        key, run_id = message.session_key, message.run_id
        self._refuse_namesake(run_id, key)
        self._ended.pop(run_id, None)  # An id is free again once its outcome has expired.
        turn = self.open.setdefault(run_id, Turn(message))
        if starts_over or not turn.is_accepted:
            self._forget(turn)
            self.elsewhere.setdefault(key, {})[run_id] = state_of(message, "queued")
        if not turn.is_accepted:
            self._relay(Accepted(key, run_id, message))
        elif starts_over and any(isinstance(event, events.TextDelta) for event in turn._events):
            self._relay(events.TextReset(key, run_id, ""))
        return turn

    def let_go(self) -> None:
        """This node has lost its leases. What it had accepted goes on elsewhere, or here in its next term."""
        self._here.clear()
        self.unwritten.clear()
        for turn in list(self.open.values()):
            if turn.is_accepted:
                self.elsewhere.setdefault(turn.session_key, {}).setdefault(
                    turn.run_id, state_of(turn.message, "queued")
                )
            else:
                self.refuse(turn, Unavailable("This node has lost touch with the database. Send the message again."))

    async def look_up_outcomes(self) -> None:
        """For those whose event never came, because a node or a connection was lost."""
        run_ids = [run_id for states in self.elsewhere.values() for run_id in states]
        for at in range(0, len(run_ids), _RUN_IDS_AT_ONCE):
            for outcome in await self._shared.outcomes_of(run_ids[at : at + _RUN_IDS_AT_ONCE]):
                self._take_in(Ended(outcome.session_key, outcome.run_id, outcome))

    def _is_foreign(self, run_id: str) -> bool:
        return run_id not in self._here and run_id not in self._ended

    def _hear(self, kind: str, event: Raw) -> None:
        self._take_in(msgspec.json.decode(event, type=_KINDS[kind]))

    def _hear_taken(self, message: Inbound, is_inherited: bool) -> None:
        if self._is_foreign(message.run_id):
            self.follow(message, is_inherited)

    def _hear_standing(self, turns: list[tuple[Inbound, TurnState]], asked: list[ApprovalAsked]) -> None:
        for message, state in turns:
            if self._is_foreign(message.run_id):
                turn = self.follow(message)
                if state.reply is not None and state.reply != self.elsewhere[turn.session_key][turn.run_id].reply:
                    self._relay(events.TextReset(turn.session_key, turn.run_id, state.reply))
                self.elsewhere[turn.session_key][turn.run_id] = state
        for each in asked:
            if each.approval_id not in self.approvals:
                self._take_in(each)

    def _take_in(self, event: Event) -> None:
        if not self._is_foreign(event.run_id):
            return
        self._refuse_namesake(event.run_id, event.session_key)
        if (turn := self.open.get(event.run_id)) and not turn.is_accepted and not isinstance(event, Ended):
            self.follow(turn.message)  # It runs, so an earlier send has journaled it.
        if state := self.elsewhere.get(event.session_key, {}).get(event.run_id):
            self.elsewhere[event.session_key][event.run_id] = _after(state, event)
        if isinstance(event, ApprovalAsked):
            self.approvals[event.approval_id] = event
        elif isinstance(event, events.ApprovalSettled):
            self.approvals.pop(event.approval_id, None)
        elif isinstance(event, Ended):
            self._note_end(event.run_id)
            if turn:
                self._forget(turn)
        self._relay(event)

    def _refuse_namesake(self, run_id: str, session_key: str) -> None:
        """Word of another session's message must not pass for the acceptance of a send that has the same run id."""
        if (turn := self.open.get(run_id)) and not turn.is_accepted:
            try:
                check_same_session(turn.message, session_key)
            except InvalidRequest as error:
                self.refuse(turn, error)

    def _relay(self, event: Event) -> None:
        self._is_relaying = True
        super().publish(event)
        self._is_relaying = False

    def _forget(self, turn: Turn) -> None:
        states = self.elsewhere.get(turn.session_key, {})
        if states.pop(turn.run_id, None) and not states:
            del self.elsewhere[turn.session_key]
        for asked in [asked for asked in self.approvals.values() if asked.run_id == turn.run_id]:
            del self.approvals[asked.approval_id]
            self._relay(events.ApprovalSettled(asked.session_key, asked.run_id, asked.approval_id, False))

    def _note_end(self, run_id: str) -> None:
        self._ended[run_id] = None
        if len(self._ended) > 2 * REMEMBERED_ENDS:
            self._ended = dict.fromkeys(list(self._ended)[REMEMBERED_ENDS:])


def _after(state: TurnState, event: Event) -> TurnState:
    match event:
        case events.TextDelta():
            return structs.replace(state, reply=(state.reply or "") + event.text)
        case events.TextReset():
            return structs.replace(state, reply=event.text)
        case events.Started():
            return structs.replace(state, phase="running", activity="model", reply="", position=None, behind=None)
        case events.ToolStarted() | events.ToolEnded():
            return structs.replace(state, activity="tool" if isinstance(event, events.ToolStarted) else "model")
    return state
