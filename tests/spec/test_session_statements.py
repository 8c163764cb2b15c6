"""Promises about sessions that show only in the files, or when several layers work together."""

import builtins
import io
import json
import os
from itertools import pairwise

import pytest
import trio

from clawtrio import Route, events
from clawtrio.automation.hooks import AgentHook, Hooks
from clawtrio.errors import ModelError
from clawtrio.testing import call
from tests.channels.scene import Scene
from tests.channels.services import Telegram
from tests.support.world import MAIN, defaults, used

MINUTE_MS = 60_000
SMALL_TAIL = defaults(compaction={"keepRecentTokens": 1, "memoryFlush": {"enabled": False}})


def folder(world):
    return world.state / "agents/main/sessions"


async def transcript(world):
    return folder(world) / f"{(await world.engine.sessions.get(MAIN)).session_id}.jsonl"


async def test_the_store_and_the_transcript_of_a_turn(world):
    await world.start()
    world.model.steps.append(call("missing"))
    await world.turn("hello", tokens=1000)
    await world.stop()
    row = json.loads((folder(world) / "sessions.json").read_text())[MAIN]
    header, *entries = map(json.loads, (folder(world) / f"{row['sessionId']}.jsonl").read_bytes().splitlines())
    expected = {"chatType": "direct", "inputTokens": 1000, "outputTokens": 7, "totalTokens": 1000}
    assert row.items() >= (expected | {"contextTokens": 200_000}).items()
    assert row["updatedAt"] >= row["lastInteractionAt"] > 0
    assert (header["type"], header["id"], header["cwd"]) == ("session", row["sessionId"], str(world.workspace))
    assert header["timestamp"].startswith("2027-01-0")
    assert [entry["message"]["role"] for entry in entries] == ["user", "assistant", "toolResult", "assistant"]
    assert entries[0]["parentId"] is None
    assert all(child["parentId"] == parent["id"] for parent, child in pairwise(entries))


async def test_a_telegram_topic_has_its_id_in_the_name_of_its_transcript(world):
    engine = await world.start()
    await world.turn("hi", key=(key := "agent:main:telegram:group:-100:topic:7"))
    assert (folder(world) / f"{(await engine.sessions.get(key)).session_id}-topic-7.jsonl").exists()


async def test_background_work_has_its_own_keys_and_its_prompts_say_that_no_person_wrote_them(world):
    engine = await world.start()
    job = await world.add_job()
    hook_id = await Hooks(engine, world.automation).agent(AgentHook(message="paid", deliver=False))
    (await world.call_of("paid")).answer("NO_REPLY")
    child = (await world.use("sessions_spawn", task="dig"))["childSessionKey"]
    (await world.call_of("dig")).answer("gold")
    world.model.otherwise = "done"
    await trio.sleep(61)
    engine, origins = await world.restart(), {}
    for row in (await engine.sessions.page()).rows:
        messages = [each.message for each in (await engine.sessions.history(row.key)).rows]
        origins[row.key] = [each.get("provenance", {}).get("kind") for each in messages if each["role"] == "user"]
    assert origins == {
        MAIN: [None, "inter_session"],
        child: ["inter_session"],
        f"agent:main:cron:{job.id}": ["internal_system"],
        f"agent:main:hook:{hook_id}": ["internal_system"],
    }


@pytest.mark.parametrize(
    ("session", "minutes", "is_reset"),
    [
        ({}, 16 * 60 - 1, False),  # The conversation begins at noon.
        ({}, 16 * 60, True),
        ({"idleMinutes": 5}, 6, True),
        ({"reset": {"atHour": 13, "idleMinutes": 30}}, 29, False),
        ({"reset": {"atHour": 13, "idleMinutes": 30}}, 31, True),
        ({"reset": {"atHour": 13, "idleMinutes": 600}}, 61, True),
    ],
)
async def test_whichever_of_the_daily_and_the_idle_limit_comes_first_resets(world, session, minutes, is_reset):
    await world.start({"session": session})
    await world.turn("one")
    before = await transcript(world)
    world.skipped_ms += minutes * MINUTE_MS
    await world.turn("two")
    assert (await transcript(world) != before) == is_reset


async def test_mending_and_pruning_change_the_request_and_never_the_file(world):
    def dump() -> str:
        """Return a lot."""
        return "x" * 20_000

    pruning = {"mode": "cache-ttl", "keepLastAssistants": 0, "softTrimRatio": 0}
    await world.start(defaults(contextPruning=pruning), tools=[dump])
    world.model.steps += [call("dump"), ModelError("refused", "bad_request")]
    await world.ask("one")
    before = (path := await transcript(world)).read_bytes()
    world.skipped_ms += 10 * MINUTE_MS
    shown = (await world.turn("two")).text
    assert ("characters left out" in shown, "refused" in shown) == (True, False)
    assert (b"x" * 20_000 in before, b"refused" in before, path.read_bytes().startswith(before)) == (True, True, True)


async def test_the_counters_of_the_store_limit_nothing(world):
    engine = await world.start(SMALL_TAIL)
    await world.turn("one")
    await engine.sessions.annotate(MAIN, {"contextTokens": 10, "totalTokens": 10**9})
    assert "one" in (await world.turn("two")).text
    assert not await world.maybe_call()
    assert (await engine.sessions.get(MAIN)).context_tokens == 200_000


async def test_a_compaction_is_an_entry_that_outlasts_a_restart_and_is_counted_quietly(world):
    await world.start(SMALL_TAIL)
    await world.turn("the-old-question")
    await world.turn("more", "the-kept-answer", tokens=190_000)
    (await world.next_call()).answer("the-summary")
    await trio.sleep(1)
    await world.restart()
    *_, kept, compaction = await world.entries()
    assert compaction.items() >= {"type": "compaction", "firstKeptEntryId": kept["id"], "tokensBefore": 190_007}.items()
    shown = (await world.turn("next")).text
    assert [word in shown for word in ("the-old-question", "the-summary", "the-kept-answer")] == [False, True, True]
    assert "Compactions: 1" in (await world.ask("/status", route=Route(channel="chat", to="x"))).text
    assert not world.seen(events.Notice)


async def test_the_flush_is_on_by_default_and_is_not_repeated_after_a_restart(world):
    await world.start()
    await world.turn("one", tokens=177_000)
    flush = await world.next_call()
    assert "NO_REPLY" in flush.news
    assert flush.request.system.endswith("NO_REPLY.")
    flush.answer("NO_REPLY")
    await trio.sleep(1)
    await world.restart()
    await world.turn("two", tokens=178_000)
    assert not await world.maybe_call()


async def test_a_flush_that_itself_passes_the_threshold_causes_no_second_one(world):
    await world.start(defaults(compaction={"keepRecentTokens": 1}))
    await world.turn("one")
    await world.turn("two", tokens=177_000)
    (await world.next_call()).answer("NO_REPLY", used(190_000))
    assert not await world.maybe_call()
    await world.turn("three", tokens=185_000)
    assert [bool(held.request.tools) for held in await world.drain()] == [False]


@pytest.mark.parametrize("reply", ["", " \n"])
async def test_an_empty_reply_is_a_failure_and_is_not_replayed(world, reply):
    world.model.otherwise = reply
    await world.start()
    assert (await world.ask("one")).status == "failed"
    world.model.otherwise = None
    assert len((await world.turn("two")).request.messages) == 1


async def test_a_silent_job_delivers_nothing_and_asks_no_fallback(world):
    spare = type(world.model)()
    await world.start(defaults(model={"fallbacks": ["spare/m"]}), providers={"spare": spare})
    await world.add_job(delivery={"mode": "announce", "channel": "chat", "to": "x"})
    (await world.next_call(61)).answer(["NO", "_RE", "PLY"])
    assert await world.statuses() == [("cron", "completed")]
    assert not world.delivered + spare.requests


async def test_line_separators_in_a_message_outlast_a_restart(world):
    await world.start()
    await world.turn(text := "a\u2028b\u0085c\u2029d\x0be")
    await world.restart()
    assert text in (await world.turn("again")).text


async def test_sharing_direct_messages_on_purpose_is_warned_of(world, nursery, caplog):
    await (fake := Telegram()).start(nursery)
    async with Scene(fake, world.state).running({"session": {"dmScope": "main"}}):
        assert "share the owner's conversation" in caplog.text


async def test_a_start_opens_no_transcript(world, monkeypatch):
    await world.start()
    await world.turn("hello")
    await world.stop()
    opened = []
    for owner, name in ((os, "open"), (io, "open"), (builtins, "open")):
        real = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda path, *a, real=real, **k: opened.append(str(path)) or real(path, *a, **k)
        )
    await world.start()
    await trio.sleep(60)
    assert not [path for path in opened if path.endswith(".jsonl")]
    await world.turn("again")
    assert [path for path in opened if path.endswith(".jsonl")]
