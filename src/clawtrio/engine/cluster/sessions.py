"""`engine.sessions` on any node: whatever changes a session is done by the node that holds its lease."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Concatenate, Final, ParamSpec, TypeVar

import trio

from clawtrio.engine.cluster.intake import ClusterIntake, LeasedSessions
from clawtrio.engine.cluster.ledger import ClusterLedger
from clawtrio.engine.cluster.requests import Moved, Requests, run_by, until_done
from clawtrio.engine.core import Core
from clawtrio.engine.housekeeping import Compacted
from clawtrio.engine.run import StopReason
from clawtrio.engine.sessions import Sessions
from clawtrio.envelope import Sender
from clawtrio.errors import Unavailable
from clawtrio.storage.postgres.storage import PostgresStorage
from clawtrio.storage.rows import RowChanges, SessionRow
from clawtrio.transcript.history import HistoryPage

P = ParamSpec("P")
T = TypeVar("T")

PATIENCE_S: Final = 30
"""Beyond the time in which a lease is given up."""
SUMMARY_PATIENCE_S: Final = 3600
HISTORY_PATIENCE_S: Final = 1


class Router:
    def __init__(
        self, storage: PostgresStorage, busy: LeasedSessions, intake: ClusterIntake, requests: Requests
    ) -> None:
        self._node, self._leases = storage.node, storage.leases
        self._busy, self._intake, self._requests = busy, intake, requests

    def route(
        self,
        work: Callable[Concatenate[str, P], Awaitable[T]],
        *,
        in_line: bool = False,
        is_repeatable: bool = True,
        patience_s: float = PATIENCE_S,
    ) -> Callable[Concatenate[str, P], Awaitable[T]]:
        """`work` takes a full key. With `in_line`, no later message of the session is taken until it has returned."""
        name = f"session {work.__name__}"

        async def attempt(key: str, *arguments: Any, may_ask: bool = True) -> T:
            collection, session = self._intake.send_for(key), self._busy.by_key[key]
            place = session.line.join()

            async def run() -> T:
                async with place:
                    if (holder := collection.holder) is None:
                        raise collection.error or Moved(key)
                    do: Callable[..., Awaitable[T]] = work
                    if holder != self._node.term.node_id:
                        if not may_ask:
                            raise Moved(key)
                        do = partial(self._ask, holder, name)
                    if in_line:
                        return await do(key, *arguments)
                return await do(key, *arguments)

            return await run_by(session.spawn, run)

        async def serve(key: str, *arguments: Any) -> T:
            # A node without the lease says so without joining the line, at whose head it may be asking the asker.
            with self._leases.pinned(key):
                if not await self._leases.acquire(key):
                    raise Moved(key)
                return await attempt(key, *arguments, may_ask=False)

        async def routed(key: str, /, *arguments: P.args, **_: P.kwargs) -> T:
            time_s = self._node.lease_s + patience_s
            return await until_done(partial(attempt, key, *arguments), time_s, is_repeatable=is_repeatable)

        self._requests.offer(name, work, serve)
        return routed

    async def _ask(self, holder: int, name: str, *arguments: Any) -> Any:
        return await self._requests.ask(holder, name, arguments)


class ClusterSessions(Sessions):
    def __init__(self, core: Core, busy: LeasedSessions, ledger: ClusterLedger, router: Router) -> None:
        super().__init__(core, busy)
        self._ledger, here = ledger, Sessions(core, busy)

        async def abort(key: str, by: Sender, run_id: str | None, reason: StopReason) -> list[str]:
            return await busy.by_key[key].abort(by, run_id, reason)

        async def reset(key: str) -> None:
            await busy.by_key[key].reset(keep_choices=True)

        async def delete(key: str) -> list[str] | None:
            session = busy.by_key[key]
            return list(map(str, await session.delete())) if session.has_turns or await self.get(key) else None

        async def branch(key: str, entry_id: str, summary: str | None) -> None:
            await here.branch(key, entry_id, summary=summary)

        async def fork(new_key: str, key: str, entry_id: str | None) -> SessionRow:
            return await here.fork(key, new_key, entry_id)

        async def add_custom_message(key: str, custom_type: str, text: str, display: bool, details: Any) -> str:
            return await here.add_custom_message(key, custom_type, text, display=display, details=details)

        self._abort, self._reset = router.route(abort, in_line=True), router.route(reset, in_line=True)
        self._delete = router.route(delete, in_line=True)
        self._annotate, self._history = router.route(here.annotate), router.route(here.history)
        self._compact = router.route(here.compact, patience_s=SUMMARY_PATIENCE_S)
        self._branch = router.route(branch, is_repeatable=False, patience_s=SUMMARY_PATIENCE_S)
        self._fork, self._inject = (
            router.route(fork, is_repeatable=False),
            router.route(here.inject, is_repeatable=False),
        )
        self._add_custom = router.route(here.add_custom, is_repeatable=False)
        self._add_custom_message = router.route(add_custom_message, is_repeatable=False)

    async def history(self, key: str, limit: int = 200, before: str | None = None) -> HistoryPage:
        running = self._ledger.elsewhere.get(self.key(key), {}).values()
        if before is None and any(state.phase == "running" for state in running):
            # Only its node has the entries of a running turn.
            with suppress(Unavailable), trio.move_on_after(HISTORY_PATIENCE_S):
                return await self._history(self.key(key), limit, None)
        return await super().history(key, limit, before)

    async def annotate(self, key: str, fields: RowChanges) -> SessionRow:
        return await self._annotate(self.key(key), fields)

    async def reset(self, key: str) -> SessionRow:
        await self._reset(self.key(key))
        return await self.existing(key)

    async def delete(self, key: str) -> list[Path] | None:
        archives = await self._delete(self.key(key))
        return None if archives is None else list(map(Path, archives))

    async def compact(self, key: str, focus: str | None = None) -> Compacted | None:
        return await self._compact(self.key(key), focus)

    async def branch(self, key: str, entry_id: str, *, summary: str | None = None) -> None:
        await self._branch(self.key(key), entry_id, summary)

    async def fork(self, key: str, new_key: str, entry_id: str | None = None) -> SessionRow:
        return await self._fork(self.key(new_key), key, entry_id)

    async def add_custom(self, key: str, custom_type: str, data: Any = None) -> str:
        return await self._add_custom(self.key(key), custom_type, data)

    async def add_custom_message(
        self, key: str, custom_type: str, text: str, *, display: bool = True, details: Any = None
    ) -> str:
        return await self._add_custom_message(self.key(key), custom_type, text, display, details)

    async def inject(self, key: str, text: str) -> str:
        return await self._inject(self.key(key), text)
