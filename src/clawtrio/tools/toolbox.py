"""All the tools of an engine: which of them a turn is offered, and how a call is made and stopped."""

from __future__ import annotations

import logging
import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, Final

import trio
from msgspec import structs

from clawtrio.clock import Clock
from clawtrio.config.policy import matches
from clawtrio.config.resolved import Agent, Config
from clawtrio.envelope import Inbound
from clawtrio.errors import ClawtrioError, InvalidRequest, ToolError
from clawtrio.jsontext import well_formed
from clawtrio.messages import Text, ToolCall, ToolResult
from clawtrio.nursery import open_plain_nursery
from clawtrio.storage.api import Storage
from clawtrio.storage.rows import SessionRow
from clawtrio.tools.api import Content, Tool, ToolContext
from clawtrio.tools.commands import CommandTools
from clawtrio.tools.files import FileTools
from clawtrio.tools.function import tool as make_tool
from clawtrio.tools.memory.tools import MemoryTools
from clawtrio.tools.processes import Processes
from clawtrio.tools.rights import may_use
from clawtrio.tools.secrets import masked, refresh_secrets
from clawtrio.tools.supervision import supervised

if TYPE_CHECKING:
    from clawtrio.tools.mcp.tools import McpTools

_ABANDON_AFTER_S: Final = 2.0
_MAX_UNREPORTED_RUNS: Final = 1000

log = logging.getLogger(__name__)


@asynccontextmanager
async def open_toolbox(config: Config, storage: Storage, clock: Clock) -> AsyncIterator[Toolbox]:
    """End the tool processes that survived a crash, and on leaving, every process that was started meanwhile."""
    async with open_plain_nursery() as nursery:
        processes = Processes(nursery, storage.records, config.state_dir)
        await processes.end_survivors()
        mcp = None
        if config.mcp.servers:
            from clawtrio.tools.mcp.tools import McpTools

            mcp = McpTools(config, storage.records, processes)
            await mcp.start(nursery)
        yield Toolbox(config, storage, clock, nursery, processes, mcp)


class Toolbox:
    def __init__(
        self,
        config: Config,
        storage: Storage,
        clock: Clock,
        nursery: trio.Nursery,
        processes: Processes,
        mcp: McpTools | None,
    ) -> None:
        self._config, self._clock, self._nursery, self._processes = config, clock, nursery, processes
        self._mcp = mcp
        self._files = FileTools(config)
        commands, memory = CommandTools(config, processes), MemoryTools(config, storage)
        built_in = (self._files.reader, *self._files.writers, *commands.tools, *memory.tools)
        self._tools = {each.name: each for each in built_in}
        self._added: set[str] = set()
        self._usable: dict[tuple[str, bool], tuple[Tool, ...]] = {}
        self._abandoned: dict[str, list[str]] = {}

    @property
    def processes(self) -> Processes:
        return self._processes

    def add(self, tool: Tool | Callable[..., Any]) -> None:
        """Add a tool or a plain function. It may take the place of a built-in tool, whose policy groups it keeps."""
        tool = tool if isinstance(tool, Tool) else make_tool(tool)
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", tool.name):
            raise InvalidRequest(f"The tool name {tool.name!r} must be up to 64 ASCII letters, digits, `_` and `-`.")
        if tool.name in self._added:
            raise InvalidRequest(f"There are two tools named {tool.name!r}.")
        replaced = self._tools.get(tool.name)
        tool = structs.replace(tool, groups=tool.groups or (replaced.groups if replaced else ("program",)))
        self._added.add(tool.name)
        self._tools[tool.name] = tool
        self._usable.clear()

    def offered(self, agent: Agent, message: Inbound, row: SessionRow) -> tuple[Tool, ...]:
        """The tools of a turn. Their order is fixed, which keeps the provider's prompt cache valid."""
        owner = message.sender.owner
        if (tools := self._usable.get((agent.id, owner))) is None:
            tools = tuple(each for each in self._tools.values() if may_use(self._config, agent, each, owner=owner))
            self._usable[agent.id, owner] = tools
        if self._mcp:
            tools += tuple(each for each in self._mcp.offered(agent, owner) if each.name not in self._tools)
        if row.exec_security == "deny":
            tools = tuple(each for each in tools if "runtime" not in each.groups)
        if (chosen := message.options.tools) is not None:
            tools = tuple(each for each in tools if matches(chosen, each.name, each.groups))
        if owner and message.options.supervised:
            tools = tuple(supervised(self._config, each) for each in tools)
        return tools

    def flush_tools(self, agent: Agent, date: str) -> tuple[Tool, ...]:
        """The tools of a memory flush: `read`, and a `write` that can only append to a note under memory/."""
        reader, writer = self._files.reader, self._files.note_writer(agent.workspace, date)
        return (reader, writer) if may_use(self._config, agent, reader, owner=True) else (writer,)

    async def call(self, offered: Sequence[Tool], call: ToolCall, context: ToolContext) -> ToolResult:
        """Make a call. Whatever goes wrong is an error result, and only cancellation is raised."""
        try:
            await refresh_secrets(self._config)
            tool = _called_tool(offered, call)
            run = self._run_detached if tool.name in self._added else _run
            content, failed = await run(tool, _mended(call.arguments), context), False
            content = tuple(Text(self._clean(each.text)) if isinstance(each, Text) else each for each in content)
        except Exception as error:
            content, failed = (Text(self._explain(call.name, error)),), True
        content = tuple(each for each in content if not isinstance(each, Text) or each.text.strip())
        return ToolResult(call.id, call.name, content or (Text("(no output)"),), failed, self._clock())

    async def stop(self, run_id: str) -> None:
        """End the processes that a run began, and return when they are gone. It cannot be cancelled."""
        await self._processes.stop(lambda job: job.run_id == run_id)

    async def stop_session(self, session_key: str) -> None:
        """End the processes of a session as `stop` does, and forget their output."""
        await self._processes.stop_session(session_key)

    def abandoned(self, run_id: str) -> list[str]:
        """The names of the tools that were left running when a run was cancelled. Each is told once."""
        return self._abandoned.pop(run_id, [])

    async def _run_detached(self, tool: Tool, arguments: dict[str, Any], context: ToolContext) -> Content:
        """Run a tool in a task that the caller can walk away from, since the tool may not heed cancellation."""
        scope, done = trio.CancelScope(), trio.Event()
        result: Content | Exception = ToolError("The tool was stopped.")

        async def run() -> None:
            nonlocal result
            try:
                with scope:
                    result = await tool.run(arguments, context)
            except Exception as error:
                result = error
            except SystemExit as error:
                result = ToolError(f"The tool exited: {error}")
            finally:
                done.set()

        self._nursery.start_soon(run)
        try:
            await done.wait()
        except trio.Cancelled:
            scope.cancel()
            with trio.CancelScope(shield=True, relative_deadline=_ABANDON_AFTER_S):
                await done.wait()
            if not done.is_set() or (tool.threaded and scope.cancelled_caught):
                self._note_abandoned(context.message.run_id, tool.name)
            raise
        if isinstance(result, Exception):
            raise result
        return result

    def _note_abandoned(self, run_id: str, name: str) -> None:
        log.warning("The tool %s of run %s was abandoned, and may still be running.", name, run_id)
        self._abandoned.setdefault(run_id, []).append(name)
        if len(self._abandoned) > _MAX_UNREPORTED_RUNS:
            del self._abandoned[next(iter(self._abandoned))]

    def _clean(self, text: str) -> str:
        return masked(self._config, well_formed(text))

    def _explain(self, name: str, error: Exception) -> str:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        text = str(error) if isinstance(error, ClawtrioError) else f"{type(error).__name__}: {error}"
        text = self._clean(text)
        if not isinstance(error, ClawtrioError):
            log.warning("The tool %s failed with %s", name, text)
        return text if text.strip() else "The tool failed."


async def _run(tool: Tool, arguments: dict[str, Any], context: ToolContext) -> Content:
    return await tool.run(arguments, context)


def _mended(value: Any) -> Any:
    if isinstance(value, dict):
        return {well_formed(name): _mended(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_mended(item) for item in value]
    return well_formed(value) if isinstance(value, str) else value


def _called_tool(offered: Sequence[Tool], call: ToolCall) -> Tool:
    if not (tool := next((each for each in offered if each.name == call.name), None)):
        names = ", ".join(each.name for each in offered) or "none"
        raise ToolError(f"There is no tool {call.name[:100]!r} in this turn. The tools are: {names}.")
    if call.partial_args is not None:
        raise ToolError("The arguments were cut off or not a JSON object, so nothing was done. Send the call again.")
    return tool
