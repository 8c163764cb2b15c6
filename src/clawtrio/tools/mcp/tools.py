"""The tools of all the configured MCP servers."""

from __future__ import annotations

import hashlib
import logging
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any, Final

import msgspec
import trio

from clawtrio.config.resolved import Agent, Config
from clawtrio.config.tools import McpServer
from clawtrio.errors import StorageError, ToolError
from clawtrio.messages import Text
from clawtrio.storage.api import Records
from clawtrio.tools.api import Content, Tool, ToolContext
from clawtrio.tools.mcp.server import Server
from clawtrio.tools.mcp.shapes import Listed, content_of, parameters_of, tool_name
from clawtrio.tools.processes import Processes
from clawtrio.tools.rights import may_use
from clawtrio.tools.secrets import refuse_mask

_KIND: Final = "mcp-tools"
_FIRST_START_S: Final = 3

log = logging.getLogger(__name__)


class McpTools:
    """Each server's list is stored, so that a restart neither waits for it nor offers the model other tools."""

    def __init__(self, config: Config, records: Records, processes: Processes) -> None:
        self._config, self._records = config, records
        self._servers = [
            Server(name, settings, config, processes)
            for name, settings in sorted(config.mcp.servers.items())
            if settings.enabled and _reachable(name, settings)
        ]
        self._listings: dict[str, list[Listed]] = {}
        self._tools: tuple[Tool, ...] = ()
        self._usable: dict[tuple[str, bool], tuple[Tool, ...]] = {}

    async def start(self, nursery: trio.Nursery) -> None:
        """Connect in the background. Only a server that is new in the config is waited for, and not for long."""
        stored = await self._records.all(_KIND)
        new = []
        for server in self._servers:
            if (record := stored.get(server.name)) and record["settings"] == _digest(server.settings):
                self._listings[server.name] = msgspec.convert(record["tools"], list[Listed])
            else:
                new.append(server)
                await self._take(server, [])
            nursery.start_soon(server.keep_connected, self._take)
        self._rebuild()
        with trio.move_on_after(_FIRST_START_S):
            for server in new:
                await server.tried.wait()

    def offered(self, agent: Agent, owner: bool) -> tuple[Tool, ...]:
        for server in self._servers:
            server.want()
        if (tools := self._usable.get((agent.id, owner))) is None:
            tools = tuple(each for each in self._tools if may_use(self._config, agent, each, owner=owner))
            self._usable[agent.id, owner] = tools
        return tools

    async def _take(self, server: Server, listing: list[Listed]) -> None:
        listing = sorted({each.name: each for each in listing}.values(), key=lambda each: each.name)
        if listing != self._listings.get(server.name):
            self._listings[server.name] = listing
            self._rebuild()
            with suppress(StorageError):
                await self._records.put(_KIND, server.name, {"settings": _digest(server.settings), "tools": listing})

    def _rebuild(self) -> None:
        tools: dict[str, Tool] = {}
        for server in self._servers:
            rules = server.settings.tool_filter
            for listed in self._listings.get(server.name, ()):
                if _named(rules.include or ("*",), listed.name) and not _named(rules.exclude, listed.name):
                    name = tool_name(server.name, listed.name, tools)
                    tools[name] = self._tool(name, server, listed)
        self._tools = tuple(tools.values())
        self._usable.clear()

    def _tool(self, name: str, server: Server, listed: Listed) -> Tool:
        async def run(arguments: dict[str, Any], context: ToolContext) -> Content:
            refuse_mask(str(arguments))
            result = await server.call(listed.name, arguments, context.progress)
            content = content_of(result)
            if result.is_error:
                raise ToolError("\n".join(each.text for each in content if isinstance(each, Text)))
            return content

        return Tool(
            name=name,
            description=listed.description or "",
            parameters=parameters_of(listed),
            run=run,
            groups=("mcp",),
            sequential=not server.settings.supports_parallel_tool_calls,
        )


def _reachable(name: str, settings: McpServer) -> bool:
    if not settings.command and not settings.url:
        log.warning("The MCP server %s is left out: it has neither a command nor a url.", name)
    return bool(settings.command or settings.url)


def _named(patterns: tuple[str, ...], name: str) -> bool:
    return any(fnmatchcase(name.lower(), pattern.strip().lower()) for pattern in patterns)


def _digest(settings: McpServer) -> str:
    return hashlib.sha256(msgspec.json.encode(settings)).hexdigest()
