"""A gateway for one command, so that a change is made by the same methods whether or not a real one runs."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING

import trio
from msgspec import structs

from clawtrio.config.resolved import Config
from clawtrio.config.settings import GatewaySettings
from clawtrio.engine.opening import open_engine
from clawtrio.gateway.access import Access
from clawtrio.gateway.devices import Devices
from clawtrio.gateway.hub import Gateway
from clawtrio.gateway.listener import Listener, bound_sockets
from clawtrio.gateway.methods import approvals, chat, history, sessions, system
from clawtrio.gateway.protocol import PAIRING, TICK_S
from clawtrio.gateway.relay import Relay
from clawtrio.gateway.secret import ensure_secret
from clawtrio.nursery import open_plain_nursery

if TYPE_CHECKING:
    from clawtrio.cli.reach import Service


@asynccontextmanager
async def open_private_gateway(config: Config, service: Service | None) -> AsyncIterator[Config]:
    """On a free loopback port, with no turn running and no channel or schedule. Yields the config that leads to it."""
    private = structs.replace(config, gateway=GatewaySettings(port=0))
    async with AsyncExitStack() as stack:
        sockets = stack.enter_context(bound_sockets(private))
        engine = await stack.enter_async_context(open_engine(config=config, paused=True))
        secret = await trio.to_thread.run_sync(ensure_secret, private)
        devices = Devices(engine, secret.value)
        await devices.load()
        port, access = sockets[0].getsockname()[1], Access(private.gateway, secret, loopback_only=True)
        nursery = await stack.enter_async_context(open_plain_nursery())
        gateway = Gateway(engine, access, devices, nursery, f"http://127.0.0.1:{port}/")
        stack.enter_context(engine.listen(Relay(gateway).forward))
        gateway.add_methods(*chat.METHODS, *history.METHODS, *sessions.METHODS, *approvals.METHODS, *system.METHODS)
        gateway.add_events("device.pair.requested", "device.pair.resolved", scope=PAIRING)
        if service:
            await stack.enter_async_context(service(gateway))
        nursery.start_soon(Listener(gateway, None).serve, sockets)
        nursery.start_soon(_tick, gateway)
        yield structs.replace(config, gateway=GatewaySettings(port=port))


async def _tick(gateway: Gateway) -> None:
    while True:
        await trio.sleep(TICK_S)
        gateway.broadcast("tick", {"ts": gateway.engine.clock()})
