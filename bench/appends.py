"""Local storage beside a bare loop with the same syncs, and what the size of the store costs.

python bench/appends.py                  # durable appends from 100 sessions
python bench/appends.py --rows 100000    # also start-up, a turn and a page of the list, with that many sessions
"""

import argparse
import json
import os
import tempfile
import time
import uuid
from pathlib import Path
from statistics import median

import trio

from clawtrio.clock import iso_time, system_clock
from clawtrio.config.load import load_config
from clawtrio.envelope import Inbound, Outcome
from clawtrio.messages import UserMessage
from clawtrio.nursery import open_plain_nursery
from clawtrio.storage.local.storage import open_local_storage
from clawtrio.storage.rows import RowQuery
from clawtrio.transcript.entries import MessageEntry
from clawtrio.transcript.file import encode_entries, new_entry_id

SESSIONS, APPENDS, ROUNDS = 100, 20, 7
MAIN = "agent:main:main"


def entry_below(parent_id):
    now = system_clock()
    return MessageEntry(new_entry_id(), parent_id, iso_time(now), UserMessage(content="word " * 100, timestamp=now))


def open_storage(folder):
    return open_local_storage(load_config(folder, environ={}), system_clock)


async def appends_per_s(session):
    began = time.perf_counter()
    async with trio.open_nursery() as nursery:
        for number in range(SESSIONS):
            nursery.start_soon(session, number)
    return SESSIONS * APPENDS / (time.perf_counter() - began)


async def compare_appends(folder):
    async def bare(number):
        fd = os.open(folder / f"{number}.bare", os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_DSYNC)
        for _ in range(APPENDS):
            await trio.to_thread.run_sync(os.write, fd, encode_entries([entry_below(None)]))
        os.close(fd)

    async def ours(number):
        async with storage.claim(f"agent:main:{number}") as claim:
            for _ in range(APPENDS):
                claim.append(entry_below(claim.branch.cursor))
                await claim.commit()

    async with open_storage(folder / "appends") as storage:
        _, *rounds = [(await appends_per_s(ours), await appends_per_s(bare)) for _ in range(ROUNDS + 1)]
        for row in (await storage.rows(RowQuery())).rows:
            assert len((await storage.history(row, 10**6)).rows) == APPENDS * (ROUNDS + 1)
    ours_rate, bare_rate = map(median, zip(*rounds, strict=True))
    print(f"appends/s: {ours_rate:,.0f}, bare loop {bare_rate:,.0f}, ratio {median(a / b for a, b in rounds):.0%}")


async def turn(storage):
    run_id = str(uuid.uuid4())
    await storage.accept(Inbound(run_id=run_id, session_key=MAIN, text="hello", accepted_at=system_clock()))
    async with storage.claim(MAIN) as claim:
        for _ in range(2):
            claim.append(entry_below(claim.branch.cursor))
        outcome = Outcome(run_id=run_id, session_key=MAIN, status="answered", ended_at=system_clock())
        await claim.commit({"inputTokens": len(claim.branch.items), "lastInteractionAt": system_clock()}, [outcome])


async def times_ms(work, for_s):
    times, until = [], time.perf_counter() + for_s
    while (began := time.perf_counter()) < until:
        await work()
        times.append((time.perf_counter() - began) * 1000)
        await trio.sleep(0.002)
    return times


def write_store(folder, count):
    (sessions := folder / "agents/main/sessions").mkdir(parents=True)
    fields = {"chatType": "channel", "channel": "discord", "inputTokens": 1200, "outputTokens": 80, "model": "m"}
    rows = {
        f"agent:main:discord:channel:{n}": {"sessionId": str(uuid.uuid4()), "updatedAt": system_clock() - n, **fields}
        for n in range(count)
    }
    (sessions / "sessions.json").write_text(json.dumps(rows, indent=2))


async def measure_store(folder, count):
    write_store(folder, count)
    stalls = []

    async def watch_loop():
        while True:
            began = time.perf_counter()
            await trio.sleep(0.005)
            stalls.append((time.perf_counter() - began - 0.005) * 1000)

    async with open_plain_nursery() as nursery:
        nursery.start_soon(watch_loop)
        began = time.perf_counter()
        async with open_storage(folder):
            first_start = time.perf_counter() - began
        began = time.perf_counter()
        async with open_storage(folder) as storage:
            start = time.perf_counter() - began
            cpu = time.process_time()
            turns = await times_ms(lambda: turn(storage), 5)
            cpu = (time.process_time() - cpu) * 1000 / len(turns)
            page = median(await times_ms(lambda: storage.rows(RowQuery(limit=50)), 0.3))
            by_key = median(await times_ms(lambda: storage.rows(RowQuery(search=MAIN, limit=5)), 0.3))
    print(
        f"{count:,} sessions, in ms: first start {first_start * 1000:,.0f}, start {start * 1000:.1f}, "
        f"turn {median(turns):.2f} (worst {max(turns):.1f}, CPU {cpu:.2f}), page of 50 {page:.2f}, "
        f"search by key {by_key:.2f}, longest stall of the loop {max(stalls):.0f}"
    )


async def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="*", default=[], help="sizes of the store to measure")
    sizes = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as scratch:
        await compare_appends(Path(scratch))
        for count in sizes:
            await measure_store(Path(scratch, f"rows-{count}"), count)


if __name__ == "__main__":
    trio.run(main)
