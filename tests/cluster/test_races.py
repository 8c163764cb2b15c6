"""Orders of events that are rare in life. Each test brings one about."""

import msgspec
import pytest
import trio

from clawtrio import events
from clawtrio.engine.cluster.ledger import ClusterLedger
from clawtrio.errors import StorageError
from clawtrio.storage.postgres.storage import PostgresStorage
from tests.support.postgres import said, sql, store_unannounced, until
from tests.support.storage_kit import message
from tests.support.world import MAIN, ended, queue


def hold_up_once(monkeypatch, owner, name, meanwhile):
    """The next call has its effect, but returns only after `meanwhile`. As a statement, it cannot be cancelled."""
    real = getattr(owner, name)

    async def held_up(*arguments):
        monkeypatch.setattr(owner, name, real)
        result = await real(*arguments)
        with trio.CancelScope(shield=True):
            await meanwhile()
        return result

    monkeypatch.setattr(owner, name, held_up)


async def test_a_node_that_stops_as_it_adopts_a_session_leaves_its_messages_to_the_next(cluster, monkeypatch):
    first, second = await cluster.pair()
    turn, _ = await first.begin("one")
    busy, is_adopting = second.engine._busy, trio.Event()

    async def meanwhile():
        is_adopting.set()
        await until(lambda: busy.closed)

    hold_up_once(monkeypatch, second.engine._core.storage.leases, "take", meanwhile)
    await first.stop()
    await is_adopting.wait()
    await second.stop()
    assert sql(cluster.url, "SELECT run_id FROM inbox") == [(turn.run_id,)]


async def test_an_outcome_that_comes_too_late_to_be_stored_is_not_announced(cluster, postgres):
    node = await cluster.add(paused=True)
    turn, sessions = await node.send("one"), node.engine._busy.by_key
    run = await until(lambda: sessions[MAIN].run)
    await trio.to_thread.run_sync(postgres.stop)
    try:
        run.stop("user")
        node.engine._node.term.end()
        await until(lambda: not sessions)
    finally:
        await trio.to_thread.run_sync(postgres.start)
    node.model.otherwise = "resumed"
    node.engine.start()
    assert (await ended(turn)).text == "resumed"


async def test_a_turn_that_ends_while_a_node_reads_the_journal_is_not_waited_for(cluster, monkeypatch):
    runner, heard = await cluster.add(), []
    _, held = await runner.begin("one")
    take_in = ClusterLedger._take_in

    def note(ledger, event):
        heard.append(type(event))
        take_in(ledger, event)

    async def meanwhile():
        await until(lambda: runner.engine._node.peers)
        held.answer("done")
        await until(lambda: events.Ended in heard)

    monkeypatch.setattr(ClusterLedger, "_take_in", note)
    hold_up_once(monkeypatch, PostgresStorage, "pending", meanwhile)
    assert len((await cluster.add()).engine.turns) == 0


async def test_a_run_id_whose_outcome_has_expired_is_followed_anew(cluster):
    runner, other = await cluster.pair(queue(mode="followup", debounceMs=0))
    await runner.turn("one", key="else", run_id="same")
    await until(lambda: other.seen(events.Ended))
    sql(cluster.url, "DELETE FROM outcomes")
    _, held = await runner.begin("two")
    turn = await other.send("three", run_id="same")
    runner.model.otherwise = other.model.otherwise = "again"
    held.answer("ok")
    assert (await ended(turn, 20)).text == "again"


async def test_a_send_that_hears_of_its_run_before_its_statement_fails_is_followed(cluster, monkeypatch):
    """It is a second send, to a node that had missed the first."""
    node = await cluster.add()

    async def take(*_):
        node.engine._ledger._take_in(events.TextDelta(MAIN, "run", "It is"))
        raise StorageError("The connection was lost.")

    monkeypatch.setattr(node.engine._core.storage.leases, "take", take)
    turn = await node.send("hello", run_id="run")
    assert (node.engine.turns.handle("run"), type(await anext(turn.events()))) == (turn, events.Accepted)


async def test_a_caller_that_hangs_up_strands_no_message_that_was_collected_for_it(cluster):
    node = await cluster.add(queue(mode="followup", debounceMs=0))
    await node.begin("one")
    store_unannounced(cluster.url, msgspec.structs.replace(message("new", text="/new"), command=True))
    store_unannounced(cluster.url, message("earlier", text="earlier"))
    with trio.CancelScope() as caller, node.engine.listen(lambda _: caller.cancel()):
        await node.engine.sessions.annotate(MAIN, {"label": "named"})
    await node.send("later")
    assert said((await node.next_call()).text) == "earlier"


@pytest.mark.parametrize("batches", [[(7, 1), (8, 1), (7, 1)], [(7, 1), (7, 2), (7, 1)]])
async def test_a_batch_that_comes_again_is_heard_once(cluster, batches):
    bus, heard = (await cluster.add()).engine._bus, []

    def hear(number: int):
        heard.append((bus.sender, number))

    bus.offer("hear", hear)
    for sender, number in batches:
        bus._call_all(sender, msgspec.json.encode([number, [["hear", 0, [number]]]]))
    assert heard == batches[:2]


@pytest.mark.parametrize(
    ("before", "meanwhile", "after"),
    [
        (["old"], "DELETE FROM records", ["mine"]),
        (["old"], """UPDATE records SET body = '["theirs"]'""", ["theirs", "mine"]),
        (None, """INSERT INTO records VALUES ('list', 'l', '["theirs"]')""", ["theirs", "mine"]),
    ],
)
async def test_an_update_builds_on_what_happens_to_the_record_meanwhile(cluster, before, meanwhile, after):
    records, statements = (await cluster.add()).engine.records, [meanwhile]
    await records.put("list", "l", before)

    def change(old):
        if statements:
            sql(cluster.url, statements.pop())
        return [*(old or ()), "mine"]

    assert await records.update("list", "l", change) == await records.get("list", "l") == after


async def test_a_write_that_is_overtaken_by_word_of_a_later_one_is_not_the_last_in_memory(cluster, monkeypatch):
    one, two = await cluster.pair()
    remembered = []

    async def reload():
        remembered.append(await one.engine.records.get("sender", "s"))

    async def meanwhile():
        await two.engine.records.put("sender", "s", "barred")
        await until(lambda: "barred" in remembered)

    one.engine.records.watch("sender", reload)
    hold_up_once(monkeypatch, one.engine.records, "_patiently", meanwhile)
    await one.engine.records.put("sender", "s", "approved")
    remembered.append("approved")
    await until(lambda: remembered[-1] == "barred")
