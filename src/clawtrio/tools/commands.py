"""The tools `exec` and `process`."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Final, Literal

import trio
from msgspec import Meta

from clawtrio.config.policy import matches
from clawtrio.config.resolved import Config
from clawtrio.errors import ToolError
from clawtrio.tools.api import ToolContext
from clawtrio.tools.approval import clear_command, clear_input
from clawtrio.tools.function import builtin_tool
from clawtrio.tools.keystrokes import keystroke
from clawtrio.tools.processes import Command, Job, Processes
from clawtrio.tools.rights import may_use
from clawtrio.tools.schema import UNLISTED
from clawtrio.tools.secrets import child_environment, refuse_mask

_PROGRESS_S: Final = 0.25
_MAX_POLL_MS: Final = 30_000
_INPUT_TIMEOUT_S: Final = 10

Action = Literal["list", "poll", "log", "write", "send-keys", "submit", "paste", "kill", "clear", "remove"]
Ignored = Annotated[Any, UNLISTED]
"""OpenClaw's models pass these. Rights come from the config and the owner, never from the model."""


class CommandTools:
    def __init__(self, config: Config, processes: Processes) -> None:
        self._config, self._processes = config, processes
        self._process_tool = builtin_tool(self.process, "runtime", sequential=True)
        self.tools = (builtin_tool(self.exec, "runtime"), self._process_tool)

    async def exec(
        self,
        context: ToolContext,
        command: str,
        workdir: str = "",
        env: dict[str, str] | None = None,
        yield_ms: Annotated[float, Meta(description="Wait this long, then leave it running")] | None = None,
        background: bool = False,
        timeout: Annotated[float, Meta(description="Seconds until it is killed")] | None = None,  # noqa: ASYNC109
        pty: bool = False,
        host: Ignored = None,
        node: Ignored = None,
        security: Ignored = None,
        ask: Ignored = None,
        elevated: Ignored = None,
    ) -> str:
        """Run a shell command in the workspace. A slow one goes on in the background: follow it with `process`."""
        if host in ("sandbox", "node"):
            raise ToolError(f"There is no {host} here. Commands run on the gateway's own machine.")
        if not command.strip():
            raise ToolError("`command` is empty.")
        env = env or {}
        refuse_mask(" ".join([command, *env.values()]))
        agent, message = self._config.agent(context.agent_id), context.message
        folder = await trio.to_thread.run_sync(_folder, context.workspace, workdir)
        planned = Command(
            text=await clear_command(self._config, context, command, folder, env),
            folder=folder,
            env=child_environment(self._config) | ({"TERM": "xterm-256color"} if pty else {}) | env,
            timeout_s=agent.tools.exec.timeout_sec if timeout is None else timeout if timeout > 0 else math.inf,
            terminal=pty,
            # Otherwise a program that reads its input by default would wait for ever.
            takes_input=background or yield_ms is not None,
        )
        wait_ms = 0 if background else agent.tools.exec.background_ms if yield_ms is None else max(yield_ms, 0)
        job = Job(planned, message.session_key, message.run_id, self._config.secret_values)
        self._processes.start(job)
        try:
            await job.started.wait()
            await _watch(job, context, wait_ms / 1000 if self._can_follow(context) else math.inf)
        except BaseException:
            await self._processes.stop(lambda each: each is job)
            raise
        if job.ending is None:
            self._processes.enlist(job)
        elif job.failed:
            raise ToolError(_report(job))
        return _report(job, quiet_success=True)

    async def process(
        self,
        context: ToolContext,
        action: Action,
        session_id: str = "",
        data: Annotated[str, Meta(description="Input for write, submit (adds Enter) or paste")] = "",
        keys: Annotated[tuple[str, ...], Meta(description="For send-keys: Enter, Up, C-c")] = (),
        eof: bool = False,
        offset: int | None = None,
        limit: int | None = None,
        timeout: Annotated[float, Meta(description="Milliseconds that poll waits")] = 0,  # noqa: ASYNC109
        text: Annotated[str, UNLISTED] = "",
        literal: Annotated[str, UNLISTED] = "",
        hex_: Annotated[tuple[str, ...], UNLISTED] = (),
        bracketed: Annotated[bool, UNLISTED] = True,
    ) -> str:
        """Follow, type into or end a background command. poll gives new output, log gives lines of all of it."""
        keep_s = self._config.agent(context.agent_id).tools.exec.cleanup_ms / 1000
        jobs = {job.id: job for job in self._processes.listed(context.message.session_key, keep_s)}
        if action == "list":
            return "\n".join(map(_summary, jobs.values())) or "There are no background commands."
        if not (job := jobs.get(session_id.strip())):
            raise ToolError(f"`sessionId` must be one of this conversation's commands: {', '.join(jobs) or 'none'}.")
        if action == "poll":
            await _watch(job, context, min(max(timeout, 0), _MAX_POLL_MS) / 1000)
            return _report(job)
        if action == "log":
            return f"{job.output.lines(offset, limit if limit and limit > 0 else 200)}\n{_state(job)}"
        if action in ("kill", "clear", "remove"):
            return await self._end(job, action)
        typed = data + text + literal
        if action == "paste" and bracketed and job.command.terminal:
            typed = f"\x1b[200~{typed}\x1b[201~"
        typed += "".join(map(keystroke, (*keys, "Enter") if action == "submit" else keys))
        if not job.command.terminal and action in ("submit", "send-keys"):
            typed = typed.replace("\r", "\n")  # As a terminal would.
        try:
            raw = bytes.fromhex("".join(byte.lower().removeprefix("0x").zfill(2) for byte in hex_))
        except ValueError:
            raise ToolError('`hex` is a list of bytes such as "1b".') from None
        return await self._type(job, context, typed.encode() + raw, eof)

    def _can_follow(self, context: ToolContext) -> bool:
        agent, message = self._config.agent(context.agent_id), context.message
        chosen = message.options.tools is None or matches(message.options.tools, "process", self._process_tool.groups)
        return chosen and may_use(self._config, agent, self._process_tool, owner=message.sender.owner)

    async def _end(self, job: Job, action: Action) -> str:
        if action == "clear" and job.ending is None:
            raise ToolError("It is still running. Use kill or remove.")
        if action != "clear":
            await self._processes.stop(lambda each: each is job)
        if action != "kill":
            self._processes.delist(job)
        return _report(job)

    async def _type(self, job: Job, context: ToolContext, data: bytes, eof: bool) -> str:
        if job.ending or not (stream := job.input):
            raise ToolError(job.ending or "Its input is closed. A command gets input with `background` or `pty`.")
        if not data and not eof:
            raise ToolError("There is nothing to send. Give `data`, `keys` or `eof`.")
        shown = data.decode(errors="backslashreplace")
        refuse_mask(shown)
        await clear_input(self._config, context, job.command.text, shown + " (end of input)" * eof)
        try:
            with trio.fail_after(_INPUT_TIMEOUT_S):
                if eof and job.command.terminal:
                    data += b"\x04" if data[-1:] in b"\r\n" else b"\x04\x04"  # The first only ends an open line.
                await stream.send_all(data)
            if eof and not job.command.terminal:
                job.input = None
                await stream.aclose()
        except (trio.BrokenResourceError, trio.ClosedResourceError, trio.TooSlowError):
            raise ToolError("The command is not reading its input. It may have got a part of it.") from None
        return f"Sent {len(data)} bytes."


def _folder(workspace: Path, workdir: str) -> Path:
    workspace.mkdir(parents=True, exist_ok=True)
    with suppress(OSError, RuntimeError):  # The last is for a `~name` that is no user's.
        if (folder := workspace / Path(workdir).expanduser()).is_dir():
            return folder.resolve()
    raise ToolError(f"The workdir {workdir} is not a folder.")


async def _watch(job: Job, context: ToolContext, seconds: float) -> None:
    """Wait for a command to end, and show what it prints meanwhile."""
    shown = job.output.length
    with trio.move_on_after(seconds):
        while job.ending is None:
            if job.output.length > shown:
                context.progress(job.output.since(max(shown, job.output.length - 2000)))
                shown = job.output.length
            with trio.move_on_after(_PROGRESS_S):
                await job.finished.wait()


def _report(job: Job, *, quiet_success: bool = False) -> str:
    """The output that the model has not seen yet, and the state."""
    news = job.output.since(job.reported).rstrip("\n")
    job.reported = job.output.length
    if quiet_success and job.ending:
        return news
    return f"{news}\n\n{_state(job)}" if news else _state(job)


def _summary(job: Job) -> str:
    return f"{job.id}  {job.ending or 'Running.'}  {job.command.text[:120]!r}"


def _state(job: Job) -> str:
    return job.ending or f"Still running, as sessionId {job.id} of the process tool."
