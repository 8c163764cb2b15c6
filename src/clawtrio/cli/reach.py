"""How a command reaches the gateway. Trio is imported only once there is something to ask."""

from __future__ import annotations

import fcntl
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import TYPE_CHECKING, Any, Final, TypeVar

from clawtrio.config.resolved import Config
from clawtrio.errors import StateLocked

if TYPE_CHECKING:
    from clawtrio.gateway.client import Client
    from clawtrio.gateway.opening import Service

T = TypeVar("T")

MAX_WAIT_S: Final = 600
POLL_S: Final = 0.05
SILENT_POLLS: Final = 40


def gateway_pid(config: Config) -> int | None:
    """The process that holds the state directory, unless that is only another command."""
    if _is_a_commands_turn(config):
        return None
    pid = _holder(config)
    return None if _is_a_commands_turn(config) else pid


def _holder(config: Config) -> int | None:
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


def _is_a_commands_turn(config: Config) -> bool:
    with suppress(OSError), _own_folder(config) as folder:
        return not _try_lock(folder, fcntl.LOCK_SH)
    return False


@contextmanager
def _own_folder(config: Config) -> Iterator[int]:
    folder = os.open(config.own_dir, os.O_RDONLY)
    try:
        yield folder
    finally:
        os.close(folder)


def _try_lock(folder: int, kind: int) -> bool:
    try:
        fcntl.flock(folder, kind | fcntl.LOCK_NB)
    except OSError as error:  # Where a folder cannot be locked, the state directory's own lock still keeps order.
        return not isinstance(error, BlockingIOError)
    return True


@asynccontextmanager
async def _own_turn(config: Config) -> AsyncIterator[bool]:
    """Commands that open the engine themselves take turns, by a lock on its folder. False if a gateway has it."""
    import trio

    from clawtrio.storage.local import disk

    if not gateway_pid(config):
        disk.make_folder(config.own_dir)
        with _own_folder(config) as folder:
            for polls in range(int(MAX_WAIT_S / POLL_S)):
                if _try_lock(folder, fcntl.LOCK_EX):
                    break
                if polls == SILENT_POLLS:
                    print("Waiting for another command to end. With a gateway they run side by side.", file=sys.stderr)
                await trio.sleep(POLL_S)
            else:
                raise StateLocked(f"Another command has been using {config.state_dir} for {MAX_WAIT_S} s.")
            if not _holder(config):
                yield True
                return
    yield False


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
    async with _own_turn(config) as is_alone:
        if not is_alone:
            async with running_gateway(config, with_events=with_events) as client:
                yield client
            return
        from clawtrio.gateway.client import open_client
        from clawtrio.gateway.opening import open_private_gateway

        async with (
            open_private_gateway(config, service) as private,
            open_client(private, private.gateway.port, with_events=with_events) as client,
        ):
            yield client


@asynccontextmanager
async def running_gateway(config: Config, *, with_events: bool = False) -> AsyncIterator[Client]:
    """Raises `Disconnected` if there is none, without trying a port that another program may have."""
    import trio

    from clawtrio.gateway.client import Disconnected, open_client
    from clawtrio.gateway.port import noted_port

    for _ in range(SILENT_POLLS):
        if not (pid := gateway_pid(config)):
            raise Disconnected(f"No gateway runs on {config.state_dir}. Start one with `clawtrio gateway run`.")
        if port := noted_port(config, pid):
            async with open_client(config, port, with_events=with_events) as client:
                yield client
            return
        await trio.sleep(POLL_S)
    raise Disconnected(f"What uses {config.state_dir} serves no port: it is still starting, or embeds the engine.")
