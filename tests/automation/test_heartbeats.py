import pytest
import trio

from clawtrio.errors import ModelError
from clawtrio.events import TextDelta
from clawtrio.testing import call
from tests.support.background import CHAT
from tests.support.world import MAIN, defaults


async def start(world, checklist="- Check the mail", width=4, **heartbeat):
    world.workspace.mkdir()
    if checklist is not None:
        (world.workspace / "HEARTBEAT.md").write_text(checklist)
    await world.start(defaults(maxConcurrent=width, heartbeat={"every": "1m", "target": "last", **heartbeat}))


@pytest.mark.parametrize(
    ("replies", "sent"),
    [
        (["HEARTBEAT_OK"], None),
        ([["All ", "is well. HEARTBEAT", "_OK"]], None),
        ([["Looking.", call("sessions_list")], "HEARTBEAT_OK"], None),
        (["HEARTBEAT_OK " + "x" * 301], "x" * 301),
        (["The disk is full."], "The disk is full."),
    ],
)
async def test_only_an_alert_reaches_the_last_chat_and_it_is_no_activity(world, replies, sent):
    await start(world)
    await world.turn("hello", "NO_REPLY", route=CHAT)
    spoken = (await world.engine.sessions.get(MAIN)).last_interaction_at
    world.model.steps += replies
    await trio.sleep(70)
    assert world.delivered == ([(CHAT, sent)] if sent else [])
    assert world.automation.heartbeats.last.status == ("sent" if sent else "ok-token")
    assert len(replies) > 1 or bool(world.seen(TextDelta)) == bool(sent)
    assert (await world.engine.sessions.get(MAIN)).last_interaction_at == spoken
    shown = [row.message for row in (await world.engine.sessions.history(MAIN)).rows]
    assert [message["content"] for message in shown if message["role"] == "user"] == ["hello"]


@pytest.mark.parametrize(
    ("checklist", "settings", "runs"),
    [
        (None, {}, False),
        ("\ufeff# Nothing\n<!-- yet -->", {}, False),
        (None, {"prompt": "Look around."}, True),
        ("- Mail", {"every": "0m"}, False),
        ("- Mail", {"activeHours": {"start": "13:00", "end": "11:00", "timezone": "local"}}, False),
        ("- Mail", {"activeHours": {"start": "9:00", "end": "24:00"}}, True),
    ],
)
async def test_no_model_call_without_something_to_do(world, checklist, settings, runs):
    await start(world, checklist, **settings)
    assert bool(await world.maybe_call(70)) == runs


@pytest.mark.parametrize(("key", "width"), [(MAIN, 4), ("other", 1)])
async def test_it_gives_way_at_once_and_comes_back(world, key, width):
    await start(world, width=width)
    beat = await world.next_call(61)
    began = trio.current_time()
    _, held = await world.begin("hello", key)
    assert (trio.current_time(), beat.hung_up.is_set()) == (began, True)
    assert not await world.maybe_call(20)
    held.answer("hi")
    assert "[Heartbeat]" in (await world.next_call(16)).news


async def test_it_leaves_the_last_slot_and_runs_beside_people_otherwise(world):
    await start(world, width=2)
    _, held = await world.begin("hello", "other")
    assert not await world.maybe_call(70)
    held.answer("hi")
    beat = await world.next_call()
    await world.turn("again", key="other")
    assert not beat.hung_up.is_set()


async def test_one_from_before_a_restart_is_not_resumed(world):
    await start(world)
    await world.next_call(61)
    await world.restart()
    assert not await world.maybe_call(30)


async def test_a_subagent_that_it_began_is_resumed(world):
    await start(world)
    world.model.steps += [call("sessions_spawn", task="dig")]
    await trio.sleep(61)
    await world.restart()
    assert "dig" in (await world.next_call(1)).news


@pytest.mark.parametrize("settings", [{"target": "none"}, {"directPolicy": "block"}, {"target": "other"}])
async def test_an_alert_may_be_kept_from_the_last_chat(world, settings):
    await start(world, **settings)
    await world.turn("hello", "NO_REPLY", route=CHAT)
    (await world.next_call(61)).answer("An alert.")
    await trio.sleep(1)
    assert not world.delivered


async def test_failures_slow_it_down(world):
    world.model.otherwise = ModelError("No credit.", "bad_request")
    await start(world)
    await trio.sleep(7 * 60 + 30)
    assert len(world.model.requests) == 3  # At 1, 2 and 4 minutes.


async def test_it_may_have_its_own_session_and_model(world):
    await start(world, isolatedSession=True, model="embedded/small")
    for _ in range(2):
        held = await world.next_call(61)
        assert (held.request.model.id, len(held.request.messages)) == ("small", 1)
        held.answer("HEARTBEAT_OK")
    assert not await world.engine.sessions.get(MAIN)


async def test_an_event_can_wait_for_the_next_heartbeat_across_a_restart(world):
    await start(world, None)
    await world.automation.wake("the parcel came", "next-heartbeat")
    await world.restart()
    assert not await world.maybe_call(55)
    assert "the parcel came" in (await world.next_call(6)).news
