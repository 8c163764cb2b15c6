"""A crash, and then a full disk, at every step by which a whole piece of the engine's work changes the disk."""

import json
from collections import Counter
from contextlib import suppress

import pytest
import trio
from msgspec import structs

import clawtrio
from clawtrio.context.summary import SUMMARY_SYSTEM_PROMPT
from clawtrio.envelope import Route
from clawtrio.errors import StorageError
from clawtrio.messages import UserMessage
from clawtrio.testing import ScriptedModel, call
from tests.support.crashing_disk import CrashingDisk, FailingDisk
from tests.support.model_rules import ANTHROPIC, validate_request
from tests.support.simulation_judge import MARK, stored_messages
from tests.support.world import MAIN, defaults, ended

CONFIG = defaults(skipBootstrap=True, compaction={"keepRecentTokens": 1})
CHAT = Route(channel="chat", to="1")


class Scene:
    """An engine with a model whose summaries keep every `<mark>`. `facts` is what the outside world has seen."""

    def __init__(self, state, clock, facts=()):
        self.state, self.clock, self.facts, self.shown = state, clock, list(facts), set()
        self.on_fact = lambda: None

    def open(self):
        model = ScriptedModel(otherwise=self._answer)
        return clawtrio.open_engine(self.state, model=model, tools=[self.pay], config=CONFIG, clock=self.clock)

    def saw(self, *fact):
        self.facts.append(fact)
        self.on_fact()

    def seen(self, kind):
        return [tuple(rest) for first, *rest in self.facts if first == kind]

    async def pay(self) -> str:
        """Pay the bill."""
        self.saw("paid")
        return "Paid."

    async def deliver(self, outgoing):
        self.saw("delivered", outgoing.id)

    async def ask(self, engine, run_id, text=""):
        turn = await engine.submit(MAIN, f"{text} <{run_id}>", run_id=run_id, route=CHAT)
        self.saw("accepted", run_id)
        outcome = await ended(turn)
        self.saw("ended", run_id, outcome.status)
        return outcome

    def _answer(self, request):
        validate_request(structs.replace(request, model=structs.replace(request.model, api=ANTHROPIC)))
        marks, last = MARK.findall(repr(request.messages)), request.messages[-1]
        if request.system == SUMMARY_SYSTEM_PROMPT:
            return "Notes: " + " ".join(f"<{mark}>" for mark in marks)
        self.shown = set(marks)
        is_asked_to_pay = isinstance(last, UserMessage) and f"Pay <{marks[-1]}>" in repr(last.content)
        return call("pay") if is_asked_to_pay else "Done."


async def first_turn(scene, engine):
    await scene.ask(engine, "m3", "Pay")


async def turn_with_a_tool(scene, engine):
    await scene.ask(engine, "m3", "Pay")


async def compaction(scene, engine):
    assert await engine.sessions.compact(MAIN)
    scene.saw("compacted")


async def reset(scene, engine):
    scene.saw("resetting")
    await engine.sessions.reset(MAIN)
    scene.saw("reset")


async def reset_with_a_message(scene, engine):
    scene.saw("resetting")
    await scene.ask(engine, "m3", "/new Pay")


async def store_rewrite(scene, engine):
    await engine.sessions.patch(MAIN, {"label": "Bills"})
    scene.saw("labelled")
    await trio.sleep(2)


WORK = (first_turn, turn_with_a_tool, compaction, reset, reset_with_a_message, store_rewrite)


async def set_the_scene(state, clock, work):
    scene = Scene(state, clock)
    if work is not first_turn:
        async with scene.open() as engine:
            for run_id in ("m1", "m2"):
                await scene.ask(engine, run_id)
    return scene


async def perform(scene, work):
    async with scene.open() as engine:
        engine.add_channel("chat", scene.deliver)
        await work(scene, engine)


async def check_next_start(scene, may_fail):
    async with scene.open() as engine:
        engine.add_channel("chat", scene.deliver)
        await trio.sleep(1)
        outcomes = {run_id: (await engine.turns.get(run_id)).outcome for (run_id,) in scene.seen("accepted")}
        assert all(outcomes[run_id].status == status for run_id, status in scene.seen("ended"))
        assert may_fail or all(outcome.status == "answered" for outcome in outcomes.values())
        answered = {run_id for run_id, outcome in outcomes.items() if outcome.status == "answered"}
        assert answered <= {run_id for (run_id,) in scene.seen("delivered")}
        assert (await scene.ask(engine, "m4")).status == "answered"
    assert len(scene.seen("paid")) <= 1
    earlier = scene.shown & {"m1", "m2"}
    if scene.seen("reset") or (scene.seen("resetting") and "m3" in answered):
        assert not earlier
    elif scene.seen("resetting"):
        assert earlier in ({"m1", "m2"}, set())
    else:
        assert answered <= scene.shown
    check_files(scene, answered)


def check_files(scene, answered):
    folder = scene.state / "agents/main/sessions"
    row = json.loads((folder / "sessions.json").read_bytes())[MAIN]
    assert not scene.seen("labelled") or row["label"] == "Bills"
    if scene.seen("compacted"):
        assert row["compactionCount"] == (folder / row["sessionFile"]).read_bytes().count(b'"type":"compaction"') == 1
    paths = [path for path in folder.glob("*.jsonl*") if ".bak." not in path.name]
    words = [message["content"] for path in paths for message in stored_messages(path) if message["role"] == "user"]
    times_stored = Counter(MARK.findall(str(words)))
    assert set(times_stored.values()) == {1}
    assert answered <= times_stored.keys()


@pytest.mark.parametrize("work", WORK)
async def test_a_crash_at_every_step(world, work):
    scene = await set_the_scene(world.state / "state", world.clock, work)
    with CrashingDisk(scene.state, note=lambda: tuple(scene.facts)) as disk:
        scene.on_fact = lambda: disk.crash_here("after a fact")
        await perform(scene, work)
    damages = set()
    for crash in disk.crashes():
        print(crash)
        damages.add(crash.damage)
        # A command that a crash cuts short is reported as failed, and not run again.
        await check_next_start(Scene(scene.state, world.clock, crash.note), may_fail=work is reset_with_a_message)
    assert {"power cut", "torn"} <= damages


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("work", WORK)
async def test_a_full_disk_at_every_step(world, work, count):
    for after in range(100):
        scene = await set_the_scene(world.state / str(after), world.clock, work)
        async with scene.open() as engine:
            engine.add_channel("chat", scene.deliver)
            with FailingDisk(after, count) as disk, suppress(StorageError):
                await work(scene, engine)
        if not disk.failed:
            assert after > 1
            return
        print(after, disk.failed)
        await check_next_start(scene, may_fail=True)
    pytest.fail("The work never came to its end.")
