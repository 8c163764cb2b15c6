"""What every implementation of `Storage` must do. Another joins by adding itself to the `reopen` fixture."""

from pathlib import Path

import msgspec
import pytest
import trio
import trio.testing

from clawtrio.envelope import Attachment, Inbound, Outgoing, Route
from clawtrio.errors import InvalidRequest
from clawtrio.storage.rows import RowQuery
from tests.support.storage_kit import MAIN, NOW, OTHER, add, context, message, outcome, say, texts


@pytest.fixture(params=["local", "postgres"])
def reopen(state, request):
    """Opens the same storage each time, for the agents `main` and `work`."""
    own = {"database": {"url": request.getfixturevalue("database_url")}} if request.param == "postgres" else {}
    return lambda: state.open(agents={"list": [{"id": "main"}, {"id": "work"}]}, clawtrio=own)


@pytest.fixture
async def storage(reopen):
    async with reopen() as storage:
        yield storage


def reply(reply_id):
    return Outgoing(id=reply_id, session_key=MAIN, route=Route(channel="telegram", to="Ab/Cd"), text="hi")


def keys_of(page):
    return [row.key for row in page.rows]


async def test_a_run_id_is_accepted_once_and_ends_once(reopen):
    async with reopen() as storage:
        assert await storage.accept(message("a")) is None
        assert await storage.accept(message("a", text="again")) == message("a")
        await storage.settle([outcome("a", text="first")])
        await storage.settle([outcome("a", text="second")])
    async with reopen() as storage:
        assert await storage.accept(message("a")) == await storage.turn("a") == outcome("a", text="first")
        assert await storage.pending() == []
        assert await storage.turn("b") is None


async def test_pending_messages_keep_their_order_and_their_content(reopen):
    image = Attachment(data=bytes(range(256)), mime_type="image/png")
    resumed = Inbound(run_id="z", session_key=MAIN, text="x", accepted_at=NOW, images=(image,), resumes=1)
    async with reopen() as storage:
        for run_id in "zma":
            await storage.accept(message(run_id))
        await storage.amend(resumed)
        await storage.amend(message("never accepted"))
    async with reopen() as storage:
        assert await storage.pending() == [resumed, message("m"), message("a")]


async def test_half_a_surrogate_pair_is_stored_as_a_replacement(storage):
    await storage.accept(message("a\ud83d", text="cut \ud83d"))
    assert (await storage.turn("a\ud83d")).text == "cut \ufffd"
    assert (await storage.patch(MAIN, {"label": "cut \ud83d"})).label == "cut \ufffd"
    assert keys_of(await storage.rows(RowQuery(search="cut \ud83d"))) == [MAIN]


async def test_outcomes_are_listed_the_latest_first(storage):
    await storage.settle([outcome("a"), outcome("b", OTHER), outcome("c")])
    assert [found.run_id for found in await storage.outcomes(None, 2)] == ["c", "b"]
    assert [found.run_id for found in await storage.outcomes(MAIN, 5)] == ["c", "a"]


async def test_replies_stay_in_the_outbox_until_delivered(reopen):
    async with reopen() as storage:
        await storage.settle([], [reply("z"), reply("m"), reply("a"), reply("z")])
        await storage.delivered("m")
    async with reopen() as storage:
        assert await storage.outbox() == [reply("z"), reply("a")]


async def test_records(reopen):
    async with reopen() as storage:
        for kind, record_id, value in [("a", "1", {"n": 1}), ("a", "2", 0), ("a", "3", 3), ("b", "1", Route(to="x"))]:
            await storage.records.put(kind, record_id, value)
        await storage.records.put("a", "3", None)
        for bad in (object(), msgspec.Raw(b"{")):
            with pytest.raises(InvalidRequest):
                await storage.records.put("a", "4", bad)
            with pytest.raises(InvalidRequest):
                await storage.patch(MAIN, {"odd": bad})
    async with reopen() as storage:
        assert await storage.records.all("a") == {"1": {"n": 1}, "2": 0}
        assert await storage.records.get("b", "1") == {"to": "x"}
        assert await storage.records.get("b", "2") is None


async def test_updates_of_a_record_do_not_overwrite_each_other(storage):
    async with trio.open_nursery() as nursery:
        for _ in range(10):
            nursery.start_soon(storage.records.update, "a", "n\0", lambda n: (n or 0) + 1)
    assert await storage.records.all("a") == {"n\0": 10}


async def test_a_nul_is_text_like_any_other(storage):
    await storage.accept(message("a", text="x\0y"))
    row = await say(storage, MAIN, "x\0y", label="x\0y")
    await storage.settle([outcome("b", text="x\0y")])
    assert [(await storage.turn(run_id)).text for run_id in "ab"] == ["x\0y"] * 2
    assert ((await storage.rows(RowQuery(search="x\0y"))).rows, await storage.turn("\0")) == ([row], None)


async def test_a_transcript_can_be_read_as_bytes_and_as_a_file(storage):
    row = await say(storage, MAIN, "one", "x" * 1_500_000)
    for text in ("two", "three"):
        row = await say(storage, MAIN, text)
        whole = await storage.read(row, lambda source: source.read(0, source.size))
        assert Path((await storage.transcripts_of(row))[row.session_id]).read_bytes() == whole
    assert await storage.read(row, lambda source: source.read(262_000, 300)) == whole[262_000:262_300]
    assert whole.count(b"\n") == 5


async def test_a_commit_stores_entries_row_outcome_and_reply(reopen):
    async with reopen() as storage:
        await storage.accept(message("a"))
        async with storage.claim(MAIN, {"chatType": "direct"}) as claim:
            add(claim, "one")
            assert (len(claim.unsaved), texts(claim.branch)) == (1, ["one"])
            await claim.commit({"inputTokens": 7}, [outcome("a")], [reply("r")])
            assert (len(claim.unsaved), claim.row.input_tokens) == (0, 7)
    async with reopen() as storage:
        async with storage.claim(MAIN, {"chatType": "group"}) as claim:
            assert (claim.row.chat_type, claim.row.input_tokens, claim.row.session_started_at) == ("direct", 7, NOW)
            assert texts(claim.branch) == ["one"]
        assert (await storage.pending(), await storage.outbox()) == ([], [reply("r")])


async def test_what_was_not_committed_is_discarded(storage):
    await say(storage, MAIN, "one")
    async with storage.claim(MAIN) as claim:
        add(claim, "lost")
        assert len((await storage.history(claim.row, 10)).rows) == 1
    assert await context(storage) == ["one"]


async def test_a_write_in_a_cancelled_scope_still_ends(storage):
    async with storage.claim(MAIN) as claim:
        add(claim, "one")
        with trio.CancelScope() as scope:
            scope.cancel()
            await claim.commit({"label": "kept"})
    assert (await context(storage), (await storage.row(MAIN)).label) == (["one"], "kept")


async def test_commits_that_overlap_write_each_entry_once(storage):
    async with storage.claim(MAIN) as claim, trio.open_nursery() as nursery:
        for n in range(10):
            add(claim, str(n))
            nursery.start_soon(claim.commit)
            await trio.lowlevel.checkpoint()
    page = await storage.history(claim.row, 50)
    assert [row.message["content"] for row in page.rows] == [str(n) for n in range(10)]


async def test_claims_are_served_in_order_and_a_cancelled_one_leaves_the_line(storage):
    async def wait_and_say(text, scope):
        with scope:
            await say(storage, MAIN, text)

    scopes = [trio.CancelScope() for _ in range(4)]
    async with trio.open_nursery() as nursery, storage.claim(MAIN):
        for n, scope in enumerate(scopes):
            nursery.start_soon(wait_and_say, str(n), scope)
            await trio.testing.wait_all_tasks_blocked()
        scopes[1].cancel()
    assert await context(storage) == ["0", "2", "3"]


async def test_first_messages_at_one_instant_make_one_session(storage):
    async with trio.open_nursery() as nursery:
        for n in range(5):
            nursery.start_soon(say, storage, MAIN, str(n))
            nursery.start_soon(storage.patch, MAIN, {f"field{n}": n})
    assert sorted(await context(storage)) == list("01234")
    assert {f"field{n}" for n in range(5)} < (await storage.row(MAIN)).stored.keys()


async def test_two_keys_of_one_transcript_wait_for_each_other_and_outlive_each_other(storage):
    row = await say(storage, MAIN, "one")
    await storage.patch(OTHER, {"sessionId": row.session_id})
    async with trio.open_nursery() as nursery, storage.claim(MAIN) as claim:
        nursery.start_soon(say, storage, OTHER, "three")
        await trio.testing.wait_all_tasks_blocked()
        add(claim, "two")
        await claim.commit()
    async with storage.claim(OTHER) as claim:
        assert await claim.delete() == []
    assert await context(storage) == ["one", "two", "three"]


async def test_a_patch_reaches_a_claim_and_survives_its_commit(storage):
    async with storage.claim(MAIN, {"label": "old", "model": "m"}) as claim:
        await storage.patch(MAIN, {"label": "new", "model": None})
        assert (claim.row.label, claim.row.model) == ("new", None)
        await claim.commit({"inputTokens": 1})
    assert (await storage.row(MAIN)).label == "new"
    assert "model" not in (await storage.row(MAIN)).stored


async def test_updated_at_rises_though_the_clock_stands_still(storage):
    times = [(await storage.patch(key, {})).updated_at for key in (MAIN, OTHER, MAIN, "agent:work:x", MAIN)]
    assert times == sorted(set(times))


async def test_a_restart_begins_a_new_session(reopen):
    async with reopen() as storage:
        old = await say(storage, MAIN, "one", label="gone", inputTokens=5)
        async with storage.claim(MAIN) as claim:
            await claim.restart({"displayName": "kept", "sessionId": old.session_id, "sessionFile": old.session_file})
            assert claim.row.session_id != old.session_id
            assert (claim.row.label, claim.row.input_tokens, claim.row.display_name) == (None, 0, "kept")
            assert texts(claim.branch) == []
            add(claim, "two")
            await claim.commit()
    async with reopen() as storage:
        assert await context(storage) == ["two"]


async def test_a_deleted_session_is_gone_though_its_claim_goes_on(storage):
    await say(storage, MAIN, "one")
    async with storage.claim(MAIN) as claim:
        await claim.delete()
        await claim.commit({"label": "late"}, [outcome("a")])
    assert (await storage.row(MAIN), (await storage.rows(RowQuery())).total) == (None, 0)
    assert await storage.turn("a") == outcome("a")
    assert await context(storage) == []


async def test_a_move_is_stored_with_the_next_entry(reopen):
    async with reopen() as storage:
        async with storage.claim(MAIN) as claim:
            first = add(claim, "one")
            add(claim, "two")
            await claim.commit()
            with pytest.raises(InvalidRequest):
                await claim.branch_at("nowhere")
            claim.move_to(await claim.branch_at(first))
        assert await context(storage) == ["one", "two"]
        async with storage.claim(MAIN) as claim:
            claim.move_to(await claim.branch_at(first))
            add(claim, "instead")
            await claim.commit()
    async with reopen() as storage:
        assert await context(storage) == ["one", "instead"]
        assert [point.entry_id for point in await storage.tree(claim.row, 5)] == [first]


async def test_a_fork_takes_the_context_and_then_goes_its_own_way(storage):
    parent = await say(storage, MAIN, "one", "two")
    first = (await storage.history(parent, 5)).rows[0].entry_id
    async with storage.claim("agent:work:fork") as claim:
        await claim.adopt(parent, first)
        assert texts(claim.branch) == ["one"]
        with pytest.raises(InvalidRequest):
            await claim.adopt(parent, None)
    await say(storage, "agent:work:fork", "own")
    assert (await context(storage, "agent:work:fork"), await context(storage)) == (["one", "own"], ["one", "two"])


async def test_history_comes_in_pages(storage):
    assert (await storage.history(await storage.patch(MAIN, {}), 5)).rows == []
    row = await say(storage, MAIN, "one", "two", "three")
    latest = await storage.history(row, 2)
    earlier = await storage.history(row, 2, latest.before)
    assert [found.message["content"] for found in earlier.rows + latest.rows] == ["one", "two", "three"]
    assert earlier.before is None


SIGNAL, THREAD, WORK = "agent:main:signal:group:AbC", f"{MAIN}:thread:1", "agent:work:main"


@pytest.mark.parametrize(
    ("query", "expected", "total"),
    [
        ({}, [MAIN, "global", WORK, THREAD, SIGNAL], 5),
        ({"limit": 2}, [MAIN, "global"], 5),
        ({"limit": 2, "offset": 4}, [SIGNAL], 5),
        ({"limit": 0}, [], 5),
        ({"offset": 10**30}, [], 5),
        ({"agent_id": "work"}, [WORK], 1),
        ({"agent_id": "main", "limit": 2}, [MAIN, "global"], 4),
        ({"agent_id": "nobody"}, [], 0),
        ({"search": MAIN, "limit": 1}, [MAIN], 2),
        ({"search": SIGNAL.lower()}, [SIGNAL], 1),
        ({"search": "ÇİÇEK"}, [WORK], 1),
        ({"search": "ID-OF"}, [THREAD], 1),
        ({"search": "%"}, [], 0),
        ({"updated_since": NOW + 500, "limit": 1}, [MAIN], 1),
    ],
)
async def test_pages_of_rows(state, storage, query, expected, total):
    fields = {SIGNAL: {}, THREAD: {"sessionId": "id-of-it"}, MAIN: {}, WORK: {"label": "çİçek"}, "global": {}}
    for key, changes in fields.items():
        await storage.patch(key, changes)
    for key in fields:
        await storage.patch(key, {})
    state.now += 1000
    await storage.patch(MAIN, {})
    page = await storage.rows(RowQuery(**query))
    assert (keys_of(page), page.total) == (expected, total)


@pytest.mark.parametrize("key", ["agent:nobody:main", "Main", "agent:../..:x", "agent:x", "\ud83d", ""])
async def test_a_key_that_leads_nowhere_is_refused(storage, key):
    assert await storage.row(key) is None
    with pytest.raises(InvalidRequest):
        await storage.patch(key, {})
    with pytest.raises(InvalidRequest):
        await context(storage, key)


async def test_one_bad_write_does_not_fail_the_others(storage):
    async def patch_badly():
        with pytest.raises(InvalidRequest):
            await storage.patch(OTHER, {"sessionId": "../../x"})

    async with trio.open_nursery() as nursery:
        for n in range(20):
            nursery.start_soon(storage.accept, message(str(n)))
            nursery.start_soon(patch_badly)
    assert (len(await storage.pending()), await storage.row(OTHER)) == (20, None)


async def test_an_error_of_the_caller_comes_out_as_it_is(reopen):
    with pytest.raises(KeyError):
        async with reopen():
            raise KeyError
