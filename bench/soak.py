"""Run many turns over many sessions with many clients connected, and check that the gateway does not grow.

The gateway has a process of its own, with a model inside it that answers at once. Two clients send, and hear every
event. The others hold only the approvals scope, so they hear the ticks and no turns; they keep being replaced.
Among the turns are tool calls, summaries, aborts and resets.
"""

import argparse
import itertools
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter, deque
from pathlib import Path
from typing import NamedTuple

import trio

sys.path.insert(0, str(Path(__file__).parent.parent))

from clawtrio.gateway.hub import Method
from clawtrio.gateway.protocol import Params
from clawtrio.messages import Usage, UserMessage
from clawtrio.nursery import open_plain_nursery
from clawtrio.testing import HeldCall, call
from tests.support.gateway import ADMIN, APPROVALS, TOKEN, Port, open_served

SENDERS, TURNS_AT_ONCE, TURNS_PER_RECONNECT = 2, 32, 50
SAMPLES, WARM_UP_SAMPLES = 10, 3
MAX_MEMORY_GROWTH = 1.1
SLACK = 5
"""Tasks and descriptors that come and go at rest, such as those of a rewrite of the store."""


class Gauges(NamedTuple):
    memory_mb: float
    tasks: int
    descriptors: int


class QuickModel:
    context_window = 200_000

    def __init__(self):
        self._random = random.Random(0)

    async def complete(self, request, on_delta, /):
        held, luck = HeldCall(request, on_delta), self._random.random()
        uses_tool = luck < 0.1 and isinstance(request.messages[-1], UserMessage) and request.tools
        tokens = 190_000 if luck > 0.995 else 2000
        held.answer(call("look_up") if uses_tool else "A short answer. " * 10, Usage(input=tokens, output=40))
        return await held._result()


async def serve(state):
    async def look_up() -> str:
        """Look something up."""
        return "Found. " * 50

    async def measure(*_):
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        descriptors = len(list(Path("/proc/self/fd").iterdir()))
        tasks = trio.lowlevel.current_statistics().tasks_living
        return list(Gauges(pages * os.sysconf("SC_PAGESIZE") / 2**20, tasks, descriptors))

    config = {
        "agents": {"defaults": {"maxConcurrent": TURNS_AT_ONCE}},
        "session": {"reset": {"mode": "idle", "idleMinutes": 100_000}},
    }
    async with open_served(state, config, QuickModel(), tools=[look_up]) as served:
        served.gateway.add_methods(Method("soak.measure", ADMIN, Params, measure))
        print(served.port, flush=True)
        await trio.to_thread.run_sync(sys.stdin.read)  # Until the driver has gone, however it goes.


class Sender:
    """Unlike the client of the tests, it keeps no frames."""

    def __init__(self, socket):
        self._socket, self._awaited, self._numbers = socket, {}, itertools.count()

    async def read(self):
        while True:
            frame = json.loads(await self._socket.get_message())
            payload = frame.get("payload") or {}
            name = payload.get("runId") if frame.get("event") == "chat" and "outcome" in payload else frame.get("id")
            assert frame.get("ok", True), frame
            if channel := self._awaited.pop(name, None):
                channel.send_nowait(payload)

    def expect(self, name):
        self._awaited[name], receiver = trio.open_memory_channel(1)
        return receiver.receive

    async def call(self, method, **params):
        response = self.expect(request_id := str(next(self._numbers)))
        frame = {"type": "req", "id": request_id, "method": method, "params": params}
        await self._socket.send_message(json.dumps(frame))
        return await response()


class Driver:
    def __init__(self, port, sessions):
        self._port, self._sessions, self._random = port, sessions, random.Random(0)
        self._senders, self._quiet, self.outcomes = [], deque(), Counter()

    async def connect(self, clients):
        for _ in range(SENDERS):
            sender = Sender(await self._port.websocket())
            self._port.nursery.start_soon(sender.read)
            client = {"id": "cli", "mode": "cli", "version": "1", "platform": "linux"}
            hello = {"minProtocol": 4, "maxProtocol": 4, "role": "operator", "scopes": [ADMIN], "client": client}
            await sender.call("connect", **hello, auth={"token": TOKEN})
            self._senders.append(sender)
        for _ in range(clients - SENDERS):
            self._quiet.append(await self._port.connect(scopes=[APPROVALS]))

    async def run(self, numbers):
        async def work():
            for number in numbers:
                with trio.fail_after(120):
                    await self._turn(number)

        async with trio.open_nursery() as nursery:
            for _ in range(TURNS_AT_ONCE):
                nursery.start_soon(work)

    async def measure(self):
        await trio.sleep(0.2)
        assert not any(client.is_closed for client in self._quiet)
        return Gauges(*await self._senders[0].call("soak.measure"))

    async def _turn(self, number):
        sender, key, luck = self._senders[number % SENDERS], f"s{number % self._sessions}", self._random.random()
        outcome = sender.expect(run_id := f"m{number}")
        await sender.call("chat.send", sessionKey=key, message=f"Question {number}?", idempotencyKey=run_id)
        if luck < 0.01:
            await sender.call("chat.abort", sessionKey=key)
        status = (await outcome())["outcome"]
        self.outcomes[status] += 1
        if luck > 0.995:
            await sender.call("sessions.reset", key=key)
        if not number % TURNS_PER_RECONNECT:
            await self._quiet.popleft().socket.aclose()
            self._quiet.append(await self._port.connect(scopes=[APPROVALS]))


async def soak(port, turns, sessions, clients):
    """Returns what went wrong."""
    samples = []
    async with open_plain_nursery() as nursery:
        driver = Driver(Port(port, nursery), sessions)
        await driver.connect(clients)
        print(f"{'turns':>9} {'memory':>9} {'tasks':>7} {'descriptors':>12}")
        for start, end in itertools.pairwise(turns * part // SAMPLES for part in range(SAMPLES + 1)):
            await driver.run(iter(range(start, end)))
            samples.append(now := await driver.measure())
            print(f"{end:9,} {now.memory_mb:6.1f} MB {now.tasks:7,} {now.descriptors:12,}", flush=True)
    print(", ".join(f"{count:,} {status}" for status, count in driver.outcomes.items()))
    warm = samples[WARM_UP_SAMPLES - 1]
    limits = Gauges(warm.memory_mb * MAX_MEMORY_GROWTH, warm.tasks + SLACK, warm.descriptors + SLACK)
    peaks = map(max, zip(*samples[WARM_UP_SAMPLES:], strict=True))
    grown = [f"{name} grew" for name, peak, limit in zip(Gauges._fields, peaks, limits, strict=True) if peak > limit]
    return grown + [f"turns ended as {status}" for status in driver.outcomes.keys() - {"answered", "aborted"}]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=100_000)
    parser.add_argument("--sessions", type=int, default=20_000)
    parser.add_argument("--clients", type=int, default=1000)
    parser.add_argument("--serve", type=Path, help=argparse.SUPPRESS)
    options, began = parser.parse_args(), time.monotonic()
    if options.serve:
        return trio.run(serve, options.serve)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, options.clients + 500), hard))
    with tempfile.TemporaryDirectory() as state:
        arguments = [sys.executable, __file__, "--serve", state]
        with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as gateway:
            faults = trio.run(soak, int(gateway.stdout.readline()), options.turns, options.sessions, options.clients)
    print(f"{'; '.join(faults) or 'Flat after warm-up'}, in {time.monotonic() - began:.0f} s")
    return bool(faults or gateway.returncode)


if __name__ == "__main__":
    sys.exit(main())
