"""Nodes that leave, nodes that lose the database, and a database that goes away."""

import pytest
import trio

from clawtrio import events
from clawtrio.engine.cluster.requests import Moved
from clawtrio.envelope import Route
from clawtrio.errors import Unavailable
from clawtrio.storage.postgres import node as node_module
from clawtrio.storage.postgres.node import LeaseLost, Term
from clawtrio.testing import call
from tests.support.postgres import Cable, said, sql, store_unannounced, until
from tests.support.storage_kit import add, message
from tests.support.world import MAIN, ended

FOLLOWUP = {"messages": {"queue": {"mode": "followup", "debounceMs": 0}}}
CHAT = Route(channel="chat", to="7")


async def on_cable(cluster, **options):
    cable = Cable(cluster.url)
    return cable, await cluster.add(FOLLOWUP, database_url=await cable.lay(cluster.nursery), **options)


async def let_lapse(cluster, node):
    """Skip to the end of a lease. A short one could lapse unasked on a slow machine."""
    await trio.sleep(0.2)  # Time for the node to get stuck. No result depends on it.
    term = node.engine._node.term
    term.end_at(trio.current_time())
    sql(cluster.url, "SELECT evict(%s)", term.node_id)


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


async def test_a_node_that_is_cut_off_loses_its_session_and_runs_no_tool(cluster):
    ran = []

    async def launch():
        """Has an effect."""
        ran.append(True)

    cable, cut_off = await on_cable(cluster, tools=[launch])
    other = await cluster.add(FOLLOWUP)
    turn, held = await cut_off.begin("one")
    cable.stall()
    held.answer(call("launch"))  # Its commit is now on the way, and arrives when the cable is mended.
    await let_lapse(cluster, cut_off)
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


async def test_a_term_stops_its_work_when_it_is_not_renewed_and_never_resumes(autojump_clock):
    term = Term(None, 1, until_s=8)
    with term.scope():
        await trio.sleep(1)
        term.end_at(9)
        await trio.sleep_forever()
    term.end_at(20)
    assert (trio.current_time(), term.is_over) == (9, True)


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


async def test_a_message_that_is_stored_long_after_its_send_was_refused_runs(cluster, monkeypatch):
    monkeypatch.setattr(node_module, "_TICK", 0.001)
    node = await cluster.add()
    await node.turn("The node has long been up.", key="else")
    store_unannounced(cluster.url, late := message("late"))
    assert said((await node.next_call()).news) == late.text


async def test_a_request_to_a_node_that_has_gone_already_is_not_sent(cluster):
    node = await cluster.add()
    with pytest.raises(Moved):
        await node.engine.nodes._requests.ask(999, "anything", ())


async def test_an_abort_waits_for_the_lease_of_a_dead_node(cluster, nursery):
    cable, dead = await on_cable(cluster)
    other = await cluster.add()
    turn, _ = await dead.begin("one")
    cable.stall()
    nursery.start_soon(let_lapse, cluster, dead)
    assert await other.engine.abort(MAIN) == [turn.run_id]
    cable.mend()
    assert (await ended(turn)).status == "aborted"


async def test_what_was_missed_in_a_lost_connection_is_caught_up(cluster):
    cable, flaky = await on_cable(cluster)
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


async def test_while_the_database_is_away_nothing_is_acknowledged(cluster, postgres):
    one, two = await cluster.pair(FOLLOWUP)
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
