"""The engine's face on a node: it shows the turns and approvals of all nodes, and runs its own term by term."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

import trio
from msgspec import structs

from clawtrio.clock import Clock
from clawtrio.engine.approvals import Approvals
from clawtrio.engine.cluster.bus import Bus
from clawtrio.engine.cluster.intake import ClusterIntake, LeasedSessions
from clawtrio.engine.cluster.ledger import ClusterLedger
from clawtrio.engine.cluster.nodes import ClusterNodes
from clawtrio.engine.cluster.requests import Requests
from clawtrio.engine.cluster.sessions import ClusterSessions, Router
from clawtrio.engine.core import Core
from clawtrio.engine.engine import Engine
from clawtrio.engine.run import StopReason
from clawtrio.engine.turns import Turns, TurnState, state_of
from clawtrio.engine.watchdog import Watchdog
from clawtrio.envelope import OWNER, Inbound, Sender
from clawtrio.errors import StorageError
from clawtrio.events import ApprovalAsked
from clawtrio.storage.postgres.node import RETRY_S, LeaseLost, Node
from clawtrio.storage.postgres.storage import PostgresStorage


class ClusterApprovals(Approvals):
    def __init__(self, ledger: ClusterLedger, clock: Clock, timeout_s: float, bus: Bus) -> None:
        super().__init__(ledger, clock, timeout_s)
        self._elsewhere, self._bus = ledger.approvals, bus
        bus.offer("approval", self._hear)

    def pending(self) -> list[ApprovalAsked]:
        return [*self.pending_here(), *self._elsewhere.values()]

    def pending_here(self) -> list[ApprovalAsked]:
        return super().pending()

    def answer(self, approval_id: str, allow: bool, *, by: Sender = OWNER) -> None:
        if by.approver and approval_id.lower() in self._elsewhere:
            self._bus.send("approval", approval_id.lower(), allow)
        else:
            super().answer(approval_id, allow, by=by)

    def _hear(self, approval_id: str, allow: bool) -> None:
        if approval_id in self._questions:
            super().answer(approval_id, allow)


class ClusterTurns(Turns):
    def __init__(self, core: Core, busy: LeasedSessions, ledger: ClusterLedger, node: Node) -> None:
        super().__init__(core, busy)
        self._elsewhere, self._node = ledger.elsewhere, node

    @property
    def are_stored(self) -> bool:
        return super().are_stored and self._node.is_connected and not self._node.term.is_over

    async def get(self, run_id: str) -> TurnState | None:
        state = await super().get(run_id)
        if state is None and isinstance(known := await self._core.storage.turn(run_id), Inbound):
            return state_of(known, "queued")  # Word of it has yet to come.
        return state

    def pending(self, session_key: str | None = None) -> Iterator[TurnState]:
        yield from super().pending(session_key)
        for key in self._elsewhere if session_key is None else [self._core.key(session_key)]:
            behind, position = None, 0
            for state in sorted(self._elsewhere.get(key, {}).values(), key=lambda state: state.phase != "running"):
                position += state.phase == "queued"
                yield structs.replace(state, position=position, behind=behind) if state.phase == "queued" else state
                behind = state.run_id

    def is_running(self, full_key: str) -> bool:
        states = self._elsewhere.get(full_key, {}).values()
        return super().is_running(full_key) or any(state.phase == "running" for state in states)


class ClusterEngine(Engine):
    sessions: ClusterSessions
    approvals: ClusterApprovals
    _busy: LeasedSessions
    _intake: ClusterIntake

    def __init__(
        self, core: Core, storage: PostgresStorage, ledger: ClusterLedger, bus: Bus, asks: Requests, nodes: ClusterNodes
    ) -> None:
        super().__init__(core)
        self._node, self._ledger, self._bus = storage.node, ledger, bus
        self._busy = LeasedSessions(core, storage)
        self._intake = ClusterIntake(core, self._busy, storage, ledger)
        self.sessions = ClusterSessions(core, self._busy, ledger, Router(storage, self._busy, self._intake, asks))
        self.turns, self.nodes = ClusterTurns(core, self._busy, ledger, storage.node), nodes
        self._may_be_behind = trio.Event()
        bus.offer("how do you stand", self._hear_newcomer)
        self._node.on("gap", lambda _: bus.send("how do you stand"))
        for topic in ("gap", "nodes"):
            self._node.on(topic, lambda _: self._may_be_behind.set())

    async def abort(
        self, session_key: str, run_id: str | None = None, *, by: Sender = OWNER, reason: StopReason = "user"
    ) -> list[str]:
        return await self.sessions._abort(self._core.key(session_key), by, run_id, reason)

    async def _serve_terms(self, task_status: trio.TaskStatus[None]) -> None:
        """The end of a term stops its sessions as a shutdown would, and the next begins as a start does."""
        busy, core = self._busy, self._core
        await self._ledger.follow_journal()
        self._bus.send("how do you stand")
        while True:
            term = await self._node.next_term()
            with term.scope():
                try:
                    async with trio.open_nursery() as busy.nursery:
                        busy.term = term
                        busy.nursery.start_soon(Watchdog(core, busy).watch)
                        busy.nursery.start_soon(self._intake.keep_adopting)
                        busy.nursery.start_soon(self._keep_up)
                        task_status.started()
                        task_status = trio.TASK_STATUS_IGNORED
                except* LeaseLost:
                    pass
            for key in list(busy.by_key):
                busy.retire(key)
            self._ledger.let_go()

    async def _keep_up(self) -> None:
        while True:
            self._may_be_behind = trio.Event()
            with suppress(StorageError):
                await self._ledger.look_up_outcomes()
            with trio.move_on_after(self._node.lease_s / 2):
                await self._may_be_behind.wait()
            await trio.sleep(RETRY_S)  # Events that are on their way come first.

    def _hear_newcomer(self) -> None:
        self._core.nursery.start_soon(self._tell_standing, self._bus.sender)

    async def _tell_standing(self, newcomer: int) -> None:
        for key in list(self._busy.by_key):
            states = Turns.pending(self.turns, key)
            turns = [(structs.replace(self._ledger.open[each.run_id].message, images=()), each) for each in states]
            self._bus.send("standing", turns, [], to=newcomer)
            await trio.lowlevel.checkpoint()
        self._bus.send("standing", [], self.approvals.pending_here(), to=newcomer)
