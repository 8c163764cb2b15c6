"""Reading and managing a session from a node that does not hold it."""

import pytest

from clawtrio import events
from clawtrio.errors import InvalidRequest
from clawtrio.messages import Cost, Usage
from clawtrio.testing import call
from tests.support.postgres import said, sql, until
from tests.support.world import MAIN, ended


def contents(page):
    return [
        (text := row.message["content"]) and (text if isinstance(text, str) else text[0]["text"]) for row in page.rows
    ]


async def test_changes_are_made_by_the_holder(cluster):
    runner, other = await cluster.pair()
    await runner.turn("one", "1")
    turn, held = await runner.begin("two")
    sessions = other.engine.sessions
    await until(lambda: other.engine.turns.is_running(MAIN))
    assert contents(await sessions.history(MAIN)) == ["one", "1", "two"]
    assert (await sessions.patch(MAIN, {"label": "named"})).label == "named"
    await sessions.inject(MAIN, "aside")
    await sessions.add_custom(MAIN, "note", {"n": 1})
    await sessions.add_custom_message(MAIN, "note", "context")
    with pytest.raises(InvalidRequest, match="reset"):
        await sessions.annotate(MAIN, {"sessionId": "x"})
    assert (await sessions.fork(MAIN, "copy")).key == "agent:main:copy"
    held.answer("2")
    await ended(turn)
    assert contents(await sessions.history(MAIN)) == ["one", "1", "two", "aside", "context", "2"]
    assert [row.label for row in (await sessions.page(search="NAMED")).rows] == ["named"]


async def test_a_reset_and_a_delete_stop_the_run(cluster):
    runner, other = await cluster.pair()
    turn, _ = await runner.begin("one")
    old = await other.engine.sessions.get(MAIN)
    assert (await other.engine.sessions.reset(MAIN)).session_id != old.session_id
    assert (await ended(turn)).reason == "reset"
    await until(lambda: not sql(cluster.url, "SELECT FROM leases"))
    turn, held = await runner.begin("two")
    [archive] = await other.engine.sessions.delete(MAIN)
    assert (said(held.text), ".jsonl.deleted." in archive.name, (await ended(turn)).reason) == ("two", True, "reset")
    assert await runner.engine.sessions.get(MAIN) is None


async def test_compaction_and_branching(cluster):
    runner, other = await cluster.pair()
    for text in ("one", "two"):
        await runner.turn(text)
    turn, held = await runner.begin("three")
    runner.model.otherwise = other.model.otherwise = "the summary"
    held.answer("ok")
    await ended(turn)
    assert "the summary" in (await other.engine.sessions.compact(MAIN)).summary
    first = (await other.engine.sessions.history(MAIN)).rows[1].entry_id
    await other.engine.sessions.branch(MAIN, first, summary="")
    assert contents(await runner.engine.sessions.history(MAIN))[:2] == ["one", "ok"]
    await until(lambda: [e.reason for e in runner.seen(events.SessionChanged)][-2:] == ["compact", "branch"])


async def test_an_archived_session_takes_no_message(cluster):
    one, two = await cluster.pair()
    await one.engine.sessions.annotate(MAIN, {"archivedAt": 5})
    with pytest.raises(InvalidRequest, match="archived"):
        await two.send("hello")
    assert (sql(cluster.url, "SELECT FROM inbox"), len(two.engine.turns)) == ([], 0)


async def test_memory_search_finds_what_another_node_heard_before_a_reset(cluster):
    one, two = await cluster.pair()
    await one.turn("The gate code is pelican.")
    await one.engine.sessions.reset(MAIN)
    await one.stop()
    _, held = await two.begin("What was the code?")
    held.answer(call("memory_search", query="gate code"))
    assert "pelican" in (await two.next_call()).news


async def test_the_day_s_spend_is_one_sum(cluster):
    one, two = await cluster.pair({"clawtrio": {"spend": {"perDayUsd": 1}}})
    begun = [await one.begin("hello", "a"), await two.begin("hello", "b")]
    for _, held in begun:
        held.answer("ok", Usage(input=5, cost=Cost(total=0.6)))
    for turn, _ in begun:
        await ended(turn)
    for node in (one, two):
        node.model.otherwise = "ok"

        async def is_refused(node=node):
            return "$1.20" in ((await node.ask("more", "c")).reason or "")

        await until(is_refused)
    assert (await one.engine.sessions.usage_by_agent())["main"].input == 10
