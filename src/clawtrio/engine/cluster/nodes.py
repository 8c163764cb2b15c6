"""`engine.nodes` on a database. A duty is a lease with a name."""

from __future__ import annotations

import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from typing import Any, ParamSpec, TypeVar

import trio

from clawtrio.engine.cluster.bus import Bus
from clawtrio.engine.cluster.requests import Moved, Requests, run_by, until_done
from clawtrio.engine.nodes import Nodes
from clawtrio.errors import StorageError, Unavailable
from clawtrio.nursery import open_plain_nursery
from clawtrio.storage.postgres.node import LeaseLost
from clawtrio.storage.postgres.storage import PostgresStorage

log = logging.getLogger("clawtrio.cluster")

P = ParamSpec("P")
T = TypeVar("T")
Opened = Callable[[], AbstractAsyncContextManager[None]]


class ClusterNodes(Nodes):
    are_several = True

    def __init__(self, storage: PostgresStorage, bus: Bus, requests: Requests) -> None:
        self._node, self._leases, self._bus, self._requests = storage.node, storage.leases, bus, requests
        self._serving: dict[str, trio.Nursery] = {}
        self._nodes_changed = trio.Event()
        self._node.on("nodes", lambda _: self._wake())

    @asynccontextmanager
    async def duty(self, name: str, opened: Opened) -> AsyncIterator[None]:
        async with open_plain_nursery() as nursery:
            await nursery.start(partial(self.keep, name, opened, takes_calls=True))
            yield

    async def keep(
        self,
        name: str,
        opened: Opened,
        *,
        takes_calls: bool = False,
        task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
    ) -> None:
        """Counts as started once `opened()` has been entered, or another node is known to have the duty."""

        def started() -> None:
            nonlocal task_status
            task_status.started()
            task_status = trio.TASK_STATUS_IGNORED

        with self._leases.pinned(lease := f"duty {name}"):
            while True:
                term, changed = await self._node.next_term(), self._nodes_changed
                try:
                    with term.scope():
                        if await self._leases.acquire(lease):
                            await self._serve(name if takes_calls else None, opened, started)
                except* (LeaseLost, StorageError):
                    log.info("The duty %r waits for the database", name)
                started()
                with trio.move_on_after(self._node.tick_s):
                    await changed.wait()

    async def _serve(self, name: str | None, opened: Opened, started: Callable[[], None]) -> None:
        async with opened(), open_plain_nursery() as calls:
            if name:
                self._serving[name] = calls
            try:
                started()
                await trio.sleep_forever()
            finally:
                if name:
                    del self._serving[name]

    def on_duty(self, duty: str, name: str, function: Callable[P, Awaitable[T]]) -> Callable[P, Awaitable[T]]:
        async def serve(*arguments: Any) -> T:
            if duty not in self._serving:
                raise Moved(duty)
            call: Callable[..., Awaitable[T]] = function
            return await run_by(self._serving[duty].start_soon, partial(call, *arguments))

        async def shared(*arguments: P.args, **_: P.kwargs) -> T:
            give_up_s = trio.current_time() + 2 * self._node.lease_s

            async def attempt() -> Any:
                if trio.current_time() > give_up_s:
                    raise Unavailable(f"No node has the duty {duty!r} just now.")
                with suppress(Moved):
                    return await serve(*arguments)
                holder = await self._leases.holder_of(f"duty {duty}")
                if holder is None or holder == self._node.term.node_id:
                    raise Moved(duty)
                return await self._requests.ask(holder, f"{duty} {name}", arguments)

            result: T = await until_done(attempt, math.inf, is_repeatable=False)
            return result

        self._requests.offer(f"{duty} {name}", function, serve)
        return shared

    def everywhere(self, name: str, function: Callable[P, None]) -> Callable[P, None]:
        def shared(*arguments: P.args, **named: P.kwargs) -> None:
            function(*arguments, **named)
            self._bus.send(f"everywhere {name}", *arguments)

        self._bus.offer(f"everywhere {name}", function)
        return shared

    def _wake(self) -> None:
        self._nodes_changed.set()
        self._nodes_changed = trio.Event()
