"""Each built-in tool on a small input and a large one: its CPU time, and the longest that the event loop had to wait.

    python bench/tools.py [WORD]

The CPU time is this process's, threads included. The wait is the CPU time that the process used between two turns of a
task that sleeps for 1 ms, so other work on the machine does not count. Each figure is the least of three calls.
"""

import random
import sys
import tempfile
import time
from pathlib import Path

import trio

sys.path.insert(0, str(Path(__file__).parent.parent))

import clawtrio
from clawtrio.automation.opening import open_automation
from clawtrio.gateway.automation import ListJobs, Methods
from clawtrio.testing import ScriptedModel
from tests.tools.harness import TRUSTING, open_bench

LINE = "The quick brown fox jumps over the lazy dog, à la carte. 0123456789\n"


async def measure(name, work, times=3):
    if sys.argv[1:] and sys.argv[1] not in name:
        return
    results = []
    for _ in range(times):
        longest = 0

        async def watch():
            nonlocal longest
            while True:
                before = time.process_time()
                try:
                    await trio.sleep(0.001)
                finally:
                    longest = max(longest, time.process_time() - before)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch)
            await trio.sleep(0.002)
            began = time.process_time()
            await work()
            used = time.process_time() - began
            nursery.cancel_scope.cancel()
        results.append((used, longest))
    used, longest = map(min, zip(*results, strict=True))
    print(f"{name:<46}{used * 1000:>9.1f} ms of CPU{longest * 1000:>8.1f} ms waited", flush=True)


async def files(bench, run):
    for label, lines in (("10 KB", 150), ("100 MB", 1_450_000)):
        bench.file("text", LINE * lines)
        await measure(f"read, {label}, first page", lambda: run.ok("read", path="text"))
        await measure(f"read, {label}, last page", lambda lines=lines: run.ok("read", path="text", offset=lines - 100))
    for label, lines, ending in (("10 KB", 150, "\n"), ("7.5 MB", 108_000, "\n"), ("7.5 MB, CRLF", 108_000, "\r\n")):
        text = "".join(f"<{part}>\n" + LINE * (lines // 20) for part in range(20)).replace("\n", ending)
        edits = [{"oldText": f"<{part}>\nThe", "newText": f"<{part}>\nThe"} for part in range(20)]
        await measure(f"write, {label}", lambda text=text: run.ok("write", path="text", content=text))
        bench.file("text", text)
        await measure(f"edit, {label}, 20 places", lambda edits=edits: run.ok("edit", path="text", edits=edits))


async def commands(bench, run):
    await measure("exec, one line", lambda: run.ok("exec", command="echo hi"))
    for label, line in (("100 MB", LINE), ("100 MB in colour", f"\x1b[31m{LINE}\x1b[0m")):
        bench.file("text", line * (100_000_000 // len(line)))
        await measure(f"exec, {label}", lambda: run.ok("exec", command="cat text", yieldMs=600_000))


async def memory(bench, run):
    dice = random.Random(1)
    words = ["".join(dice.choices("abcdefghij", k=6)) for _ in range(20_000)]
    for count in (10, 10_000):
        for number in range(count):
            bench.file(f"memory/{number}.md", " ".join(dice.choices(words, k=150)))
        await trio.sleep(2.5)  # A note that has only just been written is read again by each search.
        for label, times in (("first", 1), ("later", 3)):
            await measure(
                f"memory_search, {count:,} notes, {label}", lambda: run.ok("memory_search", query=words[0]), times
            )
        await measure(f"memory_get, {count:,} notes", lambda: run.ok("memory_get", path="memory/1.md"))


async def jobs(state, run):
    async with (
        clawtrio.open_engine(state, model=ScriptedModel()) as engine,
        open_automation(engine, keeps_time=False) as automation,
    ):
        methods, spec = Methods(engine, automation), {"schedule": {"everyMs": 10**9}, "payload": {"message": "x"}}
        for count in (10, 10_000):
            while len(automation.jobs.by_id) < count:
                await automation.jobs.add(spec)
            await measure(f"cron list, {count:,} jobs", lambda: automation.tools[0].run({"action": "list"}, run))
            for label, params in (("", ListJobs()), (" of an agent", ListJobs(agent_id="main"))):
                await measure(f"cron.list{label}, {count:,} jobs", lambda p=params: methods.jobs(run.message.sender, p))


async def main(scratch):
    async with open_bench(scratch / "tools", TRUSTING, SOME_API_KEY="not-a-real-key") as bench:
        for part in (files, commands, memory):
            await part(bench, bench.run())
        await jobs(scratch / "jobs", bench.run())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        trio.run(main, Path(folder))
