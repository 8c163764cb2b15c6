"""Kill a gateway under load with SIGKILL, again and again, and check that nothing was lost or done twice.

Clients send numbered messages, and after each kill send again those that were not acknowledged, under the same ids.
The model, a strict server in this process, has the gateway run a real command for some of them, which appends its
own number to a file. Now and then it reports a full context, so that summaries and memory flushes are killed too.
"""

import argparse
import itertools
import json
import random
import re
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import trio
from trio_websocket import ConnectionClosed, HandshakeError

sys.path.insert(0, str(Path(__file__).parent.parent))

from clawtrio.transcript.branch import read_branch
from clawtrio.transcript.source import BytesSource
from tests.support.gateway import merged, open_process
from tests.support.model_servers import open_model_server

SESSIONS = 8
MARK = re.compile(r"<(m\d+)>")
MODES = ("steer", "followup", "collect")
SETTINGS = {
    "tools": {"exec": {"security": "full", "ask": "off"}},
    "messages": {"queue": {"debounceMs": 0, "cap": 1000}},
    "session": {"reset": {"mode": "idle", "idleMinutes": 100_000}},
    "agents": {"defaults": {"compaction": {"keepRecentTokens": 200}}},
}


class Trial:
    def __init__(self, state, seed):
        self.state, self.sessions = state, state / "agents/main/sessions"
        self.random, self.numbers = random.Random(seed), itertools.count()
        self.acknowledged, self.in_doubt, self.told = {}, {}, {}
        self.faults, self.counts = [], Counter()

    async def answer(self, call):
        await trio.sleep(self.random.random() * 0.02)
        if "exec" in call.tools and call.turns[-1].role == "user" and self.random.random() < 0.3:
            await call.use("exec", command=f"echo {next(self.numbers)} >> ran.txt; sleep 0.02")
        else:
            await call.say("Noted.", prompt_tokens=190_000 if self.random.random() < 0.03 else None)

    async def live_and_die(self, config):
        async with open_process(self.state, config) as gateway, trio.open_nursery() as nursery:
            for session in range(SESSIONS):
                nursery.start_soon(self._talk, gateway, session)
            await trio.sleep(self.random.uniform(0, 0.4))
            gateway.process.kill()
            await gateway.process.wait()
        self.counts["kills"] += 1
        with suppress(FileNotFoundError):
            json.loads((self.sessions / "sessions.json").read_bytes())

    async def _talk(self, gateway, session):
        client = None
        with suppress(ConnectionClosed, HandshakeError, OSError), trio.move_on_after(1):
            client = await gateway.connect()
            while True:
                run_id = await self._send(client, session)
                with trio.move_on_after(self.random.choice((0.01, 1, 1))):
                    await client.end_of(run_id)
        for event in client.events("chat") if client else ():
            if "outcome" in event and self.told.setdefault(event["runId"], event["outcome"]) != event["outcome"]:
                self.faults.append(f"{event['runId']} was given two outcomes")

    async def _send(self, client, session):
        self.counts["sent again"] += session in self.in_doubt
        run_id = self.in_doubt.setdefault(session, f"m{next(self.numbers)}")
        await client.send(f"<{run_id}> /queue {MODES[session % len(MODES)]}", f"s{session}", idempotencyKey=run_id)
        self.acknowledged[self.in_doubt.pop(session)] = session
        return run_id

    async def settle(self, config):
        """One last start, which is left to finish and is stopped in order. Returns the outcomes."""
        outcomes = {}
        async with open_process(self.state, config) as gateway:
            client = await gateway.connect()
            for session in list(self.in_doubt):
                await self._send(client, session)
            for run_id in self.acknowledged:
                client.frames.clear()
                outcomes[run_id] = (await client.call("agent.wait", runId=run_id, timeoutMs=15_000)).get("outcome")
            gateway.process.terminate()
            await gateway.process.wait()
        return outcomes

    def judge(self, outcomes):
        stored = self._read_transcripts()
        for run_id, outcome in outcomes.items():
            status = outcome and outcome["status"]
            # A turn that was running at four kills in a row is given up, and says so.
            given_up = status == "failed" and "was given up" in outcome["reason"]
            self.counts["given up" if given_up else status] += 1
            if not given_up and (status != "answered" or not stored[run_id]):
                self.faults.append(f"{run_id} was lost: it is stored {stored[run_id]} times, and ended as {outcome}")
            if self.told.get(run_id, status) != status:
                self.faults.append(f"{run_id} was announced as {self.told[run_id]}, and is stored as {status}")
        self.faults += [f"{run_id} is stored {count} times" for run_id, count in stored.items() if count > 1]
        ran = self.state / "workspace/ran.txt"
        commands = Counter(ran.read_text().split() if ran.exists() else ())
        self.faults += [f"Command {number} ran {count} times" for number, count in commands.items() if count > 1]
        self.counts.update(acknowledged=len(outcomes), commands=len(commands))
        with closing(sqlite3.connect(self.state / "clawtrio/journal.sqlite")) as journal:
            if (verdict := journal.execute("PRAGMA integrity_check").fetchall()) != [("ok",)]:
                self.faults.append(f"The journal is damaged: {verdict}")
        if "Traceback" in (log := (self.state / "gateway.log").read_text()):
            self.faults.append(log[log.index("Traceback") :][:2000])

    def _read_transcripts(self):
        stored = Counter()
        for key, row in json.loads((self.sessions / "sessions.json").read_bytes()).items():
            data, order = Path(row["sessionFile"]).read_bytes(), []
            if not read_branch(BytesSource(data)).items:
                self.faults.append(f"The transcript of {key} opens as empty")
            for line in data.splitlines():
                try:
                    entry = json.loads(line)
                except ValueError:
                    self.counts["torn lines"] += 1
                    continue
                message = entry.get("message", {})
                self.counts["compactions"] += entry["type"] == "compaction"
                self.counts["interrupted calls"] += "interrupted by a restart" in str(message.get("content"))
                order += MARK.findall(message["content"]) if message.get("role") == "user" else ()
            if order != sorted(order, key=lambda run_id: int(run_id[1:])):
                self.faults.append(f"The messages of {key} are out of order")
            stored.update(order)
        return stored


async def run_trial(state, kills, seed):
    trial = Trial(state, seed)
    async with open_model_server(trial.answer) as server:
        config = merged(server.config(), SETTINGS)
        for _ in range(kills):
            await trial.live_and_die(config)
            server.calls.clear()
        trial.judge(await trial.settle(config))
    return trial


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    options, began = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as state:
        trial = trio.run(run_trial, Path(state), options.kills, options.seed)
    print(*trial.faults[:20], ", ".join(f"{count:,} {what}" for what, count in trial.counts.items()), sep="\n")
    print(f"{len(trial.faults)} faults in {time.monotonic() - began:.0f} s")
    return bool(trial.faults)


if __name__ == "__main__":
    sys.exit(main())
