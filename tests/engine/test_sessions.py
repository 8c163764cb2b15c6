"""Rows, resets, the tree and commands."""

from datetime import datetime
from zoneinfo import ZoneInfo

import msgspec
import pytest
import trio

from clawtrio import Route, Sender, TurnOptions, events
from clawtrio.config.sessions import SessionSettings
from clawtrio.engine.resets import ResetPolicy, has_expired, reset_policy
from clawtrio.errors import InvalidRequest
from clawtrio.messages import Usage
from clawtrio.storage.rows import SessionRow
from clawtrio.testing import ScriptedModel
from clawtrio.testing import call as tool_call
from tests.support.world import GUEST, MAIN, ended, queue

HOUR_MS = 3_600_000
BERLIN = ZoneInfo("Europe/Berlin")


def shown(page):
    contents = [row.message["content"] for row in page.rows]
    return [content if isinstance(content, str) else content[0]["text"] for content in contents]


async def test_counters_sum_a_runs_calls_but_the_context_is_the_last_prompt(world):
    engine = await world.start()
    turn = await world.send("go")
    for reply in [tool_call("missing")] * 4 + ["ok"]:
        (await world.next_call()).answer(reply, Usage(input=2000, output=10, cache_read=28_000))
    await ended(turn)
    row = await engine.sessions.get(MAIN)
    assert (row.input_tokens, row.output_tokens, row.total_tokens) == (10_000, 50, 30_000)
    assert (row.context_tokens, row.status, row.chat_type) == (200_000, "done", "direct")


async def test_each_request_begins_with_the_one_before(world):
    await world.start()
    one = await world.turn("one")
    await trio.sleep(90)
    two = await world.turn("two")
    assert two.request.messages[:1] == one.request.messages
    assert (two.request.system, two.request.tools) == (one.request.system, one.request.tools)


async def test_agents_and_sessions_do_not_share_a_conversation(world):
    await world.start({"agents": {"list": [{"id": "main"}, {"id": "Work"}]}})
    await world.turn("my cat is Pamuk")
    for key in ("agent:work:main", "discord:channel:42", "cron:nightly", "hook:1"):
        assert "Pamuk" not in (await world.turn("who?", key=key)).text
    assert len(await world.entries("agent:work:main")) == 3
    with pytest.raises(InvalidRequest, match="main, work"):
        await world.send("hi", "agent:nobody:main")


@pytest.mark.parametrize("command", ["/new", "/RESET"])
async def test_a_reset_stops_the_work_and_keeps_the_old_transcript(world, command):
    engine = await world.start(queue(mode="followup"))
    await world.turn("my cat is Pamuk")
    await engine.sessions.annotate(MAIN, {"label": "Cats", "queueCap": 3, "future": [1], "compactionCount": 2})
    before = await engine.sessions.get(MAIN)
    running, _ = await world.begin("long job")
    waiting = await world.send("waiting")
    await world.ask(command)
    assert {(await ended(turn)).reason for turn in (running, waiting)} == {"reset"}
    assert "Pamuk" not in (await world.turn("who?")).text
    row = await engine.sessions.get(MAIN)
    assert row.session_id != before.session_id
    assert (row.label, row.stored["future"], row.queue_cap, row.compaction_count) == ("Cats", [1], None, 0)
    [archive] = (world.state / "agents/main/sessions").glob(f"{before.session_id}.jsonl.reset.*")
    assert "Pamuk" in archive.read_text()


async def test_the_rest_of_a_reset_command_is_the_first_prompt(world):
    await world.start({"session": {"resetTriggers": ["!fresh"]}})
    await world.turn("my cat is Pamuk")
    turn, call = await world.begin("!fresh who is my cat?")
    assert call.text.endswith("] who is my cat?")
    assert "Pamuk" not in call.text
    call.answer("No idea.")
    outcome = await ended(turn)
    assert (outcome.text, outcome.command) == ("No idea.", False)


async def test_the_reset_call_keeps_queue_choices_and_delete_archives(world):
    engine = await world.start()
    await world.turn("hello")
    await world.ask("/queue collect")
    assert (await engine.sessions.reset(MAIN)).queue_mode == "collect"
    await world.turn("again")
    [archive] = await engine.sessions.delete(MAIN)
    assert "again" in archive.read_text()
    assert await engine.sessions.get(MAIN) is None
    assert await engine.sessions.delete(MAIN) is None


@pytest.mark.parametrize(
    ("session", "key", "policy"),
    [
        ({}, MAIN, (4, None)),
        ({"idleMinutes": 5}, MAIN, (None, 5)),
        ({"reset": {"mode": "idle"}}, MAIN, (None, 60)),
        ({"reset": {"atHour": 0}, "idleMinutes": 5}, MAIN, (0, 5)),
        ({"reset": {"atHour": 6}, "resetByType": {"dm": {"idleMinutes": 9}}}, MAIN, (6, 9)),
        ({"resetByType": {"group": {"mode": "idle", "idleMinutes": 9}}}, "agent:main:slack:channel:1", (None, 9)),
        ({"resetByType": {"group": {"mode": "idle"}}}, "agent:main:slack:channel:1:thread:2", (4, None)),
        ({"reset": {"idleMinutes": 9}, "resetByChannel": {"slack": {"atHour": 1}}}, MAIN, (1, None)),
    ],
)
def test_reset_policies(session, key, policy):
    assert reset_policy(msgspec.convert(session, SessionSettings), key, "slack") == ResetPolicy(*policy)


@pytest.mark.parametrize(
    ("started", "now", "at_hour", "expired"),
    [
        ("2027-01-04 03:59", "2027-01-04 04:00", 4, True),
        ("2027-01-04 04:00", "2027-01-05 03:59", 4, False),
        ("2027-01-09 12:00", "2027-01-04 12:00", 4, False),  # A start in the future.
        ("2027-03-27 04:30", "2027-03-28 03:30", 4, False),  # A day of 23 hours.
        ("2027-03-27 03:30", "2027-03-28 03:30", 4, True),
        ("2027-10-30 04:30", "2027-10-31 03:59", 4, False),  # A day of 25 hours.
        ("2027-03-28 01:30", "2027-03-28 03:00", 2, True),  # 02:00 does not exist.
    ],
)
def test_the_daily_boundary_follows_the_local_date(started, now, at_hour, expired):
    started_ms, now_ms = (
        int(datetime.fromisoformat(t).replace(tzinfo=BERLIN).timestamp() * 1000) for t in (started, now)
    )
    row = SessionRow(key=MAIN, stored={}, session_id="s", session_started_at=started_ms)
    assert has_expired(row, ResetPolicy(at_hour, None), now_ms, BERLIN) == expired


@pytest.mark.parametrize(("session", "hours"), [({}, 17), ({"reset": {"mode": "idle", "idleMinutes": 90}}, 2)])
async def test_background_work_neither_causes_a_reset_nor_puts_one_off(world, session, hours):
    await world.start({"session": session})
    await world.turn("my cat is Pamuk")
    world.skipped_ms += hours * HOUR_MS
    assert "Pamuk" in (await world.turn("poll", options=TurnOptions(background=True))).text
    assert "Pamuk" not in (await world.turn("who?")).text
    assert "who?" in (await world.turn("and now?")).text


async def test_the_reset_hour_does_not_cut_a_conversation_in_progress(world):
    await world.start(queue(mode="followup"))
    _, call = await world.begin("my cat is Pamuk")
    world.skipped_ms += 17 * HOUR_MS
    await world.send("who?")
    call.answer("ok")
    [followup] = await world.drain()
    assert "Pamuk" in followup.text
    assert "Pamuk" not in (await world.turn("good morning")).text


async def test_history_has_the_running_turn_and_hides_what_was_silent(world):
    engine = await world.start()
    await world.turn("one", "Done.\n\nNO_REPLY")
    await world.turn("two", "NO_REPLY")
    await world.ask("/status")
    await world.begin("three")
    assert shown(await engine.sessions.history(MAIN)) == ["one", "Done.", "two", "three"]
    assert [row.key for row in (await engine.sessions.page()).rows] == [MAIN]


async def test_history_reaches_back_past_days_of_silent_heartbeats(world):
    engine = await world.start()
    for number in range(4):
        await world.turn(f"question {number}", f"answer {number}")
    for number in range(20):
        await world.turn("poll", "NO_REPLY", run_id=f"heartbeat:{number}", options=TurnOptions(background=True))
    page = await engine.sessions.history(MAIN, 4)
    assert shown(page) == ["question 2", "answer 2", "question 3", "answer 3"]
    assert shown(await engine.sessions.history(MAIN, 4, page.before))[-1] == "answer 1"


async def test_a_first_turn_shows_in_the_list_and_the_history_while_it_runs(world):
    engine = await world.start()
    await world.begin("one")
    assert [row.key for row in (await engine.sessions.page()).rows] == [MAIN]
    assert shown(await engine.sessions.history(MAIN)) == ["one"]


async def test_custom_entries_during_a_run_and_after_a_restart(world):
    engine = await world.start()
    turn, call = await world.begin("start")
    await engine.sessions.add_custom(MAIN, "state", {"note": "not-for-the-model"})
    await engine.sessions.add_custom_message(MAIN, "hint", "for-the-model", display=False)
    await engine.sessions.inject(MAIN, "for-people")
    with pytest.raises(InvalidRequest, match="JSON"):
        await engine.sessions.add_custom(MAIN, "state", object())
    call.answer("ok")
    assert (await ended(turn)).status == "answered"
    engine = await world.restart()
    text = (await world.turn("go on")).text
    assert ["not-for-the-model" in text, "for-the-model" in text, "for-people" in text] == [False, True, False]
    assert shown(await engine.sessions.history(MAIN))[:3] == ["start", "for-people", "ok"]


async def test_a_branch_replaces_the_path_that_it_leaves_by_a_summary(world):
    await world.start()
    await world.turn("the trunk", "trunk-reply")
    await world.turn("dead-end", "dead-reply")
    entry_id = (await world.ask("/branch")).text.splitlines()[-1].split()[0]
    command, summary = await world.begin(f"/branch {entry_id}")
    assert "dead-end" in summary.text
    assert "the trunk" not in summary.text
    summary.answer("what-was-tried")
    assert (await ended(command)).status == "answered"
    await world.restart()
    text = (await world.turn("another way")).text
    assert text.index("trunk-reply") < text.index("what-was-tried")
    assert "dead-end" not in text
    assert "no-such-entry" in (await world.ask("/branch no-such-entry")).reason


async def test_a_fork_has_the_context_and_names_its_parent(world):
    engine = await world.start()
    await world.turn("my cat is Pamuk")
    assert "agent:main:copy" in (await world.ask("/fork Copy")).text
    assert "Pamuk" in (await world.turn("only in the copy", key="copy")).text
    assert "only in the copy" not in (await world.turn("go on")).text
    parent = await engine.sessions.get(MAIN)
    assert parent.session_id in (await world.entries("agent:main:copy"))[0]["parentSession"]
    assert "exists already" in (await world.ask("/fork copy")).reason


async def test_reports_answer_during_a_run_and_never_reach_the_model(world):
    await world.start()
    await world.turn("hello", tokens=1234)
    turn, call = await world.begin("long job")
    assert "1,234 of 200,000" in (status := (await world.ask("/status")).text)
    assert f"{MAIN} (running)" in status
    assert "compacted above 180,000" in (await world.ask("/context")).text
    assert "1,234 tokens in" in (await world.ask("/usage cost")).text
    assert "/compact [focus]" in (await world.ask("/help")).text
    assert not await world.maybe_call()
    call.answer("ok")
    await ended(turn)
    assert "/status" not in (await world.turn("more")).text


async def test_the_model_command_takes_effect_and_refuses_what_does_not_exist(world):
    other = ScriptedModel(otherwise="from the other")
    await world.start(providers={"other": other})
    assert "nowhere/none" in (await world.ask("/model nowhere/none")).reason
    assert "other/big" in (await world.ask("/model other/big")).text
    assert (await world.ask("hi")).text == "from the other"
    await world.stop()
    await world.start()
    await world.turn("the chosen model has left the config")


async def test_toggles_take_effect(world):
    await world.start()
    await world.ask("/think High")
    await world.ask("/usage tokens")
    turn, call = await world.begin("hi")
    assert call.request.thinking == "high"
    call.answer("ok", Usage(input=1200, output=7))
    assert (await ended(turn)).text == "ok\n\nUsage: 1,200 in, 7 out"
    assert "off, minimal" in (await world.ask("/think harder")).reason
    await world.ask("/think default")
    assert (await world.turn("again")).request.thinking == "off"
    assert len(world.seen(events.SessionChanged)) == 3


@pytest.mark.parametrize(
    ("sender", "key", "command", "allowed"),
    [
        (GUEST, "chat:direct:guest", "/new", True),
        (GUEST, "chat:direct:guest", "/elevated full", False),
        (GUEST, "chat:direct:guest", "/model", False),
        (GUEST, "chat:group:1", "/new", False),
        (GUEST, "chat:group:1", "/queue interrupt", False),
        (GUEST, "chat:group:1", "/whoami", True),
        (GUEST, MAIN, "/new", False),
        (Sender(id="device:writer", owner=True), MAIN, "/think low", True),
        (Sender(id="device:writer", owner=True), MAIN, "/elevated full", False),
    ],
)
async def test_commands_need_their_rights(world, sender, key, command, allowed):
    await world.start()
    outcome = await world.ask(command, key, sender=sender, route=Route(channel="chat", to="x"))
    assert outcome.status == ("answered" if allowed else "failed")
    assert not world.model.requests


async def test_an_archived_session_refuses_work(world):
    engine = await world.start()
    await engine.sessions.patch(MAIN, {"archived": True})
    with pytest.raises(InvalidRequest, match="archived"):
        await world.send("hi")
    await engine.sessions.patch(MAIN, {"archived": False})
    await world.turn("hi")
