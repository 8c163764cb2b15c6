"""How a command reaches the gateway. Trio is imported only once there is something to ask."""

from __future__ import annotations

import fcntl
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from clawtrio.config.resolved import Config

if TYPE_CHECKING:
    from clawtrio.gateway.client import Client
    from clawtrio.gateway.opening import Service

T = TypeVar("T")


def gateway_pid(config: Config) -> int | None:
    """The process that holds the state directory, if one does."""
    try:
        with (config.own_dir / "lock").open("rb") as lock:
            pid = int(lock.read(16))
            os.kill(pid, 0)  # First, so that the probe below is not in the way of a gateway that is starting.
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return pid
    except (OSError, ValueError):
        pass
    return None


def must_ask(config: Config) -> bool:
    """Whether there is more to know than the state directory's files hold."""
    return bool(config.own.database.url or gateway_pid(config))


def ask(config: Config, method: str, params: Mapping[str, Any] | None = None, service: Service | None = None) -> Any:
    """Call one method and return its payload. Params that are None are left out."""
    return converse(config, lambda client: client.call(method, params), service)


def converse(config: Config, talk: Callable[[Client], Awaitable[T]], service: Service | None = None) -> T:
    """Run `talk` with a client of `reach`."""
    import trio

    async def connect_and_talk() -> T:
        async with reach(config, service) as client:
            return await talk(client)

    return trio.run(connect_and_talk)


@asynccontextmanager
async def reach(config: Config, service: Service | None = None, *, with_events: bool = False) -> AsyncIterator[Client]:
    """A client of the running gateway or, without one, of a private gateway in this process whose engine is paused.

    The private one has the built-in methods. `service` is entered on it to add more, and is not used otherwise.
    """
    if gateway_pid(config):
        async with running_gateway(config, with_events=with_events) as client:
            yield client
    else:
        from clawtrio.gateway.client import open_client
        from clawtrio.gateway.opening import open_private_gateway

        async with (
            open_private_gateway(config, service) as private,
            open_client(private, private.gateway.port, with_events=with_events) as client,
        ):
            yield client


def running_gateway(config: Config, *, with_events: bool = False) -> AbstractAsyncContextManager[Client]:
    """Raises `Disconnected` if there is none, without trying a port that another program may have by now."""
    from clawtrio.gateway.client import Disconnected, open_client
    from clawtrio.gateway.port import noted_port

    if pid := gateway_pid(config):
        return open_client(config, noted_port(config, pid), with_events=with_events)
    raise Disconnected(f"No gateway runs on {config.state_dir}. Start one with `clawtrio gateway run`.")
