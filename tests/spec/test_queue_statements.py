"""Promises about the queue that show only when several layers work together."""

import pytest
import trio

from clawtrio import QueueOptions, Route, TurnOptions, events
from clawtrio.errors import ModelError
from clawtrio.queue.inbox import Inbox
from clawtrio.testing import call
from tests.channels.scene import Scene, until
from tests.channels.services import Telegram
from tests.support.gateway import open_served
from tests.support.world import MAIN, defaults, ended, queue


async def hang() -> None:
    """Never return."""
    await trio.sleep_forever()


def running(engine):
    return {lane.name: lane.running for lane in engine.lanes() if lane.running}


@pytest.mark.parametrize("mode", ["steer", "followup", "collect"])
async def test_a_session_has_one_run_although_its_messages_name_other_lanes(world, mode):
    engine = await world.start(queue(mode=mode))
    await world.begin("start")
    await world.send("second")
    await world.send("third", options=TurnOptions(lane="subagent"))
    assert not await world.maybe_call(60)
    assert running(engine) == {"main": 1}


@pytest.mark.parametrize(("verbose", "wait_s", "is_told"), [("on", 2.1, True), ("on", 1.9, False), ("off", 9, False)])
async def test_a_wait_is_mentioned_past_two_seconds_in_verbose_mode(world, verbose, wait_s, is_told):
    engine = await world.start(defaults(maxConcurrent=1, verboseDefault=verbose))
    async with engine.lane("main"):
        await world.send("hi")
        await trio.sleep(wait_s)
    await world.next_call()
    assert bool(world.seen(events.Notice)) == is_told


async def test_steering_lets_a_running_tool_finish(world):
    async def bake() -> str:
        """Take a while."""
        await trio.sleep(30)
        return "baked"

    await world.start(tools=[bake])
    _, held = await world.begin("start")
    held.answer(call("bake"))
    await trio.sleep(10)
    await world.send("and icing")
    news = (await world.next_call()).news
    assert trio.current_time() == 30
    assert news.index("baked") < news.index("and icing")


@pytest.mark.parametrize(
    ("settings", "own_ms", "quiet_s"),
    [({}, None, 0.5), ({}, 3000, 3), ({"debounceMsByChannel": {"sms": 2000}}, 3000, 2)],
)
async def test_a_followup_waits_for_the_quiet_window_of_its_channel(world, settings, own_ms, quiet_s):
    async def courier(outgoing): ...

    engine = await world.start(queue(mode="followup", **settings))
    engine.add_channel("sms", courier, debounce_ms=own_ms)
    _, held = await world.begin("start")
    await world.send("later", route=Route(channel="sms", to="1"))
    held.answer("ok")
    await world.next_call()
    assert trio.current_time() == quiet_s


async def test_collect_answers_each_thread_of_a_chat_in_that_thread(world):
    await world.start(queue(mode="collect"))
    _, held = await world.begin("start")
    for thread in "12":
        await world.send(f"in-{thread}", route=Route(channel="chat", to="c", thread_id=thread))
    world.model.otherwise = lambda request: request.messages[-1].content.split()[-1]
    held.answer("ok")
    await trio.sleep(5)
    assert [(route.thread_id, text) for route, text in world.delivered] == [("1", "in-1"), ("2", "in-2")]


async def test_by_default_the_twenty_first_message_folds_the_first(world):
    await world.start()
    _, held = await world.begin("start")
    await world.send_all(*(f"<{number}>" for number in range(21)))
    held.answer("ok")
    summary, *rest = (await world.next_call()).news.split("\n\n")
    assert ("[Queue overflow] 1 earlier" in summary, summary.endswith("- <0>"), len(rest)) == (True, True, 20)


async def test_cap_and_drop_come_from_the_message_then_the_session_then_the_config(world):
    await world.start(queue(mode="followup", cap=9, drop="summarize"))
    await world.ask("/queue cap:1 drop:new")
    await world.begin("start")
    first, refused = await world.send_all("first", "refused")
    await world.send("let in", queue=QueueOptions(cap=2))
    assert ((await ended(refused)).status, first.ended) == ("dropped", False)
    await world.send("pushes", queue=QueueOptions(drop="old"))
    assert (await ended(first)).status == "dropped"


@pytest.mark.parametrize("streaming", ["block", False])
async def test_steering_reads_as_replies_in_order_without_a_draft_too(world, nursery, streaming):
    await (fake := Telegram()).start(nursery)
    scene = Scene(fake, world.state)
    async with scene.running(streaming=streaming):
        held = await scene.begin("owner", "Plan a trip")
        held.stream("To Rome.")
        fake.say("owner", "No, Oslo")
        await until(lambda: len(scene.engine.turns) == 2)
        held.answer()
        (await scene.next_call()).answer("To Oslo.")
        await scene.settled()
        assert fake.texts("owner") == (["To Rome.", "To Oslo."] if streaming else ["To Rome.\n\nTo Oslo."])


async def test_over_the_protocol_a_waiting_turn_is_not_active_and_only_its_sender_cancels_it(tmp_path):
    async with open_served(tmp_path, defaults(maxConcurrent=1) | queue(mode="followup", cap=1)) as served:
        mine, other = [await served.connect(scopes=["operator.write"]) for _ in range(2)]
        await mine.send("holds the lane", "busy")
        await served.model.next_call()
        await served.engine.sessions.patch(MAIN, {"label": "listed"})
        waits, folded, newest = await mine.send("waits"), await mine.send("folded"), await other.send("newest")
        rows = (await mine.call("sessions.list"))["sessions"]
        assert {row["key"]: row["hasActiveRun"] for row in rows} == {"agent:main:busy": True, MAIN: False}
        assert (await mine.call("chat.abort", sessionKey=MAIN, runId=folded))["runIds"] == [folded]
        assert (await mine.call("chat.abort", sessionKey=MAIN))["runIds"] == [waits]
        assert [state.run_id for state in served.engine.turns.pending(MAIN)] == [newest]


async def test_background_lanes_have_their_own_widths_and_hold_up_no_reply(world):
    engine = await world.start(defaults(maxConcurrent=1) | {"cron": {"maxConcurrentRuns": 2}})
    for _ in range(3):
        await world.add_job()
    for key in ("a", "b"):
        await world.send("hi", key, options=TurnOptions(lane="nested"))
    await trio.sleep(61)
    await world.send("a person")
    await world.call_of("a person")
    assert running(engine) == {"main": 1, "cron": 2, "cron-nested": 2, "nested": 1}


async def test_a_job_that_holds_the_only_cron_slot_can_compact(world):
    await world.start({"cron": {"maxConcurrentRuns": 1}} | defaults(maxConcurrent=1))
    await world.turn("an old question", key="log")
    await world.add_job(3_600_000, sessionTarget="session:log")
    world.model.steps += [ModelError("too long", "overflow"), "the-summary", "done"]
    await trio.sleep(3601)
    assert await world.statuses() == [("cron", "completed")]
    assert "the-summary" in str(world.model.requests[-1].messages)


async def test_a_turn_says_that_it_is_stalled_when_the_watchdog_would(world):
    engine = await world.start(tools=[hang])
    turn, held = await world.begin("start")
    await trio.sleep(100)
    held.answer(call("hang"))
    states = []
    for _ in range(2):
        await trio.sleep(100)
        states.append((await engine.turns.get(turn.run_id)).stalled)
    assert states == [False, True]


async def test_without_diagnostics_a_stalled_run_is_left_to_its_timeout(world):
    world.model.steps.append(call("hang"))
    await world.start({"diagnostics": {"enabled": False}} | defaults(timeoutSeconds=1000), tools=[hang])
    assert (await ended(await world.send("start"), 2000)).reason == "timeout"
    assert not world.seen(events.Diagnostic)


async def test_a_slow_model_with_a_long_timeout_is_long_running_and_never_stalled(world):
    config = {"models": {"providers": {"local": {"timeoutSeconds": 3600, "models": [{"id": "m"}]}}}}
    await world.start(config, model="local/m", providers={"local": world.model})
    turn, held = await world.begin("think hard")
    await trio.sleep(7 * 60)
    held.answer("42")
    assert (await ended(turn)).text == "42"
    assert {event.kind for event in world.seen(events.Diagnostic)} == {"session.long_running"}


async def test_a_queue_that_nothing_runs_is_restarted_at_every_check_while_its_warnings_back_off(world):
    attempts = []

    def fail(_):
        attempts.append(trio.current_time())
        raise RuntimeError("a bug")

    await world.start(queue(mode="followup"))
    _, held = await world.begin("start")
    stuck = await world.send("stuck")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Inbox, "take_turn", fail)
        held.answer("ok")
        await trio.sleep(250)
    assert attempts[1:] == list(range(30, 250, 30))
    warnings = [(event.kind, event.age_ms // 1000) for event in world.seen(events.Diagnostic)]
    assert warnings == [("session.stuck", age_s) for age_s in (30, 60, 120, 240)]
    await world.call_of("stuck")
    assert world.seen(events.Started, stuck)
