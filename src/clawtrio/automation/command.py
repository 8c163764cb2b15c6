"""A task that runs an operator's program in place of a turn. What the program prints is its reply."""

from __future__ import annotations

import hashlib
import math
from typing import Final

import trio

from clawtrio import keys
from clawtrio.automation.task import Task, failure_notice, status_of
from clawtrio.config.resolved import Config
from clawtrio.context.silence import SilenceFilter
from clawtrio.engine.engine import Engine
from clawtrio.envelope import Outcome, Status
from clawtrio.jsontext import well_formed
from clawtrio.nursery import open_plain_nursery
from clawtrio.tools.family import Family
from clawtrio.tools.output import Output
from clawtrio.tools.program import Program, RpcClosed, open_program
from clawtrio.tools.secrets import child_environment, masked, refresh_secrets

LINGER_S: Final = 2


async def run_command(config: Config, task: Task) -> tuple[Status, str]:
    """How it ended, with its reply or the reason for having none."""
    assert task.command
    workspace = config.agent(keys.agent_of(task.session_key, config.default_agent)).workspace
    await refresh_secrets(config)
    output, env = Output(config.secret_values), child_environment(config) | (task.command.env or {})
    try:
        await trio.Path(workspace).mkdir(parents=True, exist_ok=True)
        folder = workspace / await trio.Path(task.command.cwd or "").expanduser()
        with trio.move_on_after(task.options.timeout_s or math.inf) as limit:
            async with open_program(task.command.argv, env=env, cwd=folder, marker=_marker(config, task)) as program:
                await program.send(well_formed(task.command.input).encode())
                program.end_input()
                await _follow(program, output)
    except (RpcClosed, OSError, RuntimeError) as error:  # The last is for a `~name` that is no user's.
        return "failed", str(error)
    if limit.cancelled_caught:
        return "aborted", "timeout"
    if program.process.returncode:
        return "failed", masked(config, program.ending)
    output.add(b"")
    silence = SilenceFilter()
    reply = (silence.feed(output.since(0)) + silence.finish()).strip()
    return "answered" if reply else "silent", reply


async def _follow(program: Program, output: Output) -> None:
    """Until it exits, even if it closes its output first, and no longer because a child keeps that open."""

    async def await_exit() -> None:
        await program.process.wait()
        nursery.cancel_scope.relative_deadline = LINGER_S

    async with open_plain_nursery() as nursery:
        nursery.start_soon(await_exit)
        await program.follow(output.add, linger_s=math.inf)


async def end_survivors(config: Config, task: Task) -> tuple[Status, str]:
    """For a command from before a restart, which may have acted."""
    await Family(None, _marker(config, task)).end()
    return "failed", "The gateway stopped before the command had ended. It was not run again."


async def tell_chat(engine: Engine, task: Task, outcome: Outcome) -> None:
    """What the engine does for a turn."""
    text = outcome.text
    if status_of(outcome) in ("failed", "timed_out") and not task.options.quiet_failure:
        text = failure_notice(task.title, outcome.reason)
    if text and task.route.to and await engine.delivery.permits(task.session_key, task.route):
        await engine.delivery.send(task.session_key, task.route, text, task.id)


def _marker(config: Config, task: Task) -> str:
    return hashlib.sha256(f"{config.state_dir} {task.id}".encode()).hexdigest()[:24]
