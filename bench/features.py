"""Time each feature through the library, WebSocket and HTTP, on a small input and on ten times the usual one.

    python bench/features.py [--only WORD]

Each time is a median in milliseconds, with a model that answers at once. The clients share the gateway's process, so
their own work is in the times. `held` is the most CPU time that the gateway took in one step of the event loop.
"""

import argparse
import base64
import itertools
import json
import os
import random
import statistics
import struct
import sys
import tempfile
import time
import zlib
from pathlib import Path
from typing import NamedTuple

import trio

sys.path.insert(0, str(Path(__file__).parent.parent))

from clawtrio import Attachment, QueueOptions
from clawtrio.cli.benchmark.generate import write_transcript
from clawtrio.messages import UserMessage
from clawtrio.testing import ScriptedModel, call
from tests.support.gateway import COMPLETIONS, merged, open_served

ROUNDS = 7
LONG = "agent:main:long"
HOOK_TOKEN = "hook-token-0123456789"
WORDS = ("order", "parcel", "tomorrow", "Straße", "yarın", "配達", "**soon**", "`id`", "and", "the", "\n")


class Size(NamedTuple):
    sessions: int
    transcript_mb: float
    message_words: int
    reply_pieces: int
    image_side: int
    tool_calls: int
    burst: int
    jobs: int


SIZES = {
    "small": Size(30, 0.1, 15, 20, 170, 1, 3, 3),
    "large": Size(13_000, 130, 9000, 7000, 1000, 30, 150, 600),
}


class PacedModel(ScriptedModel):
    """Streams a hundred pieces at a time, as a socket would give them, and keeps no requests."""

    async def complete(self, request, on_delta, /):
        deltas = []
        answer = await super().complete(request, deltas.append)
        self.requests.clear()
        for number, delta in enumerate(deltas, 1):
            on_delta(delta)
            if not number % 100:
                await trio.lowlevel.checkpoint()
        return answer


class LongestStep(trio.abc.Instrument):
    def __init__(self, clients):
        self._clients, self.idle, self.ms = clients, None, 0.0

    def before_task_step(self, task):
        self._began = time.thread_time()

    def after_task_step(self, task):
        nursery = task.parent_nursery
        is_client = task is self.idle or self._clients in (nursery, nursery and nursery.parent_task.parent_nursery)
        if not is_client and hasattr(self, "_began"):
            self.ms = max(self.ms, (time.thread_time() - self._began) * 1000)


def noisy_png(side, chance):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    pixels = zlib.compress(b"".join(b"\0" + chance.randbytes(3 * side) for _ in range(side)))
    header = struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


class Scene:
    """A gateway, and the inputs of one size."""

    def __init__(self, served, client, size):
        self.served, self.client, self.engine, self.model, self.size = served, client, served.engine, served.model, size
        chance, self._numbers = random.Random(11), itertools.count()
        self.text = " ".join(chance.choices(WORDS, k=size.message_words))
        self.pieces = [f"{word} " for word in chance.choices(WORDS, k=size.reply_pieces)]
        self.png = noisy_png(size.image_side, chance)
        self.image = base64.b64encode(self.png).decode()
        self.key = self.entry_id = self.before = self.run_id = self.held = self.job_id = None

    def begin_round(self):
        self.key = f"agent:main:new{next(self._numbers)}"
        self.model.steps.clear()
        self.model.otherwise = "Very well."
        self.client.frames.clear()

    async def ask(self, text, **options):
        outcome = await (await self.engine.submit(self.key, text, **options)).outcome()
        assert outcome.status == "answered", outcome
        self.run_id = outcome.run_id

    async def ask_by_socket(self, text, **params):
        end = await self.client.ask(text, self.key, **params)
        assert end["outcome"] == "answered", end

    async def http(self, method, path, body=None, **options):
        reply = await self.served.http(method, path, body, **options)
        assert reply.status < 300, reply

    async def complete(self, content, **more):
        body = {"model": "openclaw", "messages": [{"role": "user", "content": content}], **more}
        await self.http("POST", "/v1/chat/completions", body)


# What a feature needs first, which is not timed


async def long_reply(scene):
    scene.model.otherwise = scene.pieces


async def tool_batch(scene):
    calls = [call("look_up", number=number) for number in range(scene.size.tool_calls)]
    scene.model.otherwise = lambda request: calls if isinstance(request.messages[-1], UserMessage) else "Found."


async def one_turn(scene):
    await scene.ask(scene.text)


async def conversation(scene):
    for _ in range(3 + scene.size.tool_calls // 10):
        await scene.ask(scene.text)
    scene.entry_id = (await scene.client.call("chat.history", sessionKey=scene.key))["messages"][1]["__openclaw"]["id"]


async def held_queue(scene):
    await scene.engine.abort(scene.held or scene.key)
    scene.model.otherwise, scene.held = None, scene.key
    for number in range(scene.size.burst):
        turn = await scene.engine.submit(scene.key, f"Number {number}", queue=QueueOptions(mode="followup"))
    scene.run_id = turn.run_id


async def first_page(scene):
    scene.before = (await scene.engine.sessions.history(LONG, 200)).before


async def indexed(scene):
    await scene.engine.sessions.search("nothing")


async def one_job(scene):
    scene.job_id = (await scene.client.call("cron.add", **job(scene.text)))["id"]


def job(message):
    return {"schedule": {"expr": "0 4 29 2 *"}, "payload": {"message": message}, "delivery": {"mode": "none"}}


def burst(mode):
    async def by_library(scene):
        turns = [scene.engine.post(scene.key, "Next", queue=QueueOptions(mode=mode)) for _ in range(scene.size.burst)]
        for turn in turns:
            await turn.outcome()

    async def by_socket(scene):
        names = [f"{scene.key}-{number}" for number in range(scene.size.burst)]
        for name in names:
            await scene.client.request(
                "chat.send", sessionKey=scene.key, message=f"/queue {mode} Next", idempotencyKey=name
            )
        await scene.client.end_of(names[-1])

    return {"library": by_library, "socket": by_socket}


async def connect(scene):
    await (await scene.served.connect()).socket.aclose()


def method(name, params=lambda scene: {}):
    return lambda scene: scene.client.call(name, **params(scene))


def get(path):
    return lambda scene: scene.http("GET", path)


async def list_pending(scene):
    return list(scene.engine.turns.pending())


FEATURES = {
    "A turn": {
        "library": lambda s: s.ask(s.text),
        "socket": lambda s: s.ask_by_socket(s.text),
        "http": lambda s: s.complete(s.text),
    },
    "A streamed reply": {
        "first": long_reply,
        "library": lambda s: s.ask("Go on"),
        "socket": lambda s: s.ask_by_socket("Go on"),
        "http": lambda s: s.complete("Go on", stream=True),
    },
    "A turn with an image": {
        "library": lambda s: s.ask("See", images=[Attachment(data=s.png, mime_type="image/png")]),
        "socket": lambda s: s.ask_by_socket("See", attachments=[{"content": s.image, "mimeType": "image/png"}]),
        "http": lambda s: s.complete([{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{s.image}"}}]),
    },
    "A batch of tool calls": {
        "first": tool_batch,
        "library": lambda s: s.ask("Look"),
        "socket": lambda s: s.ask_by_socket("Look"),
        "http": lambda s: s.complete("Look"),
    },
    **{f"A burst of messages: {mode}": burst(mode) for mode in ("steer", "followup", "collect", "interrupt")},
    "/status": {
        "first": one_turn,
        "library": lambda s: s.ask("/status"),
        "socket": lambda s: s.ask_by_socket("/status"),
    },
    "Abort a queue": {
        "first": held_queue,
        "library": lambda s: s.engine.abort(s.key),
        "socket": method("chat.abort", lambda s: {"sessionKey": s.key}),
    },
    "Look up a waiting turn": {
        "first": held_queue,
        "library": lambda s: s.engine.turns.get(s.run_id),
        "socket": method("turns.get", lambda s: {"runId": s.run_id}),
    },
    "List the turns": {"first": held_queue, "library": list_pending, "socket": method("turns.list")},
    "A page of history": {
        "library": lambda s: s.engine.sessions.history(LONG, 200),
        "socket": method("chat.history", lambda s: {"sessionKey": LONG, "limit": 200}),
    },
    "An older page": {
        "first": first_page,
        "library": lambda s: s.engine.sessions.history(LONG, 200, s.before),
        "socket": method("chat.history", lambda s: {"sessionKey": LONG, "limit": 200, "before": s.before}),
    },
    "The tree": {"socket": method("sessions.tree", lambda s: {"key": LONG})},
    "List sessions": {
        "library": lambda s: s.engine.sessions.page(limit=100),
        "socket": method("sessions.list"),
    },
    "List with titles": {
        "socket": method("sessions.list", lambda s: {"includeDerivedTitles": True, "includeLastMessage": True})
    },
    "The last page of the list": {
        "library": lambda s: s.engine.sessions.page(offset=s.size.sessions - 20, limit=100),
        "socket": method("sessions.list", lambda s: {"offset": s.size.sessions - 20}),
    },
    "Search the list": {
        "library": lambda s: s.engine.sessions.page(search="room 17", limit=100),
        "socket": method("sessions.list", lambda s: {"search": "room 17"}),
    },
    "Search what was said": {
        "first": indexed,
        "library": lambda s: s.engine.sessions.search("şimdi queue"),
        "socket": method("sessions.search", lambda s: {"query": "şimdi queue"}),
    },
    "Find by label": {"socket": method("sessions.resolve", lambda s: {"label": "Room 17"})},
    "Patch": {
        "first": one_turn,
        "library": lambda s: s.engine.sessions.patch(s.key, {"label": s.key}),
        "socket": method("sessions.patch", lambda s: {"key": s.key, "label": s.key}),
    },
    "Reset": {
        "first": one_turn,
        "library": lambda s: s.engine.sessions.reset(s.key),
        "socket": method("sessions.reset", lambda s: {"key": s.key}),
    },
    "Delete": {
        "first": one_turn,
        "library": lambda s: s.engine.sessions.delete(s.key),
        "socket": method("sessions.delete", lambda s: {"key": s.key}),
    },
    "Compact": {
        "first": conversation,
        "library": lambda s: s.engine.sessions.compact(s.key),
        "socket": method("sessions.compact", lambda s: {"key": s.key}),
    },
    "Go back to an entry": {
        "first": conversation,
        "library": lambda s: s.engine.sessions.branch(s.key, s.entry_id),
        "socket": method("sessions.branch", lambda s: {"key": s.key, "entryId": s.entry_id}),
    },
    "Fork": {
        "library": lambda s: s.engine.sessions.fork(LONG, s.key),
        "socket": method("sessions.fork", lambda s: {"key": LONG, "newKey": s.key}),
    },
    "Inject a message": {
        "library": lambda s: s.engine.sessions.inject(s.key, s.text),
        "socket": method("chat.inject", lambda s: {"sessionKey": s.key, "message": s.text}),
    },
    "Usage of everything": {"library": lambda s: s.engine.sessions.usage_by_agent(), "socket": method("usage.summary")},
    "Add a job": {"socket": method("cron.add", lambda s: job(s.text))},
    "List the jobs": {"socket": method("cron.list")},
    "Start a job": {"first": one_job, "socket": method("cron.run", lambda s: {"id": s.job_id})},
    "A webhook": {"http": lambda s: s.http("POST", "/hooks/agent", {"message": s.text}, token=HOOK_TOKEN)},
    "Connect": {"socket": connect, "http": get("/")},
    "Health": {"socket": method("health"), "http": get("/healthz")},
    "Status and metrics": {"socket": method("status"), "http": get("/metrics")},
    "List the models": {"socket": method("models.list"), "http": get("/v1/models")},
}
INTERFACES = ("library", "socket", "http")


def write_state(state, size):
    folder, now = state / "agents/main/sessions", int(time.time() * 1000)
    folder.mkdir(parents=True)
    write_transcript(folder / "long.jsonl", size.transcript_mb, seed=11)
    write_transcript(short := folder / "short.jsonl", 0.02, seed=12)
    store, content = {LONG: {"sessionId": "long", "updatedAt": now}}, short.read_bytes()
    for number in range(size.sessions):
        (folder / f"s{number}.jsonl").write_bytes(content)
        row = {"sessionId": f"s{number}", "updatedAt": now - number * 1000, "label": f"Room {number}"}
        store[f"agent:main:slack:channel:c{number}"] = row
    (folder / "sessions.json").write_text(json.dumps(store, indent=2))
    os.sync()


async def look_up(number: int) -> str:
    """Look an order up."""
    return f"Order {number} is on its way. " * 40


async def measure(size, features):
    config = {
        "hooks": {"enabled": True, "token": HOOK_TOKEN},
        "messages": {"queue": {"cap": 1000}},
        "agents": {"defaults": {"compaction": {"keepRecentTokens": 10}}},
    }
    figures, model = {}, PacedModel(context_window=1_000_000)
    with tempfile.TemporaryDirectory() as folder:
        write_state(state := Path(folder), size)
        async with open_served(state, merged(COMPLETIONS, config), model, tools=[look_up]) as served:
            scene, steps = Scene(served, await served.connect(), size), LongestStep(served.nursery)
            for _ in range(size.jobs):
                await scene.client.call("cron.add", **job("Check the orders."))
            trio.lowlevel.add_instrument(steps)
            for name, feature in features.items():
                for interface in feature.keys() & INTERFACES:
                    figures[name, interface] = await time_rounds(scene, feature, interface, steps)
    return figures


async def time_rounds(scene, feature, interface, steps):
    times, holds = [], []
    for _ in range(ROUNDS):
        scene.begin_round()
        if first := feature.get("first"):
            await first(scene)
        await trio.lowlevel.checkpoint()
        steps.idle, steps.ms = None if interface == "library" else trio.lowlevel.current_task(), 0.0
        began = time.perf_counter()
        await feature[interface](scene)
        times.append((time.perf_counter() - began) * 1000)
        await trio.lowlevel.checkpoint()
        holds.append(steps.ms)
    return statistics.median(times), statistics.median(holds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="Only the features with this in their name.")
    only = parser.parse_args().only.lower()
    features = {name: feature for name, feature in FEATURES.items() if only in name.lower()}
    small, large = (trio.run(measure, size, features) for size in SIZES.values())
    print(*(f"{name}: {size}" for name, size in SIZES.items()), sep="\n")
    print(f"\n{'small / large':32}{''.join(f'{interface:>17}' for interface in INTERFACES)}{'held':>7}")
    for name in features:
        cells = [(name, interface) for interface in INTERFACES]
        pairs = (f"{small[cell][0]:7.1f} /{large[cell][0]:7.1f} " if cell in small else " " * 17 for cell in cells)
        print(f"{name:33}{''.join(pairs)}{max(large[cell][1] for cell in cells if cell in large):6.1f}")


if __name__ == "__main__":
    main()
