"""The parts in which an engine on its own files differs from one that shares a database (`cluster/assembly.py`)."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager

import trio

from clawtrio.clock import Clock
from clawtrio.config.resolved import Config
from clawtrio.engine.approvals import Approvals
from clawtrio.engine.core import Core
from clawtrio.engine.delivery import Delivery
from clawtrio.engine.engine import Engine
from clawtrio.engine.ledger import Ledger
from clawtrio.engine.watchdog import Watchdog
from clawtrio.events import SessionChanged
from clawtrio.storage.api import Storage
from clawtrio.storage.local.storage import open_local_storage


class Assembly:
    """`open_engine` calls the methods in their order."""

    def __init__(self, config: Config, clock: Clock) -> None:
        self._config, self._clock = config, clock

    def open_storage(self) -> AbstractAsyncContextManager[Storage]:
        return open_local_storage(self._config, self._clock)

    def outlets(self, storage: Storage, nursery: trio.Nursery) -> tuple[Delivery, Ledger, Approvals]:
        delivery = Delivery(storage, self._config.session.send_policy, nursery)
        ledger = Ledger(storage, delivery, self._clock)
        return delivery, ledger, Approvals(ledger, self._clock, self._config.own.approval_timeout_seconds)

    def engine(self, core: Core) -> Engine:
        return Engine(core)

    async def recover(self, core: Core, engine: Engine) -> None:
        core.storage.watch_rows(lambda key, change: core.ledger.publish(SessionChanged(key, "", change)))
        core.delivery.take(await core.storage.outbox())
        await engine._intake.recover()
        core.nursery.start_soon(Watchdog(core, engine._busy).watch)
