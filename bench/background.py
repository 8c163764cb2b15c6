"""What background work costs a person, and what a thousand waiting jobs cost an idle gateway.

    ../shared/rig/run python bench/background.py "$PWD/.venv/bin/clawtrio"

The time is from sending `chat.send` until the model server has the request. Idle and loaded gateways are two processes
that are asked in turn, so that whatever else the machine does weighs on both. The loaded one has its `subagent` lane
full, and works through jobs that all fell due at once.
"""

import argparse
import random
import tempfile
import time
from collections import Counter
from contextlib import AsyncExitStack
from datetime import UTC, datetime
from pathlib import Path
from statistics import median, quantiles

import trio
from client import open_client
from gateway import Gateway
from model import open_model

JOBS, SUBAGENTS = 1000, 12
LANE_WIDTH = 8


class Script:
    def __init__(self, job_s):
        self.job_s, self.counts = job_s, Counter()
        self.arrived_at = None

    async def __call__(self, call):
        if "from a person" in call.news:
            self.arrived_at = time.perf_counter()
            await call.say("ok")
        elif "delegate" in call.news:
            await call.use("sessions_spawn", task="never ends")
        elif "never ends" in call.news and "accepted" not in call.news:
            self.counts["subagents"] += 1
            await trio.sleep_forever()
        elif "a scheduled task" in call.news:
            self.counts["jobs"] += 1
            await trio.sleep(self.job_s * random.uniform(0.5, 1.5))
            await call.say("done")
        else:
            await call.say("ok")

    async def time_to_model_ms(self, client):
        began = time.perf_counter()
        assert (await client.end_of(await client.send("agent:main:main", "from a person")))["state"] == "final"
        return (self.arrived_at - began) * 1000


async def add_jobs(client, schedule):
    payload = {"kind": "agentTurn", "message": "a scheduled task"}
    for _ in range(JOBS):
        await client.call("cron.add", schedule=schedule, payload=payload, delivery={"mode": "none"})


async def under_load(idle, loaded, script, samples):
    for number in range(SUBAGENTS):
        await loaded.end_of(await loaded.send(f"agent:main:parent{number}", "delegate"))
    due_s = time.time() + 10
    await add_jobs(loaded, {"kind": "at", "at": datetime.fromtimestamp(due_s, UTC).isoformat()})
    for client in (idle, loaded) * 3:
        await script.time_to_model_ms(client)
    assert script.counts == {"subagents": LANE_WIDTH}, script.counts
    await trio.sleep(due_s - time.time())
    times = {loaded: [], idle: []}
    while len(times[loaded]) < samples and script.counts["jobs"] < JOBS:
        for client, taken in times.items():
            taken.append(await script.time_to_model_ms(client))
            await trio.sleep(random.uniform(0.02, 0.06))
    assert script.counts["jobs"] >= LANE_WIDTH
    print(f"{len(times[loaded])} messages each, while {script.counts['jobs']} of {JOBS:,} jobs began")
    for name, taken in (("idle", times[idle]), ("loaded", times[loaded])):
        print(f"{name:>7}: median {median(taken):.1f} ms, 95th percentile {quantiles(taken, n=20)[-1]:.1f} ms")
    print(f"  ratio: {median(times[loaded]) / median(times[idle]):.2f}")
    print(f"  at the moment that the jobs fell due: {times[loaded][0]:.1f} ms")


async def at_rest(gateway, client, seconds):
    await add_jobs(client, {"kind": "cron", "expr": "0 0 29 2 *", "tz": "Europe/Berlin"})
    await trio.sleep(6)  # Storage makes its spare copy of the jobs.
    before_s = gateway.cpu_s()
    await trio.sleep(seconds)
    print(f"at rest with {JOBS:,} jobs: {(gateway.cpu_s() - before_s) / seconds:.2%} of a core over {seconds} s")


async def main(options, scratch):
    async with open_model() as model, AsyncExitStack() as stack:
        script = model.script = Script(options.job_seconds)
        gateways, clients = [Gateway(options.command, scratch / name, model.port) for name in ("idle", "loaded")], []
        for gateway in gateways:
            gateway.configure()
            stack.callback(gateway.stop)
            await gateway.start()
            clients.append(await stack.enter_async_context(open_client(gateway.port)))
        await under_load(*clients, script, options.samples)
        if options.rest_seconds:
            await at_rest(gateways[0], clients[0], options.rest_seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", help="what starts a gateway")
    parser.add_argument("--job-seconds", type=float, default=1, help="how long the model takes over a job")
    parser.add_argument("--samples", type=int, default=100)
    parser.add_argument("--rest-seconds", type=int, default=60)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        trio.run(main, parser.parse_args(), Path(folder))
