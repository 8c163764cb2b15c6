"""The queue's rules, with the client on one node and the run on another."""

import pytest
import trio

from clawtrio import events
from clawtrio.envelope import Attachment
from clawtrio.errors import InvalidRequest
from clawtrio.testing import call
from tests.support.postgres import said, sql, until
from tests.support.world import GUEST, MAIN, ended, queue


async def busy_pair(cluster, **rules):
    """A node that runs a turn and its model's call, and another node that has heard of it."""
    runner, other = await cluster.pair(queue(**{"debounceMs": 0, **rules}))
    first, held = await runner.begin("first")
    await until(lambda: other.engine.turns.is_running(MAIN))
    return runner, other, first, held


async def send_queued(runner, sender, *texts):
    turns = await sender.send_all(*texts)
    await until(lambda: runner.seen((events.Queued, events.Steered, events.Ended), turns[-1]))
    return turns


async def test_a_followup_runs_on_the_holder_and_streams_to_its_sender(cluster):
    runner, other, _, held = await busy_pair(cluster, mode="followup")
    [turn] = await send_queued(runner, other, "second")
    held.answer("one")
    held = await runner.next_call()
    held.stream("tw")
    await until(lambda: other.seen(events.TextDelta, turn))
    assert [(state.run_id, state.reply) for state in other.engine.turns.pending()] == [(turn.run_id, "tw")]
    held.answer("o")
    assert ((await ended(turn)).text, said(held.news), other.model.requests) == ("two", "second", [])
    kinds = [type(event).__name__ async for event in turn.events()]
    assert kinds == ["Accepted", "Queued", "Started", "MessageAdded", "TextDelta", "TextDelta", "Ended"]
    assert (len(other.engine.turns), len(runner.engine.turns)) == (0, 0)


async def test_steering_joins_the_run(cluster):
    runner, other, first, held = await busy_pair(cluster, mode="steer")
    [turn] = await send_queued(runner, other, "also this")
    held.answer("one")
    held = await runner.next_call()
    held.answer("both")
    assert (said(held.news), (await ended(turn)).answered_by) == ("also this", first.run_id)
    assert other.seen(events.Steered, turn)


async def test_collect_joins_messages_from_both_nodes_in_their_order(cluster):
    runner, other, _, held = await busy_pair(cluster, mode="collect")
    turns = [await node.send(f"m{n}") for n, node in enumerate([other, runner, other, other, runner])]
    await until(lambda: runner.seen(events.Queued, turns[-1]))
    held.answer("one")
    held = await runner.next_call()
    held.answer("all")
    assert [word for word in held.news.split() if word[1:].isdigit() and word[0] == "m"] == [f"m{n}" for n in range(5)]
    assert [(await ended(turn)).answered_by for turn in turns] == [None] + [turns[0].run_id] * 4


async def test_an_interrupt_stops_the_run(cluster):
    runner, other, first, held = await busy_pair(cluster, mode="interrupt")
    turn = await other.send("instead")
    assert ((await ended(first)).reason, held.hung_up.is_set()) == ("interrupt", True)
    (await runner.next_call()).answer("done")
    assert (await ended(turn)).text == "done"


@pytest.mark.parametrize(
    ("drop", "statuses"),
    [
        ("old", ["dropped", "answered", "answered"]),
        ("new", ["answered", "answered", "dropped"]),
        ("summarize", ["answered"] * 3),
    ],
)
async def test_the_cap_counts_for_the_session(cluster, drop, statuses):
    runner, other, _, held = await busy_pair(cluster, mode="followup", cap=2, drop=drop)
    turns = await send_queued(runner, other, "a", "b", "c")
    runner.model.otherwise = "ok"
    held.answer("one")
    assert [(await ended(turn)).status for turn in turns] == statuses


async def test_an_abort_returns_once_the_run_has_stopped(cluster):
    _, other, first, held = await busy_pair(cluster, mode="followup")
    assert await other.engine.abort(MAIN, by=GUEST) == []
    second = other.engine.post(MAIN, "second")
    assert await other.engine.abort(MAIN) == [second.run_id, first.run_id]
    assert (held.hung_up.is_set(), second.ended, len(other.engine.turns)) == (True, True, 0)


async def test_an_abort_spares_what_was_sent_after_it(cluster):
    runner, other, first, _ = await busy_pair(cluster, mode="followup")
    runner.model.otherwise = other.model.otherwise = "ok"
    async with trio.open_nursery() as nursery:
        nursery.start_soon(other.engine.abort, MAIN)
        await trio.lowlevel.checkpoint()
        await trio.lowlevel.checkpoint()
        later = other.engine.post(MAIN, "later")
    assert [(await ended(turn)).status for turn in (first, later)] == ["aborted", "answered"]


@pytest.mark.parametrize("text", ["/stop", "stop", "/new"])
async def test_commands_reach_the_run(cluster, text):
    _, other, first, _ = await busy_pair(cluster)
    assert ((await other.ask(text)).command, (await ended(first)).status) == (True, "aborted")


async def test_a_run_id_runs_once_whichever_node_gets_it(cluster):
    runner, other = await cluster.pair()
    runner.model.otherwise = other.model.otherwise = "ok"
    turns = [node.engine.post(MAIN, "hello", run_id="same") for node in (runner, other)]
    late = await cluster.add()
    outcomes = [await ended(turn) for turn in turns] + [await late.ask("hello", run_id="same")]
    assert (len(set(outcomes)), len(runner.model.requests + other.model.requests)) == (1, 1)
    with pytest.raises(InvalidRequest, match="another session"):
        await other.send("hello", "agent:main:else", run_id="same")


async def test_large_messages_and_replies_cross(cluster):
    runner, other, _, held = await busy_pair(cluster, mode="followup")
    turn = await other.send("é\0" * 50_000, images=[Attachment(data=b"\x89PNG" * 999, mime_type="image/png")])
    held.answer("one")
    held = await runner.next_call()
    held.answer("ü" * 200_000)
    assert (await ended(turn)).text == "ü" * 200_000
    assert len(held.request.messages[-1].content) == 2


async def test_an_approval_is_given_on_another_node(cluster):
    runner, other, first, held = await busy_pair(cluster)
    held.answer(call("exec", command="echo it ran"))
    [asked] = await until(other.engine.approvals.pending)
    newcomer = await cluster.add()
    assert await until(newcomer.engine.approvals.pending) == [asked]
    assert newcomer.engine.turns.handle(first.run_id).message.text == "first"
    with pytest.raises(InvalidRequest):
        other.engine.approvals.answer(asked.approval_id, True, by=GUEST)
    other.engine.approvals.answer(asked.approval_id, True)
    assert "it ran" in (await runner.next_call()).news
    await until(lambda: not other.engine.approvals.pending())


async def test_a_lane_is_as_wide_on_each_node(cluster):
    one, two = await cluster.pair({"agents": {"defaults": {"maxConcurrent": 1}}})
    await one.begin("a", "a")
    await two.begin("b", "b")
    waiting = await one.send("c", "c")
    await until(lambda: two.seen(events.Queued, waiting))
    assert one.model.held_calls == 0


async def test_an_idle_session_goes_to_whoever_gets_its_next_message(cluster):
    one, two = await cluster.pair()
    for node, text in [(one, "a"), (two, "b"), (one, "c")]:
        held = await node.turn(text, text.upper())
        await until(lambda: not sql(cluster.url, "SELECT FROM leases"))
    assert said(held.text).split() == ["a", "A", "b", "B", "c"]
