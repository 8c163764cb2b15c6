"""What is said on one connection, in a version of the protocol that begins with a handshake or in one that has none."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Final

import msgspec
import trio

from clawtrio.errors import ToolError
from clawtrio.http import HttpError
from clawtrio.tools.jsonrpc import METHOD_NOT_FOUND, Peer, RpcClosed, RpcError
from clawtrio.tools.mcp.remote import Remote
from clawtrio.tools.mcp.shapes import Hello, Listed, Listing, Result

_WITH_HANDSHAKE: Final = ("2024-10-07", "2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
_STATELESS: Final = "2026-07-28"
_CLIENT: Final = {"name": "clawtrio", "version": "1"}
_HELLO: Final = {"protocolVersion": _WITH_HANDSHAKE[-1], "capabilities": {}, "clientInfo": _CLIENT}
_ENVELOPE: Final = {
    "io.modelcontextprotocol/protocolVersion": _STATELESS,
    "io.modelcontextprotocol/clientCapabilities": {},
    "io.modelcontextprotocol/clientInfo": _CLIENT,
}
_MAX_PAGES: Final = 100
_MAX_ROUNDS: Final = 10
_LISTEN_PAUSES_S: Final = (1, 2, 4, 8, 15, 30, 60, 120, 300)
_STEADY_S: Final = 10


class Dialogue:
    def __init__(self, peer: Peer, remote: Remote | None = None) -> None:
        self.peer, self._remote = peer, remote
        self._is_stateless = self._announces_changes = False

    async def greet(self) -> None:
        """The handshake is tried first, since an older server may not survive any other first request."""
        try:
            hello = msgspec.convert(await self.peer.request("initialize", _HELLO), Hello)
        except RpcError as refusal:
            hello = await self._discover(refusal)
        else:
            if hello.protocol_version not in _WITH_HANDSHAKE:
                raise RpcClosed(
                    f"It speaks version {hello.protocol_version[:40]!r} of the protocol, which is not served."
                )
            if self._remote:
                self._remote.agree_on(hello.protocol_version)
            await self.peer.notify("notifications/initialized")
        tools = hello.capabilities.get("tools")
        self._announces_changes = isinstance(tools, dict) and bool(tools.get("listChanged"))

    async def list_tools(self) -> list[Listed]:
        tools: list[Listed] = []
        cursor = None
        for _ in range(_MAX_PAGES):
            try:
                page = msgspec.convert(
                    await self._ask("tools/list", {} if cursor is None else {"cursor": cursor}), Listing
                )
            except RpcError as error:
                if error.code != METHOD_NOT_FOUND:
                    raise
                page = Listing()  # It has only resources or prompts.
            tools += (tool for tool in page.tools if (tool.execution or {}).get("taskSupport") != "required")
            # Some older servers end their list with an empty cursor.
            if (cursor := page.next_cursor) is None or not (cursor or self._is_stateless):
                if self._remote:
                    self._remote.schemas = {tool.name: tool.input_schema for tool in tools}
                return tools
        raise RpcClosed(f"Its list of tools has more than {_MAX_PAGES} pages.")

    async def call(self, name: str, arguments: dict[str, Any], progress_token: int) -> Result:
        params: dict[str, Any] = {"name": name, "arguments": arguments, "_meta": {"progressToken": progress_token}}
        for _ in range(_MAX_ROUNDS):
            result = msgspec.convert(await self._ask("tools/call", params), Result)
            if result.result_type != "input_required":
                return result
            if result.input_requests:
                break
            params["requestState"] = result.request_state  # It asks only to be called again.
            await trio.sleep(0.25)
        raise ToolError("The tool needs further input from the client, which cannot be given here.")

    async def hear_of_changes(self, on_gap: Callable[[], None]) -> None:
        """Keep open what the server announces a changed list on. `on_gap` says that an announcement may be lost."""
        failures = 0
        while self._announces_changes and failures < len(_LISTEN_PAUSES_S):
            began = trio.current_time()
            with suppress(HttpError, RpcError):
                if self._is_stateless:
                    await self._ask("subscriptions/listen", {"notifications": {"toolsListChanged": True}})
                elif not (self._remote and await self._remote.listen()):
                    return
            failures = 0 if trio.current_time() - began > _STEADY_S else failures
            await trio.sleep(_LISTEN_PAUSES_S[failures])
            failures += 1
            on_gap()

    async def _discover(self, refusal: RpcError) -> Hello:
        self._is_stateless = True
        if self._remote:
            self._remote.agree_on(_STATELESS, is_stateless=True)
        with suppress(RpcError, HttpError):
            hello = msgspec.convert(await self._ask("server/discover", {}), Hello)
            if _STATELESS in hello.supported_versions:
                return hello
        raise refusal

    async def _ask(self, method: str, params: dict[str, Any]) -> Any:
        def give_notice(request_id: int) -> None:
            if not (self._is_stateless and self._remote):  # There, hanging up is the notice.
                self.peer.notify_soon("notifications/cancelled", {"requestId": request_id})

        if self._is_stateless:
            params = {**params, "_meta": params.get("_meta", {}) | _ENVELOPE}
        return await self.peer.request(method, params, on_cancel=give_notice)
