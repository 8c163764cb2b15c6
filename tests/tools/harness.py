"""A toolbox on a real state directory, called as the engine calls it."""

import os
import re
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path

import trio

from clawtrio.clock import system_clock
from clawtrio.config.load import load_config
from clawtrio.envelope import OWNER, Inbound, Sender, TurnOptions
from clawtrio.messages import ToolCall, text_of
from clawtrio.storage.local.storage import open_local_storage
from clawtrio.storage.rows import SessionRow
from clawtrio.tools.toolbox import open_toolbox

GUEST = Sender(id="telegram:7")
TRUSTING = {"tools": {"exec": {"security": "full"}}}
MAIN = "agent:main:main"


class Run:
    """One run's `ToolContext`. Its owner answers every question with `answer`."""

    def __init__(self, bench, run_id="run-1", key=MAIN, sender=OWNER, answer=False, tools=None, row=None, **fields):
        self.toolbox, self.agent, self.answer = bench.toolbox, bench.agent, answer
        options = TurnOptions(tools=tools)
        self.message = Inbound(run_id=run_id, session_key=key, text="", accepted_at=0, sender=sender, options=options)
        self.row = row or SessionRow(key=key, stored={"sessionId": "s1"}, session_id="s1", **fields)
        self.agent_id, self.workspace = self.agent.id, self.agent.workspace
        self.shown, self.asked = [], []
        self.only = None

    def progress(self, text):
        self.shown.append(text)

    async def approve(self, action):
        self.asked.append(action)
        return self.answer

    def waiting(self):
        return nullcontext()

    @property
    def offered(self):
        return self.only or self.toolbox.offered(self.agent, self.message, self.row)

    @property
    def names(self):
        return [tool.name for tool in self.offered]

    async def call(self, name, /, **arguments):
        return await self.toolbox.call(self.offered, ToolCall("call-1", name, arguments), self)

    async def ok(self, name, /, **arguments):
        result = await self.call(name, **arguments)
        assert not result.is_error, result
        return text_of(result.content)

    async def fails(self, name, /, **arguments):
        result = await self.call(name, **arguments)
        assert result.is_error, result
        return text_of(result.content)

    async def background(self, command, **arguments):
        return re.search(r"sessionId (\w+)", await self.ok("exec", command=command, background=True, **arguments))[1]


class Bench:
    def __init__(self, config, storage, toolbox):
        self.config, self.storage, self.toolbox = config, storage, toolbox
        self.agent = config.agent("main")
        self.workspace = self.agent.workspace
        self.workspace.mkdir(parents=True, exist_ok=True)

    def run(self, **options):
        return Run(self, **options)

    def file(self, name, content):
        path = self.workspace / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    async def pids(self, count):
        """The process ids that a command has written to the file `pids`."""
        path = self.workspace / "pids"
        await until(lambda: path.exists() and len(path.read_text().split()) >= count)
        return [int(word) for word in path.read_text().split()]


@asynccontextmanager
async def open_bench(state_dir, overrides=None, **environ):
    config = load_config(state_dir, overrides, {"PATH": os.environ["PATH"], "HOME": str(state_dir), **environ})
    async with (
        open_local_storage(config, system_clock) as storage,
        open_toolbox(config, storage, system_clock) as toolbox,
    ):
        yield Bench(config, storage, toolbox)


async def until(condition):
    with trio.fail_after(20):
        while not condition():
            await trio.sleep(0.01)


def running(pid):
    try:
        os.kill(pid, 0)
        return not Path("/proc/self").exists() or ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False
