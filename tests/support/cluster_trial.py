"""Three gateway processes on one real server, under load, while processes are killed and frozen and the server crashes.

Each session's client sends numbered messages to any node, and sends one again elsewhere, under the same id, until it is
acknowledged. The model has the gateway run a real command for some, which appends its own number to a file.
"""

import itertools
import json
import random
import re
import signal
from collections import Counter
from contextlib import suppress

import trio
from trio_websocket import ConnectionClosed, HandshakeError

from tests.support.gateway import TOKEN, merged, open_process
from tests.support.model_servers import open_model_server
from tests.support.postgres import sql

NODES, SESSIONS = 3, 40
MODES = ("followup", "steer", "collect")
MARK = re.compile(r"<(m\d+)>")

# A second opinion on the fence: it notes each write to a transcript by a process without the session's lease.
WATCH_WRITERS = """
CREATE TABLE intruders (process text, transcript bigint);
CREATE FUNCTION note_intruder() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO intruders SELECT current_setting('application_name'), NEW.transcript WHERE NOT EXISTS (
        SELECT FROM transcripts t JOIN sessions USING (store, file)
        JOIN leases l ON l.name = key JOIN nodes n ON n.id = node
        WHERE t.id = NEW.transcript AND n.name = current_setting('application_name'));
    RETURN NULL;
END $$;
CREATE TRIGGER watched AFTER INSERT ON chunks FOR EACH ROW EXECUTE FUNCTION note_intruder()
"""


class Gateway:
    """A process that is started again whenever it is killed, and one connection to it."""

    def __init__(self, trial, state):
        self.trial, self.state, self.process, self.socket = trial, state, None, None
        self._responses = {}

    @property
    def is_up(self):
        return bool(self.socket) and self.process.returncode is None

    @property
    def log(self):
        return (self.state / "gateway.log").read_text()

    @property
    def leases_lost(self):
        return self.log.count("could not renew")

    async def keep_running(self, config):
        self.state.mkdir()
        (self.state / ".env").write_text(f"CLAWTRIO_DATABASE_URL={self.trial.url}")
        while True:
            # It exits if the server is down when it starts.
            with suppress(AssertionError, ConnectionClosed, HandshakeError, OSError):
                async with open_process(self.state, config) as running:
                    await self._listen(await running.websocket(), running.process)
            self.process = self.socket = None

    async def _listen(self, socket, process):
        client = {"id": "cli", "mode": "cli", "version": "1", "platform": "linux"}
        hello = {"minProtocol": 4, "maxProtocol": 4, "role": "operator", "scopes": ["operator.admin"], "client": client}
        await socket.send_message(self._frame("hello", "connect", {**hello, "auth": {"token": TOKEN}}))
        with suppress(ConnectionClosed):
            while frame := json.loads(await socket.get_message()):
                if frame.get("id") == "hello":
                    self.process, self.socket = process, socket
                elif response := self._responses.pop(frame.get("id"), None):
                    response.send_nowait(frame)
                elif frame["type"] == "res":
                    self.trial.faults.append(f"A request was answered twice: {frame}")
                elif frame.get("event") == "chat" and "outcome" in frame["payload"]:
                    self.trial.told.setdefault(frame["payload"]["runId"], set()).add(frame["payload"]["outcome"])

    def _frame(self, number, method, params):
        return json.dumps({"type": "req", "id": number, "method": method, "params": params})

    async def try_to_call(self, method, **params):
        """The result, or None if there was none just now."""
        if not self.socket:
            return None
        number = str(next(self.trial.numbers))
        self._responses[number], response = trio.open_memory_channel(1)
        with trio.move_on_after(0.5), suppress(ConnectionClosed):
            await self.socket.send_message(self._frame(number, method, params))
            frame = await response.receive()
            if not frame["ok"] and frame["error"]["code"] != "UNAVAILABLE":
                self.trial.faults.append(f"{method} was refused for good: {frame['error']}")
            return frame.get("payload")
        return None

    async def wait_until_idle(self):
        while not (turns := await self.try_to_call("turns.list")) or turns["pending"]:
            await trio.sleep(0.1)


class Trial:
    def __init__(self, folder, server, seed, lease_s):
        self.folder, self.server, self.url, self.lease_s = folder, server, server.new_database(), lease_s
        self.random, self.numbers = random.Random(seed), itertools.count()
        self.gateways = [Gateway(self, folder / f"node{number}") for number in range(NODES)]
        self.acknowledged, self.told = [], {}
        self.faults, self.counts = [], Counter()

    async def run(self, messages, rounds):
        """`rounds` of one kill, one freeze and one crash of the server are spread evenly over the messages."""
        async with open_model_server(self._answer) as self._model, trio.open_nursery() as processes:
            for gateway in self.gateways:
                processes.start_soon(gateway.keep_running, merged(self._model.config(), self._settings()))
            await self._until(lambda: all(gateway.socket for gateway in self.gateways))
            sql(self.url, WATCH_WRITERS)
            self._left, self._allowed = messages, 0
            async with trio.open_nursery() as nursery:
                for session in range(SESSIONS):
                    nursery.start_soon(self._talk, session)
                await self._wreak_havoc(messages, [self._kill, self._freeze, self._crash_server] * rounds)
            with trio.move_on_after(300) as waiting:
                await self._until(lambda: not sql(self.url, "SELECT FROM inbox LIMIT 1"), pause_s=0.2)
                for gateway in self.gateways:
                    await gateway.wait_until_idle()
            if waiting.cancelled_caught:
                self.faults.append("A turn has stayed open, in the journal or on a node")
            processes.cancel_scope.cancel()
        self._judge()

    def _settings(self):
        return {
            "clawtrio": {"database": {"leaseSeconds": self.lease_s}},
            "tools": {"exec": {"security": "full", "ask": "off"}},
            "messages": {"queue": {"debounceMs": 0, "cap": 1000}},
            "session": {"reset": {"mode": "idle", "idleMinutes": 100_000}},
            "agents": {"defaults": {"workspace": str(self.folder / "workspace"), "maxConcurrent": 16}},
        }

    async def _until(self, condition, pause_s=0.01):
        while not condition():
            await trio.sleep(pause_s)

    async def _answer(self, call):
        self._model.calls.clear()
        await trio.sleep(self.random.random() * 0.02)
        if "exec" in call.tools and call.turns[-1].role == "user" and self.random.random() < 0.03:
            await call.use("exec", command=f"echo {next(self.numbers)} >> ran.txt")
        else:
            await call.say("Noted.")

    async def _talk(self, session):
        while self._left:
            if not self._allowed:
                await trio.sleep(0.02)
                continue
            self._left, self._allowed, run_id = self._left - 1, self._allowed - 1, f"m{next(self.numbers)}"
            params = {"message": f"<{run_id}> /queue {MODES[session % len(MODES)]}", "sessionKey": f"s{session}"}
            params["idempotencyKey"] = run_id
            while not await (node := self.random.choice(self.gateways)).try_to_call("chat.send", **params):
                self.counts["sends tried again"] += bool(node.socket)
                await trio.sleep(0.05)
            self.acknowledged.append(run_id)

    async def _wreak_havoc(self, messages, blows):
        """Each blow falls when half of its share of the messages is in."""
        given = 0
        for number, blow in enumerate(blows, 1):
            share = messages * number // len(blows) - given
            given, self._allowed = given + share, self._allowed + share
            await self._until(lambda due=given - share // 2: len(self.acknowledged) >= due)
            await self._until(lambda: any(gateway.is_up for gateway in self.gateways))
            await blow(self.random.choice([gateway for gateway in self.gateways if gateway.is_up]))

    async def _kill(self, gateway):
        (process := gateway.process).kill()
        await process.wait()
        self.counts["kills"] += 1

    async def _freeze(self, gateway):
        process, lost, is_brief = gateway.process, gateway.leases_lost, self.counts["freezes"] % 3 == 1
        process.send_signal(signal.SIGSTOP)
        await trio.sleep(self.lease_s * (0.3 if is_brief else 1.3))
        process.send_signal(signal.SIGCONT)
        await self._until(lambda: is_brief or gateway.leases_lost > lost)
        self.counts["freezes"] += 1

    async def _crash_server(self, _):
        await trio.to_thread.run_sync(self.server.stop)
        await trio.sleep(self.lease_s * (self.counts["server crashes"] % 2))
        await trio.to_thread.run_sync(self.server.start)
        self.counts["server crashes"] += 1

    def _judge(self):
        outcomes = {run_id: json.loads(body) for run_id, body in sql(self.url, "SELECT run_id, body FROM outcomes")}
        stored = self._read_transcripts()
        for run_id in self.acknowledged:
            status = outcomes.get(run_id, {}).get("status")
            # A turn that was running at four losses in a row is given up, and says so.
            given_up = status == "failed" and "was given up" in outcomes[run_id]["reason"]
            self.counts["given up" if given_up else str(status)] += 1
            if not given_up and (status != "answered" or not stored[run_id]):
                self.faults.append(f"{run_id} was lost: stored {stored[run_id]} times, ended as {outcomes.get(run_id)}")
            if self.told.get(run_id, {status}) != {status}:
                self.faults.append(f"{run_id} was announced as {self.told[run_id]}, and is stored as {status}")
        self.faults += [f"{run_id} is stored {count} times" for run_id, count in stored.items() if count > 1]
        self.faults += [f"{row} wrote without the lease" for row in sql(self.url, "SELECT * FROM intruders")]
        ran = self.folder / "workspace/ran.txt"
        commands = Counter(ran.read_text().split() if ran.exists() else ())
        self.faults += [f"Command {number} ran {count} times" for number, count in commands.items() if count > 1]
        [(heard,)] = sql(self.url, "SELECT count(*) FROM outcomes WHERE run_id = ANY (%s)", list(self.told))
        self.counts.update({"commands": len(commands), "ends heard by a client": heard})
        for gateway in self.gateways:
            log = gateway.log
            self.counts["leases lost by a living node"] += gateway.leases_lost
            for mark in ("Traceback", "refused a statement"):
                if mark in log:
                    self.faults.append(log[log.index(mark) :][:3000])

    def _read_transcripts(self):
        stored = Counter()
        for (data,) in sql(self.url, "SELECT string_agg(data, '' ORDER BY start) FROM chunks GROUP BY transcript"):
            header, *entries = map(json.loads, data.splitlines())
            if [entry["parentId"] for entry in entries] != [None, *(entry["id"] for entry in entries[:-1])]:
                self.faults.append(f"The transcript {header['id']} has had two writers")
            said = [entry["message"]["content"] for entry in entries if entry.get("message", {}).get("role") == "user"]
            order = MARK.findall("".join(said))
            if order != sorted(order, key=lambda run_id: int(run_id[1:])):
                self.faults.append(f"The messages of {header['id']} are out of order")
            stored.update(order)
        return stored
