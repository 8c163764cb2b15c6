"""Abort in every phase, timeouts, limits and the watchdog."""

import os
import threading

import pytest
import trio

from clawtrio import Sender, ToolContext, events
from clawtrio.config.sessions import Diagnostics
from clawtrio.engine.watchdog import Finding, Limits, classify
from clawtrio.errors import ModelError
from clawtrio.messages import ToolResult, Usage
from clawtrio.testing import call as tool_call
from tests.support.world import MAIN, defaults, ended, queue

ALICE, BOB = Sender(id="device:alice", owner=True), Sender(id="device:bob", owner=True)


async def hang() -> None:
    """Never return."""
    await trio.sleep_forever()


async def test_abort_by_run_id_removes_only_that_queued_turn(world):
    engine = await world.start(queue(mode="followup"))
    _, call = await world.begin("start")
    doomed, _ = await world.send_all("doomed", "spared")
    assert await engine.abort(MAIN, doomed.run_id) == [doomed.run_id]
    assert (await ended(doomed)).status == "aborted"
    call.answer("ok")
    [spared] = await world.drain()
    assert "doomed" not in spared.text


async def test_abort_follows_a_message_into_the_overflow_summary(world):
    engine = await world.start(queue(mode="followup", cap=1))
    _, call = await world.begin("start")
    doomed, *_ = await world.send_all("doomed", "summarized", "newest")
    await engine.abort(MAIN, doomed.run_id)
    call.answer("ok")
    summary, _ = await world.drain()
    assert "1 earlier message " in summary.news
    assert "doomed" not in summary.text


async def test_abort_takes_one_message_out_of_a_batch_that_waits_for_its_lane(world):
    engine = await world.start(queue(mode="collect") | defaults(maxConcurrent=1))
    _, call = await world.begin("start")
    doomed, spared = await world.send_all("doomed", "spared")
    await world.send("blocks the lane", "other")
    call.answer("ok")
    blocker = await world.next_call()
    await trio.sleep(5)
    assert await engine.abort(MAIN, doomed.run_id) == [doomed.run_id]
    blocker.answer("ok")
    [call] = await world.drain()
    assert "doomed" not in call.text
    assert (await ended(spared)).text == "ok"


@pytest.mark.parametrize("how", [None, "/stop", "Stop!"])
async def test_stopping_a_session_starts_nothing_that_was_queued(world, how):
    engine = await world.start(queue(mode="followup", debounceMs=0))
    first, call = await world.begin("start")
    turns = [*await world.send_all("queued-one", "queued-two"), first]
    if how:
        await world.ask(how)
    else:
        assert await engine.abort(MAIN) == [turn.run_id for turn in turns]
    assert call.hung_up.is_set()
    assert [turn.ended for turn in turns] == [True] * 3
    assert {(await ended(turn)).reason for turn in turns} == {"user"}
    assert not await world.drain()
    assert "queued-one" not in (await world.turn("again")).text


async def test_an_abort_does_not_overtake_the_message_that_it_follows(world):
    engine = await world.start()
    turn = engine.post(MAIN, "start")
    assert await engine.abort(MAIN) == [turn.run_id]
    assert (await ended(turn)).status == "aborted"


async def test_each_sender_stops_only_their_own_turns(world):
    engine = await world.start(queue(mode="followup"))
    alices, call = await world.begin("start", sender=ALICE)
    alices_next, bobs = await world.send("a", sender=ALICE), await world.send("b", sender=BOB)
    assert await engine.abort(MAIN, alices.run_id, by=BOB) == []
    assert await engine.abort(MAIN, by=BOB) == [bobs.run_id]
    assert not call.hung_up.is_set()
    assert await engine.abort(MAIN, by=Sender(id="device:root", admin=True)) == [alices_next.run_id, alices.run_id]


async def test_steering_into_a_run_gives_no_right_to_stop_it(world):
    engine = await world.start()
    _, call = await world.begin("start", sender=ALICE)
    bobs = await world.send("and this", sender=BOB)
    call.answer("ok")
    await world.next_call()
    assert await engine.abort(MAIN, bobs.run_id, by=BOB) == []


async def test_abort_in_a_tool_leaves_a_history_that_the_model_accepts(world):
    engine = await world.start(tools=[hang])
    _, call = await world.begin("start")
    call.answer([tool_call("hang"), tool_call("hang")])
    await trio.sleep(1)
    await engine.abort(MAIN)
    written = await world.entries()
    results = [m for m in (await world.turn("hi")).request.messages if isinstance(m, ToolResult)]
    assert [result.is_error for result in results] == [True, True]
    assert written[-1]["message"]["stopReason"] == "aborted"
    assert len(await world.entries()) == len(written) + 2
    assert all(lane.running == 0 for lane in engine.lanes())


async def test_abort_ends_a_command_that_ignores_sigterm(real_time_world):
    world = real_time_world
    engine = await world.start({"tools": {"exec": {"security": "full"}}})
    _, call = await world.begin("work")
    call.answer(tool_call("exec", command='trap "" TERM; echo $$ > pid; sleep 90 & wait'))
    pid_file = world.workspace / "pid"
    while not (pid_file.exists() and pid_file.read_text()):
        await trio.sleep(0.01)
    await engine.abort(MAIN)
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid_file.read_text()), 0)


async def test_a_tool_that_ignores_cancellation_is_reported_and_its_result_discarded(real_time_world):
    world, started, release = real_time_world, threading.Event(), threading.Event()

    def stubborn() -> str:
        """Block a thread."""
        started.set()
        release.wait()
        return "late-result"

    engine = await world.start(tools=[stubborn])
    turn, call = await world.begin("work")
    call.answer(tool_call("stubborn"))
    await trio.to_thread.run_sync(started.wait)
    await engine.abort(MAIN)
    release.set()
    assert "stubborn was abandoned" in world.seen(events.Notice, turn)[0].text
    assert "late-result" not in (await world.turn("hi")).text


async def test_a_run_times_out_and_the_queue_moves_on(world):
    await world.start(defaults(timeoutSeconds=4) | queue(mode="followup"))
    first, call = await world.begin("first")
    await world.send("second")
    assert "second" in (await world.next_call()).news
    assert call.hung_up.is_set()
    assert ((await ended(first)).status, (await ended(first)).reason) == ("aborted", "timeout")


async def test_an_endless_tool_loop_ends_at_the_step_limit(world):
    world.model.otherwise = lambda _: tool_call("missing")
    await world.start({"clawtrio": {"maxSteps": 5}})
    outcome = await world.ask("go")
    assert (outcome.status, len(world.model.requests)) == ("failed", 5)
    assert "maxSteps" in outcome.reason


def priced(spend):
    model = {"id": "m", "cost": {"input": 1}}
    return {"models": {"providers": {"paid": {"models": [model]}}}, "clawtrio": {"spend": spend}}


async def test_a_run_ends_at_its_spend_limit(world):
    await world.start(priced({"perRunUsd": 0.015}), model="paid/m", providers={"paid": world.model})
    turn = await world.send("go")
    for _ in range(2):
        (await world.next_call()).answer(tool_call("missing"), Usage(input=10_000))
    outcome = await ended(turn)
    assert (outcome.status, outcome.cost_usd) == ("failed", pytest.approx(0.02))
    assert "perRunUsd" in outcome.reason


async def test_the_daily_spend_limit_holds_across_a_restart_until_the_next_day(world):
    model = world.model
    await world.start(priced({"perDayUsd": 0.005}), model="paid/m", providers={"paid": model})
    await world.turn("one", tokens=10_000)
    await world.restart()
    assert "perDayUsd" in (await world.ask("two")).reason
    world.skipped_ms += 86_400_000
    model.otherwise = "ok"
    assert (await world.ask("three")).status == "answered"


@pytest.mark.parametrize("error", [ModelError("the-provider-said-no", "bad_request"), KeyError("the-provider-said-no")])
async def test_a_failure_ends_its_turn_and_nothing_else(world, error):
    world.model.otherwise = error
    await world.start()
    outcome = await world.ask("hello")
    assert outcome.status == "failed"
    assert "the-provider-said-no" in outcome.reason
    world.model.otherwise = None
    assert "the-provider-said-no" not in (await world.turn("again")).text


@pytest.mark.parametrize(
    ("settings", "warn_s", "abort_s"),
    [
        ({}, 120, 360),
        ({"stuck_session_warn_ms": 5}, 120, 360),
        ({"stuck_session_warn_ms": 2000}, 2, 300),
        ({"stuck_session_abort_ms": 1}, 120, 120),
    ],
)
def test_the_limits_of_the_watchdog(settings, warn_s, abort_s):
    assert Limits.of(Diagnostics(**settings)) == Limits(warn_s, abort_s)


@pytest.mark.parametrize(
    ("activity", "age_s", "quiet_s", "patience_s", "finding"),
    [
        ("tool", 100, 100, 120, None),
        ("tool", 500, 10, 120, ("session.long_running", False)),
        ("tool", 200, 200, 120, ("session.stalled", False)),
        ("tool", 400, 400, 120, ("session.stalled", True)),
        ("model", 300, 300, 120, ("session.long_running", False)),
        ("model", 400, 400, 120, ("session.stalled", True)),
        ("model", 420, 420, 3600, ("session.long_running", False)),
        ("waiting", 9000, 9000, 120, ("session.long_running", False)),
        ("stopping", 200, 200, 120, ("session.stuck", True)),
    ],
)
def test_how_a_run_is_classified(activity, age_s, quiet_s, patience_s, finding):
    assert classify(activity, age_s, quiet_s, patience_s, Limits(120, 360)) == (finding and Finding(*finding))


async def test_a_stalled_tool_is_stopped_and_those_behind_it_run(world):
    await world.start(queue(mode="followup"), tools=[hang])
    stalled, call = await world.begin("start")
    await world.send_all("one", "two")
    call.answer(tool_call("hang"))
    assert (await ended(stalled)).reason == "stalled"
    assert 360 <= trio.current_time() <= 390
    assert len(await world.drain()) == 2
    assert {event.kind for event in world.seen(events.Diagnostic)} == {"session.stalled"}


async def test_a_long_run_that_makes_progress_is_left_alone_and_warnings_back_off(world):
    async def crunch(context: ToolContext) -> str:
        """Work for an hour."""
        for _ in range(60):
            await trio.sleep(60)
            context.progress("still here")
        return "done"

    world.model.steps += [tool_call("crunch"), "ok"]
    await world.start(tools=[crunch])
    assert (await ended(await world.send("go"), 4000)).status == "answered"
    warnings = world.seen(events.Diagnostic)
    assert {event.kind for event in warnings} == {"session.long_running"}
    assert [event.age_ms // 1000 for event in warnings] == [120, 240, 480, 960, 1920]


async def test_a_provider_that_ignores_cancellation_loses_its_lane(world):
    async def deaf(_):
        with trio.CancelScope(shield=True):
            await trio.sleep(1000)
        return "too late"

    world.model.steps.append(deaf)
    engine = await world.start(defaults(maxConcurrent=1))
    turn = await world.send("start")
    await trio.sleep(1)
    await engine.abort(MAIN)
    await world.send("hello", "other")
    (await world.next_call(within_s=200)).answer("ok")
    assert world.seen(events.Diagnostic)[-1].kind == "session.stuck"
    assert (await ended(turn, 1000)).status == "aborted"


@pytest.mark.parametrize("command", ["/btw what now?", "/compact"])
@pytest.mark.parametrize("by_id", [False, True])
async def test_abort_stops_a_slow_command(world, command, by_id):
    engine = await world.start()
    await world.turn("one")
    await world.turn("two")
    turn, call = await world.begin(command)
    assert await engine.abort(MAIN, turn.run_id if by_id else None) == [turn.run_id]
    assert call.hung_up.is_set()
    assert (await ended(turn)).status == "aborted"
