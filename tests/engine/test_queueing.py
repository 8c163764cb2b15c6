"""Lanes, queue modes and overflow, through the engine."""

import logging

import pytest
import trio

from clawtrio import Route, TurnOptions, events
from clawtrio.errors import InvalidRequest, Unavailable
from clawtrio.queue.inbox import MAX_SUMMARY_LINES
from clawtrio.testing import call as tool_call
from tests.support.world import GUEST, MAIN, defaults, ended, queue


def ping() -> str:
    """Answer at once."""
    return "pong"


async def statuses(turns):
    return [(await ended(turn)).status for turn in turns]


@pytest.mark.parametrize(
    ("config", "lane", "width"),
    [(None, "main", 4), (defaults(maxConcurrent=2), "main", 2), (None, "subagent", 8), (None, "unknown", 1)],
)
async def test_lane_widths(world, config, lane, width):
    await world.start(config)
    turns = [await world.send("hi", f"s{n}", options=TurnOptions(lane=lane)) for n in range(width + 1)]
    running = [await world.next_call() for _ in range(width)]
    assert not await world.maybe_call()
    assert world.seen(events.Queued, turns[-1])
    assert (await world.engine.turns.get(turns[-1].run_id)).behind == f"lane:{lane}"
    running[0].answer("ok")
    assert await world.next_call()


async def test_a_program_shares_a_lane_with_turns(world):
    engine = await world.start(defaults(maxConcurrent=1))
    async with engine.lane("main"):
        await world.send("hi")
        assert not await world.maybe_call()
    assert await world.next_call()


async def test_steering_lands_after_the_tool_batch_and_ends_with_the_run(world):
    await world.start(tools=[ping])
    first, call = await world.begin("start")
    steers = await world.send_all("steer-one", "steer-two")
    call.answer(["Looking.", tool_call("ping")])
    call = await world.next_call(within_s=0.1)
    assert call.news.index("pong") < call.news.index("steer-one") < call.news.index("steer-two")
    call.answer("Done.")
    assert (await ended(first)).text == "Looking.\n\nDone."
    for turn in steers:
        outcome = await ended(turn)
        assert (outcome.status, outcome.answered_by, outcome.text) == ("answered", first.run_id, "")
        assert world.seen(events.Steered, turn)[0].into == first.run_id
    assert not await world.drain()


@pytest.mark.parametrize("ticks", range(0, 24, 2))
async def test_a_steer_at_any_moment_of_the_end_of_a_run_is_answered(world, ticks):
    await world.start()
    _, call = await world.begin("start")
    late = world.engine.post(MAIN, "late") if ticks == 0 else None
    call.answer("ok")
    for _ in range(ticks):
        await trio.lowlevel.checkpoint()
    late = late or await world.send("late")
    [answering] = await world.drain()
    assert "late" in answering.news
    outcome = await ended(late)
    assert outcome.status == "answered"
    assert outcome.answered_by or not world.seen(events.Steered, late)


async def test_followups_run_one_by_one_in_order(world):
    await world.start(queue(mode="followup"))
    _, call = await world.begin("start")
    turns = await world.send_all("later-one", "later-two")
    assert [world.seen(events.Queued, turn)[0].position for turn in turns] == [1, 2]
    call.answer("ok")
    one, two = await world.drain()
    assert "later-one" in one.news
    assert "later-two" not in one.text
    assert "later-two" in two.news


async def test_posts_keep_their_order_without_waiting_for_each_other(world):
    await world.start(queue(mode="followup", cap=50))
    for number in range(30):
        world.engine.post(MAIN, f"<{number}>")
    assert [call.news.split()[-1] for call in await world.drain()] == [f"<{number}>" for number in range(30)]
    assert len([entry for entry in await world.entries() if entry["type"] == "session"]) == 1


async def test_collect_waits_for_a_quiet_window_that_each_arrival_restarts(world):
    await world.start(queue(mode="collect", debounceMs=2000))
    _, call = await world.begin("start")
    turns = [await world.send("piece-one")]
    call.answer("ok")
    await trio.sleep(1.5)
    turns.append(await world.send("piece-two"))
    sent_at = trio.current_time()
    call = await world.next_call()
    assert trio.current_time() - sent_at == 2
    assert call.news.index("piece-one") < call.news.index("piece-two")
    call.answer("both")
    assert [((await ended(t)).text, (await ended(t)).answered_by) for t in turns] == [
        ("both", None),
        ("", turns[0].run_id),
    ]


@pytest.mark.parametrize("mode", ["collect", "steer"])
@pytest.mark.parametrize("other", [{"sender": GUEST}, {"route": Route(channel="slack", to="c", thread_id="t")}])
async def test_other_rights_or_another_route_get_a_turn_of_their_own(world, mode, other):
    await world.start(queue(mode=mode))
    _, call = await world.begin("start")
    await world.send("from-other", **other)
    await world.send("from-owner")
    call.answer("ok")
    one, two = await world.drain()
    assert "from-other" in one.news
    assert "from-owner" not in one.text
    assert "from-owner" in two.news


async def test_interrupt_stops_the_run_and_runs_the_newest(world):
    await world.start(queue(mode="interrupt"))
    first, call = await world.begin("start")
    call.stream("A long ")
    waiting = await world.send("/queue followup waiting")
    await world.send("never mind")
    assert "never mind" in (await world.next_call(within_s=0.1)).news
    assert call.hung_up.is_set()
    outcome = await ended(first)
    assert (outcome.status, outcome.reason, outcome.text.strip()) == ("aborted", "interrupt", "A long")
    assert (await ended(waiting)).status == "dropped"


async def test_a_guest_cannot_interrupt_the_owner(world):
    await world.start(queue(mode="interrupt"))
    _, call = await world.begin("start")
    await world.send("me first", sender=GUEST)
    assert not await world.maybe_call()
    assert not call.hung_up.is_set()


@pytest.mark.parametrize(
    ("drop", "asked", "expected"),
    [
        ("old", ["C", "D"], ["dropped", "dropped", "answered", "answered"]),
        ("new", ["A", "B"], ["answered", "answered", "dropped", "dropped"]),
        ("summarize", ["AB", "C", "D"], ["answered"] * 4),
    ],
)
async def test_a_full_queue_drops_by_policy_and_says_so(world, drop, asked, expected):
    await world.start(queue(mode="followup", cap=2, drop=drop))
    _, call = await world.begin("start")
    turns = await world.send_all(*(f"note-{letter}" for letter in "ABCD"))
    call.answer("ok")
    assert ["".join(x for x in "ABCD" if f"note-{x}" in call.news) for call in await world.drain()] == asked
    assert await statuses(turns) == expected


async def test_the_overflow_summary_is_short_and_bounded(world):
    await world.start(queue(mode="followup", cap=1))
    _, call = await world.begin("start")
    turns = await world.send_all(*(f"<{n}>\n\n" + "long " * 100 for n in range(MAX_SUMMARY_LINES + 3)))
    call.answer("ok")
    summary, _ = await world.drain()
    lines = summary.news.splitlines()[1:]
    assert len(lines) == MAX_SUMMARY_LINES
    assert lines[0].startswith("- <2> long long")
    assert {len(line) for line in lines} == {162}
    assert (await statuses(turns))[:3] == ["dropped", "dropped", "answered"]


async def test_the_overflow_summary_does_not_mix_a_guest_with_the_owner(world):
    await world.start(queue(mode="followup", cap=1))
    _, call = await world.begin("start")
    await world.send("from-owner")
    await world.send("from-guest", sender=GUEST)
    await world.send("newest")
    call.answer("ok")
    owners, guests, _ = await world.drain()
    assert "from-guest" not in owners.text
    assert "exec" not in [tool.name for tool in guests.request.tools]


async def test_background_messages_are_never_dropped_and_never_steer(world):
    await world.start(queue(cap=1, drop="new"))
    _, call = await world.begin("start")
    turns = await world.send_all("/new", "stop", "three", options=TurnOptions(background=True))
    call.answer("ok")
    assert [call.news.split()[-1] for call in await world.drain()] == ["/new", "stop", "three"]
    assert await statuses(turns) == ["answered"] * 3


async def test_the_queue_command_is_stored_until_reset(world):
    await world.start(queue(mode="followup"))
    said = await world.ask("/queue collect debounce:0.5s cap:25 drop:old")
    assert "collect, debounce 500ms, cap 25, drop old" in said.text
    await world.ask("/queue cap:3")
    await world.restart()
    assert "collect, debounce 500ms, cap 3, drop old" in (await world.ask("/queue")).text
    assert "followup, debounce 500ms, cap 20" in (await world.ask("/queue reset")).text
    assert "steer|followup|collect|interrupt" in (await world.ask("/queue sideways")).reason
    assert not world.model.requests


async def test_an_inline_directive_holds_for_its_message_alone(world):
    await world.start(queue(mode="followup"))
    _, call = await world.begin("start")
    await world.send("drop that /queue interrupt please")
    assert (await world.next_call()).news.endswith("drop that please")
    assert call.hung_up.is_set()
    assert "followup" in (await world.ask("/queue")).text


@pytest.mark.parametrize("text", ["how does /queue work?", "try /queue cap:many first", "/etc/hosts is odd", "stop"])
async def test_text_that_only_resembles_a_command_reaches_the_model(world, text):
    await world.start()
    assert (await world.turn(text)).news.endswith(text)


async def test_the_steer_command_steers_in_any_mode(world):
    await world.start(queue(mode="followup"), tools=[ping])
    _, call = await world.begin("start")
    await world.send_all("for later", "/steer go left")
    call.answer(tool_call("ping"))
    call = await world.next_call()
    assert call.news.endswith("go left")
    assert "for later" not in call.text
    assert "/steer" not in call.text


async def test_a_waiting_turn_is_neither_active_nor_timed(world, caplog):
    caplog.set_level(logging.INFO, "clawtrio")
    engine = await world.start(defaults(maxConcurrent=1, timeoutSeconds=10, verboseDefault="on"))
    async with engine.lane("main"):
        turn = await world.send("hi")
        await trio.sleep(60)
        assert not engine.turns.is_running(MAIN)
    call = await world.next_call()
    assert engine.turns.is_running(MAIN)
    call.answer("ok")
    assert (await ended(turn)).status == "answered"
    assert "queued for 60000ms" in caplog.text
    assert "queued for 60000ms" in world.seen(events.Notice, turn)[0].text


async def test_a_session_is_free_when_its_outcome_is_announced(world):
    world.model.otherwise = "ok"
    engine = await world.start()
    turns = []

    def answer_at_once(event):
        if isinstance(event, events.Ended) and len(turns) < 5:
            turns.append(engine.post(MAIN, "more"))

    with engine.listen(answer_at_once):
        await world.send("go")
        await trio.sleep(0.1)
    assert [turn.ended for turn in turns] == [True] * 5
    assert not world.seen(events.Queued | events.Steered)


async def test_a_run_id_runs_once_and_belongs_to_its_session(world):
    await world.start()
    turn, call = await world.begin("pay", run_id="bill")
    assert await world.send("pay", run_id="bill") is turn
    call.answer("paid")
    await ended(turn)
    await world.restart()
    again = await world.send("pay", run_id="bill")
    assert (again.origin, (await ended(again)).text) == ("repeated", "paid")
    with pytest.raises(InvalidRequest, match="another session"):
        await world.send("pay", "other", run_id="bill")
    assert not await world.drain()


async def test_past_the_limit_of_pending_turns_only_commands_are_taken(world):
    await world.start({"clawtrio": {"maxPending": 2}})
    await world.begin("one")
    await world.send("two")
    with pytest.raises(Unavailable, match="maxPending"):
        await world.send("three")
    assert "Stopped 2" in (await world.ask("/stop")).text


async def test_idle_sessions_leave_nothing_behind(world):
    world.model.otherwise = "ok"
    engine = await world.start()
    for turn in [engine.post(f"s{n}", "hi", options=TurnOptions(lane=f"l{n}")) for n in range(20)]:
        await ended(turn)
    await trio.sleep(1)
    assert not engine._busy.by_key
    assert not engine._core.ledger.open
    assert not [lane for lane in engine.lanes() if lane.name.startswith("l")]
