"""Puts a gateway together around an engine, and takes it apart again."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from importlib import import_module
from typing import Any, Final

import trio
from msgspec import structs

from clawtrio.config.gateway import GatewaySettings
from clawtrio.config.resolved import Config
from clawtrio.engine.opening import open_engine
from clawtrio.gateway import pages
from clawtrio.gateway.access import Access, is_loopback
from clawtrio.gateway.channels import serve_channels
from clawtrio.gateway.devices import Devices
from clawtrio.gateway.hub import Gateway
from clawtrio.gateway.listener import Listener, bound_sockets, tls_context
from clawtrio.gateway.methods import approvals, chat, history, listing, search, sessions, system, tree
from clawtrio.gateway.monitoring import Monitor
from clawtrio.gateway.port import note_port
from clawtrio.gateway.protocol import PAIRING, TICK_S
from clawtrio.gateway.relay import Relay
from clawtrio.gateway.secret import agree_on_secret, ensure_secret
from clawtrio.gateway.subscriptions import Subscriptions
from clawtrio.nursery import open_plain_nursery
from clawtrio.storage.local.threads import on_disk

SERVICES: Final[Mapping[str, Callable[[Config], bool]]] = {
    "clawtrio.gateway.automation": lambda config: True,
    "clawtrio.gateway.completions": lambda config: config.gateway.http.endpoints.chat_completions.enabled,
}
"""Modules that are imported only if the config asks for them.

Each has an async context manager `open_service(gateway)`. It is entered before any turn runs or any client is served,
to add methods, routes, events, tools and channels, and is left before the engine closes.
"""

GOODBYE_S: Final = 0.5

Service = Callable[[Gateway], AbstractAsyncContextManager[object]]


@asynccontextmanager
async def open_gateway(config: Config, **engine_options: Any) -> AsyncIterator[Gateway]:
    """Serve for the length of an `async with` block. `engine_options` are those of `open_engine`.

    Whatever can keep the gateway from starting is raised before a turn from an earlier run resumes.
    """
    wanted = [import_module(module).open_service for module, is_wanted in SERVICES.items() if is_wanted(config)]
    async with _serving(config, [serve_channels, *wanted], engine_options) as gateway:
        gateway.engine.start()
        yield gateway
        await _say_goodbye(gateway)


@asynccontextmanager
async def open_private_gateway(config: Config, service: Service | None) -> AsyncIterator[Config]:
    """A gateway for one command, so that a change is made by the same methods whether or not a real one runs.

    It has a free loopback port, and runs no turn, channel or schedule. Yields the config that leads to it.
    """
    private = structs.replace(config, gateway=GatewaySettings(port=0))
    async with _serving(private, [service] if service else [], {}) as gateway:
        yield structs.replace(config, gateway=GatewaySettings(port=gateway.port))


@asynccontextmanager
async def _serving(
    config: Config, services: Sequence[Service], engine_options: Mapping[str, Any]
) -> AsyncIterator[Gateway]:
    """Its engine is paused. No client is served before the caller's next `await`."""
    tls = await trio.to_thread.run_sync(tls_context, config) if config.gateway.tls.enabled else None
    async with AsyncExitStack() as stack:
        sockets = stack.enter_context(bound_sockets(config))
        engine = await stack.enter_async_context(open_engine(config=config, paused=True, **engine_options))
        secret = await on_disk(ensure_secret, config)
        if engine.nodes.are_several:
            secret = await agree_on_secret(secret, engine.records)
        if secret.path:  # It may be new, and no line of the log may show it.
            await on_disk(config.stored_secrets.refresh)
        devices = Devices(engine, secret.value)
        await devices.load()
        engine.check_rights("device", devices.rights_now)

        loopback_only = all(is_loopback(each.getsockname()[0]) for each in sockets)
        access = Access(config.gateway, secret, loopback_only=loopback_only)
        nursery = await stack.enter_async_context(open_plain_nursery())
        gateway = Gateway(engine, access, devices, nursery, port=sockets[0].getsockname()[1])
        subscriptions, monitor = Subscriptions(gateway), Monitor(gateway)
        stack.enter_context(engine.listen(Relay(gateway, subscriptions).forward))
        stack.enter_context(engine.listen(monitor.count, own=True))
        for group in (chat, history, listing, search, sessions, tree, approvals, system):
            gateway.add_methods(*group.METHODS)
        gateway.add_events("device.pair.requested", "device.pair.resolved", scope=PAIRING)
        gateway.add_routes(*monitor.routes, *(pages.ROUTES if config.gateway.control_ui.enabled else ()))
        for service in services:
            await stack.enter_async_context(service(gateway))
        await on_disk(note_port, config, gateway.port)

        serving = await stack.enter_async_context(open_plain_nursery())
        serving.start_soon(Listener(gateway, tls).serve, sockets)
        serving.start_soon(subscriptions.tell_changes)
        serving.start_soon(_tick, gateway)
        yield gateway


async def _tick(gateway: Gateway) -> None:
    while True:
        await trio.sleep(TICK_S)
        gateway.broadcast("tick", {"ts": gateway.engine.clock()})


async def _say_goodbye(gateway: Gateway) -> None:
    gateway.broadcast("shutdown", {"reason": "gateway stopping"})
    for operator in gateway.operators:
        operator.dismiss(1012, "gateway stopping")
    gateway.stopping.set()
    with trio.move_on_after(GOODBYE_S):
        while gateway.operators or gateway.open_exchanges:  # noqa: ASYNC110 (once, and briefly)
            await trio.sleep(0.002)
