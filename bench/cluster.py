"""What a turn costs on PostgreSQL against local files, and how throughput grows with the number of nodes.

The server is one of the benchmark's own, on this machine and this disk, with fsync on.
"""

import argparse
import itertools
import json
import re
import signal
import statistics
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

import trio

sys.path.insert(0, str(Path(__file__).parent.parent))

import clawtrio
from clawtrio.testing import ScriptedModel
from tests.support.gateway import TOKEN, merged, open_process
from tests.support.model_servers import open_model_server
from tests.support.postgres import find_programs, running_server, sql

SESSIONS, ROUNDS, TURNS = 200, 5, 400
TEXT = "A message of ordinary length, about this long, with a question in it?"
REPLY = "An answer of two or three sentences. " * 8
# For pgbench: the two statements of a turn, with values of the usual sizes. `:replies` is 1 for a turn from a chat.
TURN_SCRIPT = r"""
\set key :client_id * 1000 + random(1, 100)
\set run random(1, 1000000000000000)
SELECT held, coalesce(transcript_size, 0) AS size FROM take(:node, :key, true, 0, :run, repeat('m', 300)::bytea) \gset
SELECT fence(:node, :key, :held), append('main', :key, :size, repeat('t', 1200)::bytea),
    put_row(:key, 'main', 'main', :key, :size::bigint + 1, false, 'names', repeat('r', 700)::bytea),
    settle(json_build_array(json_build_array(:run::text, :key::text, 0, repeat('o', 500))), (
        SELECT coalesce(json_agg(json_build_array(:run::text, 'chat', repeat('o', 400))), '[]')
        FROM generate_series(1, :replies::int)));
\if :replies
DELETE FROM outbox WHERE id = :run;
\endif
"""


async def turn_costs(folder, server):
    """Turns go round many sessions, so each takes a lease and gives it up. The storages are timed in alternation."""
    url, keys = server.new_database(), itertools.cycle(range(SESSIONS))
    async with AsyncExitStack() as stack:
        engines = {
            name: await stack.enter_async_context(
                clawtrio.open_engine(folder / name, model=ScriptedModel(otherwise=REPLY), database_url=its_url)
            )
            for name, its_url in (("local", None), ("postgres", url))
        }

        async def turns(engine, count):
            times = []
            for key in itertools.islice(keys, count):
                began = time.perf_counter()
                assert (await (await engine.submit(f"s{key}", TEXT)).outcome()).status == "answered"
                times.append(time.perf_counter() - began)
            return times

        for engine in engines.values():
            await turns(engine, SESSIONS)
        wall, cpu, database = (
            {name: [] for name in engines},
            dict.fromkeys(engines, 0),
            engines["postgres"]._node.database,
        )
        position = "SELECT pg_current_wal_lsn() - '0/0', pg_database_size(current_database())"
        [before], server_s, statements = sql(url, position), server.cpu_s(), database.statements
        for _, (name, engine) in itertools.product(range(ROUNDS), engines.items()):
            began = time.process_time()
            wall[name] += await turns(engine, TURNS)
            cpu[name] += time.process_time() - began
        server_s, statements, [after] = server.cpu_s() - server_s, database.statements - statements, sql(url, position)
    count = ROUNDS * TURNS
    for name, times in wall.items():
        p50, p99 = statistics.median(times) * 1000, statistics.quantiles(times, n=100)[-1] * 1000
        print(f"{name:9} median {p50:.2f} ms, p99 {p99:.2f} ms, CPU of the node {cpu[name] / count * 1000:.2f} ms")
    print(f"ratio of medians {statistics.median(wall['postgres']) / statistics.median(wall['local']):.2f}")
    log_bytes, disk_bytes = ((late - early) / count for early, late in zip(before, after, strict=True))
    print(
        f"a turn: {statements / count:.2f} statements, {server_s / count * 1000:.2f} ms of the server's CPU,", end=" "
    )
    print(f"{log_bytes:,.0f} bytes of WAL, {disk_bytes:,.0f} bytes of tables")


async def keep_busy(gateway, name, sessions, is_lean):
    """One connection that has a message under way in each of its sessions."""
    socket, numbers = await gateway.websocket(), itertools.count()

    async def call(method, **params):
        await socket.send_message(
            json.dumps({"type": "req", "id": str(next(numbers)), "method": method, "params": params})
        )

    client = {"id": "cli", "mode": "cli", "version": "1", "platform": "linux"}
    wishes = {"scopes": ["operator.admin"], "caps": ["lean-events"] if is_lean else []}
    await call("connect", minProtocol=4, maxProtocol=4, client=client, auth={"token": TOKEN}, **wishes)
    while frame := json.loads(await socket.get_message()):
        if frame.get("id") == "0":
            for session in range(sessions):
                await call("chat.send", sessionKey=f"{name}-{session}", message=TEXT)
        elif frame.get("event") == "chat" and "outcome" in (event := frame["payload"]) and name in event["sessionKey"]:
            await call("chat.send", sessionKey=event["sessionKey"], message=TEXT)


async def throughput(folder, server, nodes, width, options):
    async def answer(call):
        model.calls.clear()
        await trio.sleep(1)
        await call.say(REPLY)

    def progress():
        [(count, at)] = sql(url, "SELECT count(*), now() FROM outcomes WHERE body LIKE '%answered%'")
        own = sum(int(Path(f"/proc/{each.process.pid}/schedstat").read_text().split()[0]) for each in gateways) / 1e9
        return count, at.timestamp(), server.cpu_s(), own

    url, gateways = server.new_database(), []
    async with open_model_server(answer) as model, AsyncExitStack() as stack:
        settings = {"clawtrio": {"database": {"url": url}}, "agents": {"defaults": {"maxConcurrent": width}}}
        for number in range(nodes):
            (state := folder / f"{width}-{nodes}-{number}").mkdir()
            gateways.append(await stack.enter_async_context(open_process(state, merged(model.config(), settings))))
        async with trio.open_nursery() as nursery:
            for number, gateway in enumerate(gateways):
                nursery.start_soon(keep_busy, gateway, f"node{number}", 2 * width, options.lean)
            await trio.sleep(3.5)
            before = await trio.to_thread.run_sync(progress)
            await trio.sleep(options.seconds)
            after = await trio.to_thread.run_sync(progress)
            nursery.cancel_scope.cancel()
    turns, took_s, server_s, nodes_s = (late - early for early, late in zip(before, after, strict=True))
    return turns / took_s, server_s / turns * 1000, nodes_s / turns * 1000


async def takeover_s(folder, server, how):
    """From a signal to the node that runs a turn until another node asks the model, with the default lease."""
    calls, arrivals = trio.open_memory_channel(2)

    async def hold(call):
        calls.send_nowait(time.monotonic())
        await trio.sleep_forever()

    async with open_model_server(hold) as model, AsyncExitStack() as stack:
        config, gateways = merged(model.config(), {"clawtrio": {"database": {"url": server.new_database()}}}), []
        for number in range(2):
            (state := folder / f"{how.name}-{number}").mkdir()
            gateways.append(await stack.enter_async_context(open_process(state, config)))
        await (await gateways[0].connect()).send(TEXT)
        await arrivals.receive()
        gateways[0].process.send_signal(how)
        began = time.monotonic()
        return await arrivals.receive() - began


async def ceiling(folder, server, replies, seconds):
    """Turns a second that the server takes from 32 connections, with no node to share its cores."""
    url, script = server.new_database(), folder / "turn.sql"
    async with clawtrio.open_engine(folder / "ceiling", database_url=url):
        script.write_text(TURN_SCRIPT)
    [(node,)] = sql(url, "SELECT enrol('pgbench', 3600)")
    options = f"-n -M prepared -c 32 -T {seconds:.0f} -D node={node} -D replies={replies}".split()
    as_a_node = "?options=-csearch_path%3Dclawtrio%20-cenable_seqscan%3Doff%20-cjit%3Doff"
    command = [find_programs() / "pgbench", *options, "-f", script, url + as_a_node]
    printed = (await trio.run_process(command, capture_stdout=True)).stdout.decode()
    return float(re.search(r"tps = ([\d.]+)", printed)[1])


async def measure(folder, server, options):
    for replies, kind in enumerate(("turns", "turns with a reply to a chat")):
        print(f"the server alone takes {await ceiling(folder, server, replies, options.seconds):,.0f} {kind} a second")
    if options.ceiling_only:
        return
    await turn_costs(folder, server)
    for how in (signal.SIGTERM, signal.SIGKILL, signal.SIGSTOP):
        print(f"after {how.name} a turn resumes elsewhere in {await takeover_s(folder, server, how):.2f} s")
    for width in options.widths:
        alone = None
        for nodes in (1, 2, 4):
            rate, server_ms, nodes_ms = await throughput(folder, server, nodes, width, options)
            alone = alone or rate
            print(f"lane of {width}, {nodes} nodes: {rate:.1f} turns/s, {rate / alone:.2f} times;", end=" ")
            print(f"CPU a turn: server {server_ms:.2f} ms, all nodes {nodes_ms:.2f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="*", default=[16, 128], help="of each node's main lane")
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--lean", action="store_true", help="each node's client does without the assistant stream")
    parser.add_argument("--ceiling-only", action="store_true", help="only what the server alone can take")
    with tempfile.TemporaryDirectory() as folder, running_server(durable=True) as server:
        trio.run(measure, Path(folder), server, parser.parse_args())


if __name__ == "__main__":
    main()
