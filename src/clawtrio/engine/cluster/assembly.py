"""Puts together the engine of a node."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager

import trio

from clawtrio.engine.approvals import Approvals
from clawtrio.engine.assembly import Assembly
from clawtrio.engine.cluster.bus import Bus
from clawtrio.engine.cluster.delivery import ClusterDelivery
from clawtrio.engine.cluster.engine import ClusterApprovals, ClusterEngine
from clawtrio.engine.cluster.ledger import ClusterLedger
from clawtrio.engine.cluster.nodes import ClusterNodes
from clawtrio.engine.cluster.requests import Requests
from clawtrio.engine.core import Core
from clawtrio.engine.delivery import Delivery
from clawtrio.engine.engine import Engine
from clawtrio.engine.ledger import Ledger
from clawtrio.storage.api import Storage
from clawtrio.storage.postgres.storage import PostgresStorage, open_postgres_storage


class ClusterAssembly(Assembly):
    def open_storage(self) -> AbstractAsyncContextManager[Storage]:
        return open_postgres_storage(self._config, self._clock)

    def outlets(self, storage: Storage, nursery: trio.Nursery) -> tuple[Delivery, Ledger, Approvals]:
        assert isinstance(storage, PostgresStorage)
        config, bus = self._config, Bus(storage.node)
        requests = Requests(bus, nursery)
        nodes = ClusterNodes(storage, bus, requests)
        delivery = ClusterDelivery(storage, config.session.send_policy, nursery, nodes)
        ledger = ClusterLedger(storage, delivery, self._clock, bus)
        self._parts = storage, ledger, bus, requests, nodes
        return delivery, ledger, ClusterApprovals(ledger, self._clock, config.own.approval_timeout_seconds, bus)

    def engine(self, core: Core) -> Engine:
        return ClusterEngine(core, *self._parts)

    async def recover(self, core: Core, engine: Engine) -> None:
        assert isinstance(engine, ClusterEngine)
        core.nursery.start_soon(engine._bus.keep_sending)
        core.nursery.start_soon(engine._bus.keep_receiving)
        await core.nursery.start(engine._serve_terms)
