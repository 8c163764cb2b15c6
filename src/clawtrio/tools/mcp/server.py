"""One MCP server: its connection, which is made again when it is lost, and calls on it."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, Final

import msgspec
import trio

from clawtrio.config.resolved import Config
from clawtrio.config.tools import McpServer
from clawtrio.errors import ToolError
from clawtrio.http import HttpError
from clawtrio.nursery import open_plain_nursery
from clawtrio.tools.jsonrpc import METHOD_NOT_FOUND, RpcClosed, RpcError, open_child
from clawtrio.tools.mcp.dialogue import Dialogue
from clawtrio.tools.mcp.remote import SessionExpired, open_remote
from clawtrio.tools.mcp.shapes import Listed, Result
from clawtrio.tools.processes import Processes
from clawtrio.tools.secrets import child_environment, refresh_secrets

_LIST_CHANGED: Final = "notifications/tools/list_changed"
_RESTART_DELAYS_S: Final = (0.1, 1, 2, 4, 8)
_REST_S: Final = 300
_STEADY_S: Final = 60
_WAIT_FOR_SERVER_S: Final = 10

log = logging.getLogger(__name__)


class Server:
    def __init__(self, name: str, settings: McpServer, config: Config, processes: Processes) -> None:
        self.name, self.settings = name, settings
        self._config, self._processes = config, processes
        self._call_timeout_s = _seconds(settings.request_timeout_ms, settings.timeout, 60)
        self._connect_timeout_s = _seconds(settings.connection_timeout_ms, settings.connect_timeout, 30)
        self._dialogue: Dialogue | None = None
        self._trouble = "It is still starting."
        self._resting = False
        self._changed, self._stale, self._wanted = trio.Event(), trio.Event(), trio.Event()
        self._progress: dict[int, Callable[[str], None]] = {}
        self._last_token = 0
        self.tried = trio.Event()
        """Set once it has listed its tools, or has failed to."""

    def want(self) -> None:
        """Have a server that was given up on tried again, once it has rested."""
        self._wanted.set()

    async def keep_connected(self, on_listing: Callable[[Server, list[Listed]], Awaitable[None]]) -> None:
        failures = 0
        while True:
            began = trio.current_time()
            try:
                await self._serve(on_listing)
            except Exception as error:  # Nothing that a server does may bring the engine down.
                self._trouble = self._config.redact(str(error))
            log.warning("The MCP server %s is down. %s", self.name, self._trouble)
            self.tried.set()
            steady = self._dialogue is not None and trio.current_time() - began > _STEADY_S
            failures = 0 if steady else failures
            self._resting = failures >= len(_RESTART_DELAYS_S)
            self._announce(None)
            await trio.sleep(_REST_S if self._resting else _RESTART_DELAYS_S[failures])
            if self._resting:
                self._wanted = trio.Event()
                await self._wanted.wait()
            failures, self._resting = failures + 1, False

    async def call(self, name: str, arguments: dict[str, Any], progress: Callable[[str], None]) -> Result:
        """A call is sent again only when the server says that it did not act on it."""
        token = self._last_token = self._last_token + 1
        self._progress[token] = progress
        try:
            try:
                return await self._call(name, arguments, token)
            except SessionExpired:
                return await self._call(name, arguments, token)
        except (RpcClosed, HttpError) as error:
            raise ToolError(f"The MCP server {self.name} gave no answer, and may have acted. {error}") from error
        except msgspec.ValidationError as error:
            raise ToolError(f"The MCP server {self.name} gave a malformed result: {error}") from error
        finally:
            del self._progress[token]

    async def _call(self, name: str, arguments: dict[str, Any], token: int) -> Result:
        dialogue = await self._connected()
        with trio.move_on_after(self._call_timeout_s):
            return await dialogue.call(name, arguments, token)
        raise RpcClosed(f"It took more than {self._call_timeout_s:g} s.")

    async def _connected(self) -> Dialogue:
        with trio.move_on_after(_WAIT_FOR_SERVER_S):
            while not self._resting:
                if self._dialogue and not self._dialogue.peer.closed.is_set():
                    return self._dialogue
                await self._changed.wait()
        raise ToolError(f"The MCP server {self.name} is not available. {self._trouble}")

    def _announce(self, dialogue: Dialogue | None) -> None:
        self._dialogue = dialogue
        self._changed.set()
        self._changed = trio.Event()

    async def _serve(self, on_listing: Callable[[Server, list[Listed]], Awaitable[None]]) -> None:
        """Connect, and keep the list of tools up to date. It ends by raising why the connection did."""

        async def refresh(dialogue: Dialogue) -> None:
            while True:
                await self._stale.wait()
                await on_listing(self, await self._list(dialogue))
                await trio.sleep(1)  # However often a server says that its list has changed.

        async with self._open() as dialogue, open_plain_nursery() as nursery:
            await self._greet(dialogue)
            nursery.start_soon(dialogue.hear_of_changes, partial(self._notified, _LIST_CHANGED, None))
            await on_listing(self, await self._list(dialogue))
            self._announce(dialogue)
            self.tried.set()
            nursery.start_soon(refresh, dialogue)
            await dialogue.peer.closed.wait()
            raise RpcClosed(dialogue.peer.close_reason)

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[Dialogue]:
        settings, config = self.settings, self._config
        if not settings.command:
            async with open_remote(settings, config.environ, _answer, self._notified) as remote:
                yield Dialogue(remote.peer, remote)
            return
        folder = settings.cwd or settings.working_directory
        own_env = {
            name: value if isinstance(value, str) else str(value).lower() for name, value in settings.env.items()
        }
        await refresh_secrets(config)
        # The record is entered late and left last, so that it is there for as long as the process is.
        async with (
            AsyncExitStack() as record,
            open_child(
                [settings.command, *settings.args],
                env=child_environment(config) | own_env,
                cwd=Path(folder).expanduser() if folder else None,  # noqa: ASYNC240
                on_request=_answer,
                on_notification=self._notified,
            ) as child,
        ):
            record.push_async_callback(self._processes.forget, child.marker)
            await self._processes.journal(child.marker, child.pid)
            yield Dialogue(child.peer)

    async def _greet(self, dialogue: Dialogue) -> None:
        with trio.move_on_after(self._connect_timeout_s):
            return await dialogue.greet()
        raise RpcClosed(f"It did not answer within {self._connect_timeout_s:g} s.")

    async def _list(self, dialogue: Dialogue) -> list[Listed]:
        self._stale = trio.Event()
        with trio.move_on_after(max(self._call_timeout_s, self._connect_timeout_s)):
            return await dialogue.list_tools()
        raise RpcClosed("Its list of tools did not come in time.")

    def _notified(self, method: str, params: Any) -> None:
        if method == _LIST_CHANGED:
            self._stale.set()
        elif method == "notifications/progress" and isinstance(params, dict):
            token = params.get("progressToken")
            if isinstance(token, int) and (progress := self._progress.get(token)):
                progress(self._config.redact(f"{params.get('message') or params.get('progress')}\n"))


async def _answer(method: str, params: Any) -> Any:
    if method == "ping":
        return {}
    raise RpcError(f"{method} is not supported.", METHOD_NOT_FOUND)


def _seconds(ms: float | None, seconds: float | None, default: float) -> float:
    return ms / 1000 if ms else seconds or default
