"""Nodes that leave, nodes that lose the database, and a database that goes away."""

import msgspec
import pytest
import trio

from clawtrio import events
from clawtrio.envelope import Route
from clawtrio.errors import Unavailable
from clawtrio.storage.postgres.node import LeaseLost
from clawtrio.testing import call
from tests.support.postgres import Cable, said, sql, until
from tests.support.storage_kit import add, message
from tests.support.world import MAIN, ended

LEASE_S = 2
FOLLOWUP = {"messages": {"queue": {"mode": "followup", "debounceMs": 0}}}
CHAT = Route(channel="chat", to="7")


async def on_cable(cluster, nursery, **options):
    cable = Cable(cluster.url)
    return cable, await cluster.add(FOLLOWUP, database_url=await cable.lay(nursery), **options)


async def roles(node):
    return [row.message["role"] for row in (await node.engine.sessions.history(MAIN)).rows]


async def test_a_node_that_stops_hands_its_sessions_over_at_once(cluster):
    leaving, staying = await cluster.pair(FOLLOWUP, lease_s=3600)
    first, held = await leaving.begin("one")
    held.stream("half a rep")
    second = await staying.send("two")
    await until(lambda: staying.seen(events.TextDelta))
    mirror = staying.engine.turns.handle(first.run_id)
    await leaving.stop()
    for text in ("one", "two"):
        held = await staying.next_call()
        assert said(held.news) == text
        held.answer(text.upper())
    assert [(await ended(turn)).text for turn in (mirror, second)] == ["ONE", "TWO"]
    assert ([each.text for each in staying.seen(events.TextReset)], await roles(staying)) == (
        [""],
        ["user", "assistant"] * 2,
    )


async def test_a_node_that_is_cut_off_loses_its_session_and_runs_no_tool(cluster, nursery):
    ran = []

    async def launch():
        """Has an effect."""
        ran.append(True)

    cable, cut_off = await on_cable(cluster, nursery, lease_s=LEASE_S, tools=[launch])
    other = await cluster.add(FOLLOWUP, lease_s=LEASE_S)
    turn, held = await cut_off.begin("one")
    cable.stall()
    held.answer(call("launch"))  # Its commit is now on the way, and arrives when the cable is mended.
    (await other.next_call()).answer("from the other")
    with pytest.raises(Unavailable):
        await cut_off.send("refused")
    assert not cut_off.engine.turns.are_stored
    cable.mend()
    assert ((await ended(turn)).text, ran) == ("from the other", [])
    await until(lambda: cut_off.engine.turns.are_stored)
    cut_off.model.otherwise = other.model.otherwise = "again"
    assert (await cut_off.ask("two")).text == "again"
    assert (await roles(other), len(cut_off.seen(events.Ended, turn))) == (["user", "assistant"] * 2, 1)


async def test_the_database_refuses_a_node_that_believes_it_still_holds_a_lease(cluster):
    """As after a suspended machine, whose own clock has stood still."""
    node = await cluster.add(lease_s=3600)
    storage = node.engine._core.storage
    async with storage.claim(MAIN) as claim:
        sql(cluster.url, "UPDATE leases SET epoch = epoch + 1")
        add(claim, "late")
        with pytest.raises(LeaseLost):
            await claim.commit()
    assert sql(cluster.url, "SELECT FROM chunks") == []


async def test_a_node_that_has_lost_its_leases_writes_no_record(cluster):
    """Records hold the state of jobs and channels, which another node may have moved on by now."""
    node = await cluster.add(lease_s=3600)
    sql(cluster.url, "DELETE FROM nodes")
    with pytest.raises(Unavailable):
        await node.engine.records.put("job", "j", "stale")
    assert sql(cluster.url, "SELECT FROM records") == []


async def test_a_record_is_read_again_when_its_writer_was_lost_before_it_could_tell(cluster):
    (lost, staying), read = await cluster.pair(lease_s=3600), []

    async def reload():
        read.append(await staying.engine.records.get("device", "d"))

    await until(lambda: staying.engine._node.peers)
    staying.engine.records.watch("device", reload)
    sql(cluster.url, """INSERT INTO records VALUES ('device', 'd', '"removed"')""")
    await lost.stop()
    assert await until(lambda: read) == ["removed"]


async def test_a_message_that_is_stored_long_after_its_send_was_refused_runs(cluster):
    """No word of it comes, since the node that sent the statement holds the lease."""
    node = await cluster.add(lease_s=LEASE_S)
    await trio.sleep(0.3)
    late = message("late")
    take = "SELECT take(id, %s, true, 0, %s, %s) FROM nodes"
    sql(cluster.url, take, MAIN, late.run_id, msgspec.json.encode(late))
    assert said((await node.next_call(within_s=10)).news) == late.text


async def test_a_request_to_a_node_that_has_gone_already_ends(cluster):
    node = await cluster.add(lease_s=LEASE_S)
    with trio.fail_after(10), pytest.raises(Unavailable, match="was lost"):
        await node.engine.nodes._requests.ask(999, "anything", ())


async def test_an_abort_waits_for_the_lease_of_a_dead_node(cluster, nursery):
    cable, dead = await on_cable(cluster, nursery, lease_s=LEASE_S)
    other = await cluster.add(lease_s=LEASE_S)
    turn, _ = await dead.begin("one")
    cable.stall()
    assert await other.engine.abort(MAIN) == [turn.run_id]
    cable.mend()
    assert (await ended(turn)).status == "aborted"


async def test_what_was_missed_in_a_lost_connection_is_caught_up(cluster, nursery):
    cable, flaky = await on_cable(cluster, nursery)
    other = await cluster.add(FOLLOWUP)
    _, own_call = await flaky.begin("mine", "a")
    foreign, foreign_call = await other.begin("theirs", "b")
    mirror = await until(lambda: flaky.engine.turns.handle(foreign.run_id))
    cable.stall()
    foreign_call.answer("missed")
    await ended(foreign)
    unheard = await other.send("unheard", "a")
    await trio.sleep(0.05)
    cable.drop()
    cable.mend()
    assert (await ended(mirror)).text == "missed"
    flaky.model.otherwise = "heard"
    own_call.answer("the run went on")
    assert ((await ended(unheard)).text, own_call.hung_up.is_set()) == ("heard", False)
    await flaky.stop()


async def test_while_the_database_is_away_nothing_is_acknowledged(cluster, postgres):
    one, two = await cluster.pair(FOLLOWUP, lease_s=60)
    turn, held = await one.begin("one")
    await trio.to_thread.run_sync(postgres.stop)
    try:
        held.answer("kept")
        for node in (one, two):
            with pytest.raises(Unavailable, match="database"):
                await node.send("refused", "else")
        assert not turn.ended
    finally:
        await trio.to_thread.run_sync(postgres.start)
    assert ((await ended(turn)).text, len(one.model.requests)) == ("kept", 1)
    assert said((await two.turn("two", key="else")).text) == "two"


async def test_each_reply_is_sent_by_one_node(cluster):
    nodes, sent = await cluster.pair(FOLLOWUP, lease_s=3600), []  # So that no reply is found by polling.
    for node in nodes:

        async def courier(outgoing, node=node):
            sent.append((node, outgoing.text))

        node.model.otherwise = lambda request: said(request.messages[-1].content)
        node.engine.add_channel("chat", courier)
    for n in range(10):
        await nodes[n % 2].ask(str(n), f"s{n}", route=CHAT)
    await until(lambda: not sql(cluster.url, "SELECT FROM outbox"))
    first = sent[0][0]
    [second] = set(nodes) - {first}
    await first.stop()
    await second.engine.delivery.send(MAIN, CHAT, "later")
    await until(lambda: len(sent) > 10)
    assert sent == [*((first, str(n)) for n in range(10)), (second, "later")]
