"""The gateway at ten times the rig's sizes, with a large live context, and with long replies.

    ../shared/rig/run python bench/scale.py "$PWD/.venv/bin/clawtrio" [--only NAME,...]

It runs inside the rig, whose model answers at once. `loop_ms` is the slowest answer to `health` on a second connection
meanwhile, so it bounds how long anything held the event loop.
"""

import argparse
import json
import os
import tempfile
import time
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import median

import trio
from client import open_client, shown
from corpus import entry, seed_session, write_store
from gateway import Gateway
from measure import MAIN, ms_since, running, turn
from model import open_model

NO_HOUSEKEEPING = {"agents": {"defaults": {"compaction": {"memoryFlush": {"enabled": False}}}}}


async def turn_times(client, model, count=30):
    return [(await turn(client, model))[1] for _ in range(count)]


@asynccontextmanager
async def loop_watch(gateway, figures, name):
    async def ask_again_and_again(client):
        while True:
            began = time.perf_counter()
            await client.call("health")
            figures[name] = max(figures.get(name, 0), ms_since(began))
            await trio.sleep(0.005)

    async with open_client(gateway.port) as client, trio.open_nursery() as nursery:
        nursery.start_soon(ask_again_and_again, client)
        yield
        nursery.cancel_scope.cancel()


async def plain(gateway, model):
    async with running(gateway) as client:
        return {"turn_ms": median(await turn_times(client, model))}


async def huge(gateway, model):
    """A transcript of 2 GB."""
    with seed_session(gateway.sessions) as transcript:
        transcript.fill(2048)
    os.sync()  # Or the gateway's first sync would write out all that was just generated.
    async with running(gateway, NO_HOUSEKEEPING) as client:
        await turn(client, model, "agent:main:warm-up")
        first, *rest = await turn_times(client, model)
        began = time.perf_counter()
        await client.call("chat.history", sessionKey=MAIN, limit=50)
        return {"huge_resume_ms": first, "huge_turn_ms": median(rest), "huge_history_ms": ms_since(began)}


async def throng(gateway, model):
    """A store of 100,000 sessions, for long enough to meet several rewrites of sessions.json."""
    rows = {f"agent:main:discord:channel:{n}": entry(n, displayName=f"#{n}") for n in range(100_000)}
    write_store(gateway.sessions, rows)
    del rows
    os.sync()
    async with running(gateway) as client:
        times, until = [], trio.current_time() + 10
        while trio.current_time() < until:
            times += await turn_times(client, model, 1)
        began = time.perf_counter()
        await client.call("sessions.list", limit=50)
        figures = {
            "throng_turn_ms": median(times),
            "throng_worst_ms": max(times[1:]),
            "throng_list_ms": ms_since(began),
        }
        async with loop_watch(gateway, figures, "throng_loop_ms"):
            await turn_times(client, model, 100)
    return figures


async def context(gateway, model):
    """A live context of 150,000 tokens, in 1,000 messages."""
    with seed_session(gateway.sessions) as transcript:
        for _ in range(500):
            transcript.user("word " * 60)
            transcript.assistant("word " * 180)
    async with running(gateway) as client:
        figures = {"context_turn_ms": median(await turn_times(client, model))}
        async with loop_watch(gateway, figures, "context_loop_ms"):
            await turn_times(client, model, 10)
    return figures


async def stream(gateway, model):
    """The gateway's CPU time for each piece of a reply of 2,000 pieces, and of one of 40,000."""
    figures = {}
    async with running(gateway) as client:
        for pieces, replies in ((2000, 20), (40_000, 1)):
            cpu_s = gateway.cpu_s()
            for number in range(replies):
                run = await client.send(f"agent:main:{pieces}-{number}", "go on and on")
                await (await model.next()).say(*["piece "] * pieces)
                assert shown(await client.end_of(run)).count("piece") == pieces
            figures[f"piece_of_{pieces}_us"] = (gateway.cpu_s() - cpu_s) * 1e6 / (pieces * replies)
    return figures


WORKLOADS = {work.__name__: work for work in (plain, huge, throng, context, stream)}


async def measure(command, names):
    figures = {}
    for name in names:
        with tempfile.TemporaryDirectory() as home:
            async with open_model() as model:
                gateway = Gateway(command, Path(home), model.port)
                try:
                    figures |= await WORKLOADS[name](gateway, model)
                finally:
                    gateway.stop()
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command")
    parser.add_argument("--only", default=",".join(WORKLOADS))
    arguments = parser.parse_args()
    figures = trio.run(measure, arguments.command, arguments.only.split(","))
    for name, value in figures.items():
        print(f"{name:20}{value:10.1f}")
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
