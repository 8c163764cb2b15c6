"""Any node adds to the outbox. The one with the duty `channel <name>` drains a channel's part of it."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Final

import trio

from clawtrio.config.sessions import SendPolicy
from clawtrio.engine.cluster.nodes import ClusterNodes
from clawtrio.engine.delivery import Courier, Delivery
from clawtrio.envelope import Inbound, Outgoing, Route
from clawtrio.errors import StorageError
from clawtrio.nursery import open_plain_nursery
from clawtrio.storage.postgres.storage import PostgresStorage

_PAUSE_PER_REPLY_S: Final = 0.0005  # A long outbox is read less often.


class ClusterDelivery(Delivery):
    def __init__(
        self, storage: PostgresStorage, policy: SendPolicy, nursery: trio.Nursery, nodes: ClusterNodes
    ) -> None:
        super().__init__(storage, policy, nursery)
        self._shared, self._nodes = storage, nodes
        self._draining: dict[str, Delivery] = {}
        self._news: dict[str, trio.Event] = {}
        self._offer_notice = nodes.everywhere("notice", self._take_notice)
        self._tell_of_replies = nodes.everywhere("replies", self._wake)
        for topic in ("gap", "nodes"):  # A node can be lost between a reply and its word of it.
            storage.node.on(topic, lambda _: self._wake(list(self._news)))

    @property
    def waiting(self) -> int:
        return sum(delivery.waiting for delivery in self._draining.values())

    def waiting_ids(self, route: Route) -> list[str]:
        delivery = self._draining.get(route.channel)
        return delivery.waiting_ids(route) if delivery else []

    def add_courier(self, channel: str, courier: Courier) -> None:
        super().add_courier(channel, courier)
        self._nursery.start_soon(self._nodes.keep, f"channel {channel}", partial(self._serve, channel, courier))

    def send_notice(self, about: Inbound, text: str) -> None:
        if about.route.to:
            self._offer_notice(about, text)

    def take(self, outbox: Sequence[Outgoing]) -> None:
        if outbox:
            self._tell_of_replies([outgoing.route.channel for outgoing in outbox])

    def _take_notice(self, about: Inbound, text: str) -> None:
        if delivery := self._draining.get(about.route.channel):
            delivery.send_notice(about, text)

    @asynccontextmanager
    async def _serve(self, channel: str, courier: Courier) -> AsyncIterator[None]:
        async with open_plain_nursery() as nursery:
            delivery = self._draining[channel] = Delivery(self._storage, self._policy, nursery)
            delivery.add_courier(channel, courier)
            nursery.start_soon(self._feed, channel, delivery)
            try:
                yield
            finally:
                del self._draining[channel]

    async def _feed(self, channel: str, delivery: Delivery) -> None:
        known: set[str] = set()
        while True:
            news = self._news[channel] = trio.Event()
            with suppress(StorageError):
                outbox = await self._shared.outbox(channel)
                delivery.take([outgoing for outgoing in outbox if outgoing.id not in known])
                known = {outgoing.id for outgoing in outbox}
            await trio.sleep(len(known) * _PAUSE_PER_REPLY_S)
            with trio.move_on_after(self._shared.node.lease_s):
                await news.wait()

    def _wake(self, channels: list[str]) -> None:
        for channel in channels:
            if channel in self._news:
                self._news[channel].set()
