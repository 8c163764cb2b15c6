"""`sessions.json`: what we write to it, and what becomes of edits."""

import codecs
import json
import random
import shutil

import pytest
import trio

from clawtrio.storage.local import disk
from clawtrio.storage.rows import RowQuery
from tests.support.storage_kit import MAIN, NOW, OTHER, State, add, context, outcome, say

THIRD = "agent:main:third"
FOREIGN = {"sessionId": "abc", "updatedAt": NOW - 5000, "provider": "telegram", "odd": [2**70, {}, None, "é\u2028"]}


@pytest.fixture
async def storage(state, virtual_time):
    async with state.open() as storage:
        yield storage


async def opened_in_editor(state):
    await trio.sleep(1)
    return state.read_store()


async def save(state, rows):
    state.write_store(rows)
    await trio.sleep(1)


async def restart(storage, key=MAIN):
    async with storage.claim(key) as claim:
        await claim.restart({})
        return claim.row


async def keys_in(storage):
    return {row.key for row in (await storage.rows(RowQuery())).rows}


async def test_the_file_follows_within_a_second_in_openclaws_form(state, storage, autojump_clock):
    row = await say(storage, "agent:main:slack:channel:c:thread:a/b c", "one", label="é")
    await trio.sleep(1)
    stored = {"sessionId": row.session_id, "updatedAt": row.updated_at, "sessionStartedAt": NOW}
    stored |= {"sessionFile": f"{state.sessions}/{row.session_id}-topic-a%2Fb%20c.jsonl", "label": "é"}
    assert state.store_path.read_text() == json.dumps({row.key: stored}, indent=2, ensure_ascii=False) + "\n"
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in [state.path, *state.path.rglob("*")]}
    assert modes == {(True, 0o700), (False, 0o600)}


async def test_a_store_that_we_only_read_is_left_alone(state):
    state.write_store({MAIN: FOREIGN})
    before = state.store_path.read_bytes()
    for _ in range(2):
        async with state.open() as storage:
            assert (await storage.row(MAIN)).channel == "telegram"
            await context(storage)
    assert state.store_path.read_bytes() == before


async def test_rows_that_we_never_touched_stay_equal(state):
    rows = {f"agent:main:{n}": FOREIGN for n in range(600)}
    rows |= {"_note": "mine", "agent:gone:main": FOREIGN, "agent:main:list": [1, True], "agent::": FOREIGN, "x": None}
    state.write_store(rows)
    async with state.open() as storage:
        assert (await storage.rows(RowQuery(limit=1))).total == 600
        row = await say(storage, MAIN, "one")
    assert list(state.read_store().items()) == [*rows.items(), (MAIN, row.stored)]


async def test_old_field_names_are_mapped_without_loss(state):
    state.write_store(
        {MAIN: {"sessionId": "a", "provider": "x", "room": "r", "lastProvider": "old", "lastChannel": "n"}}
    )
    async with state.open() as storage:
        stored = (await storage.patch(MAIN, {"channel": None})).stored
    assert stored == {
        "sessionId": "a",
        "groupChannel": "r",
        "lastProvider": "old",
        "lastChannel": "n",
        "updatedAt": NOW,
    }


@pytest.mark.parametrize(
    "text",
    [
        codecs.BOM_UTF8 + b'{\r\n\t"agent:main:main": {"sessionId": "a", "label": "x"}\r\n}\r\n\r\n',
        b'\n {"Agent:Main:MAIN ": {"label": "x"}}',
        b'{"main": {"sessionId": "../../x", "label": "x", "updatedAt": "today", "inputTokens": "many"}}',
        b'{"agent:main:main": {"label": "y"}, "agent:main:main": {"label": "x", "subject": "\\ud83d"}}',
        b'{"main": {"label": "y"}, "agent:main:main": {"label": "x", "updatedAt": 1e30, "sessionFile": 7}}',
    ],
)
async def test_rows_as_people_write_them(state, text):
    state.write_store(text)
    async with state.open() as storage:
        row = await say(storage, MAIN, "one")
        assert (row.label, row.input_tokens, await keys_in(storage)) == ("x", 0, {MAIN})
    async with state.open() as storage:
        assert await context(storage) == ["one"]
    assert state.read_store()[MAIN]["sessionId"] == row.session_id


@pytest.mark.parametrize("spell", [" {} ".format, "{}/".format])
async def test_slips_in_an_edit_cost_no_conversation(state, storage, autojump_clock, spell):
    await say(storage, MAIN, "one")
    rows = await opened_in_editor(state)
    rows[MAIN] |= {"sessionId": spell(rows[MAIN]["sessionId"]), "queueCap": "12", "inputTokens": 12.0}
    del rows[MAIN]["sessionFile"]
    await save(state, rows)
    row = await storage.row(MAIN)
    assert (row.queue_cap, row.input_tokens, await context(storage)) == (12, 12, ["one"])


async def test_an_edit_wins_and_is_announced(state, storage, autojump_clock):
    changes = []
    storage.watch_rows(lambda *change: changes.append(change))
    await say(storage, MAIN, "one", label="ours", model="m", inputTokens=5)
    await say(storage, OTHER, "two")
    rows = await opened_in_editor(state)
    del rows[OTHER], rows[MAIN]["model"]
    rows[MAIN] |= {"label": "theirs", "inputTokens": 0, "future": {"a": [1]}}
    async with storage.claim(MAIN) as claim:
        await save(state, rows)
        assert claim.row.stored == rows[MAIN]
    assert changes == [(OTHER, "delete"), (MAIN, "patch")]
    assert await context(storage, OTHER) == []


async def test_a_stale_copy_reverts_nothing_and_its_own_edits_win(state, storage, autojump_clock):
    await say(storage, MAIN, "one", label="a", model="a", subject="a", inputTokens=1)
    rows = await opened_in_editor(state)
    await restart(storage)
    for value in "bc":
        ours = await say(storage, MAIN, value, label=value, model=value, inputTokens=2)
    await say(storage, OTHER, "unseen")
    await trio.sleep(1)
    rows[MAIN] |= {"label": "theirs", "displayName": "new"}
    for _ in range(2):  # Editors save more than once.
        await save(state, rows)
        stored = state.read_store()[MAIN]
        assert stored == ours.stored | {"label": "theirs", "displayName": "new", "updatedAt": stored["updatedAt"]}
        assert await context(storage, OTHER) == ["unseen"]


async def test_a_script_that_sets_updated_at_on_a_stale_copy_reverts_no_reset(state, storage, autojump_clock):
    await say(storage, MAIN, "one")
    rows = await opened_in_editor(state)
    new = await restart(storage)
    await say(storage, OTHER, "unseen")
    rows[MAIN] |= {"label": "theirs", "updatedAt": NOW + 9000}
    await save(state, rows)
    row = await storage.row(MAIN)
    assert (row.session_id, row.label, await keys_in(storage)) == (new.session_id, "theirs", {MAIN, OTHER})


async def test_a_reset_can_be_undone_by_hand(state, storage, autojump_clock):
    old = await say(storage, MAIN, "one")
    await restart(storage)
    rows = await opened_in_editor(state)
    next(state.sessions.glob("*.reset.*")).rename(state.transcript_of(old))
    rows[MAIN] |= {"sessionId": old.session_id, "sessionFile": old.session_file}
    await save(state, rows)
    assert await context(storage) == ["one"]


async def test_times_can_be_set_back_by_hand(state, storage, autojump_clock):
    await say(storage, MAIN, "one", lastInteractionAt=NOW)
    rows = await opened_in_editor(state)
    rows[MAIN] |= dict.fromkeys(["updatedAt", "sessionStartedAt", "lastInteractionAt"], NOW - 10**8)
    await save(state, rows)
    assert (await storage.row(MAIN)).stored == rows[MAIN]


async def test_a_row_that_is_kept_as_unseen_goes_at_the_second_deletion(state, storage, autojump_clock, caplog):
    for key in (MAIN, OTHER, THIRD):
        await storage.patch(key, {})
        await trio.sleep(1)
    await save(state, {MAIN: state.read_store()[MAIN]})
    assert await keys_in(storage) == {MAIN, THIRD}
    assert THIRD in caplog.text
    await save(state, {MAIN: state.read_store()[MAIN]})
    assert await keys_in(storage) == {MAIN}


async def test_a_new_session_among_imported_rows_survives_a_stale_copy(state, storage, autojump_clock):
    await save(state, {MAIN: FOREIGN})
    await say(storage, OTHER, "unseen")
    await trio.sleep(1)
    await save(state, {MAIN: FOREIGN | {"label": "x"}})
    assert await keys_in(storage) == {MAIN, OTHER}
    await save(state, {MAIN: FOREIGN})
    assert await keys_in(storage) == {MAIN}


@pytest.mark.parametrize("is_used_again", [False, True])
async def test_a_stale_copy_brings_back_no_deleted_session(state, storage, autojump_clock, is_used_again):
    await say(storage, MAIN, "one")
    await say(storage, OTHER, "two", label="old")
    rows = await opened_in_editor(state)
    async with storage.claim(OTHER) as claim:
        await claim.delete()
    expected = await storage.patch(OTHER, {}) if is_used_again else None
    await save(state, rows)
    assert await storage.row(OTHER) == expected
    assert (OTHER in state.read_store()) == is_used_again


async def test_a_deletion_by_hand_can_be_undone(state, storage, autojump_clock):
    await say(storage, MAIN, "one")
    await trio.sleep(1)
    await say(storage, OTHER, "two")
    rows = await opened_in_editor(state)
    await save(state, {})
    assert await keys_in(storage) == set()
    await save(state, rows)
    assert await context(storage, OTHER) == ["two"]


@pytest.mark.parametrize("edit", [{}, {MAIN: {"sessionId": "another"}}])
async def test_a_run_whose_row_is_taken_away_ends_without_touching_it(state, storage, autojump_clock, edit):
    async with storage.claim(MAIN) as claim:
        claimed = claim.row.session_id
        await trio.sleep(1)
        await save(state, edit)
        add(claim, "late")
        await claim.commit({"inputTokens": 5}, [outcome("a")])
        assert (claim.row.session_id, claim.row.input_tokens) == (claimed, 5)
    assert (await opened_in_editor(state), await storage.turn("a")) == (edit, outcome("a"))


async def test_what_openclaw_wrote_meanwhile_wins(state):
    for key in (MAIN, OTHER):
        async with state.open() as storage:
            await say(storage, key, "one", inputTokens=5)
    theirs = {MAIN: {"sessionId": "theirs", "updatedAt": NOW + 9000, "inputTokens": 1}, THIRD: FOREIGN}
    state.write_store(theirs)
    async with state.open() as storage:
        assert (await storage.row(MAIN)).stored == theirs[MAIN]
    assert state.read_store() == theirs


async def test_an_edit_that_lands_while_we_write_is_not_overwritten(state, storage, autojump_clock, monkeypatch):
    await storage.patch(MAIN, {})
    rows = await opened_in_editor(state)
    rows[MAIN]["label"] = "theirs"

    def edit_meanwhile(*args, real=disk.write_draft):
        monkeypatch.setattr(disk, "write_draft", real)
        state.write_store(rows)
        return real(*args)

    monkeypatch.setattr(disk, "write_draft", edit_meanwhile)
    await storage.patch(MAIN, {"model": "ours"})
    await trio.sleep(2)
    assert (state.read_store()[MAIN]["label"], state.read_store()[MAIN]["model"]) == ("theirs", "ours")


@pytest.mark.parametrize(
    "text", [b"", b"[]", b"\0\0\0", b'{\n"a": {},\n"b": {', b'{"a": {"b": "\xff"}}', b'{"a":' * 500 + b"1" + b"}" * 500]
)
async def test_a_broken_file_is_set_aside_once_it_has_settled(state, storage, autojump_clock, caplog, text):
    await say(storage, MAIN, "one")
    rows = await opened_in_editor(state)
    await save(state, text)
    assert state.store_path.read_bytes() == text
    await trio.sleep(2)
    [kept] = state.sessions.glob("sessions.json.broken.*")
    assert (kept.read_bytes(), state.read_store()) == (text, rows)
    assert kept.name in caplog.text
    assert ("line 3" in caplog.text) == text.endswith(b"{")


async def test_a_first_start_on_a_broken_file_keeps_its_whole_rows(state):
    state.write_store(json.dumps({MAIN: FOREIGN, OTHER: FOREIGN, THIRD: FOREIGN}).replace("]},", "]},,").encode()[:-9])
    async with state.open() as storage:
        assert await keys_in(storage) == {MAIN, OTHER}
    assert state.read_store() == {MAIN: FOREIGN, OTHER: FOREIGN}


async def test_a_first_start_keeps_the_rows_beside_one_that_is_nested_too_deeply(state):
    state.write_store({MAIN: FOREIGN, OTHER: {**FOREIGN, "deep": json.loads("[" * 150 + "]" * 150)}})
    async with state.open() as storage:
        assert await keys_in(storage) == {MAIN}
    assert "deep" in next(state.sessions.glob("sessions.json.broken.*")).read_text()


async def test_deleting_the_file_begins_every_session_anew_and_keeps_a_copy(state):
    async with state.open() as storage:
        await say(storage, MAIN, "one")
    state.store_path.unlink()
    async with state.open() as storage:
        assert await keys_in(storage) == set()
    shutil.copy(next(state.sessions.glob("sessions.json.deleted.*")), state.store_path)
    async with state.open() as storage:
        assert await context(storage) == ["one"]


async def test_a_file_that_is_gone_for_a_moment_is_not_deleted(state, storage, autojump_clock):
    await say(storage, MAIN, "one")
    rows = await opened_in_editor(state)
    state.store_path.unlink()
    await trio.sleep(0.6)
    assert await keys_in(storage) == {MAIN}
    await save(state, rows)
    assert not list(state.sessions.glob("sessions.json.*"))
    shutil.rmtree(state.sessions)
    await trio.sleep(2)
    assert (await keys_in(storage), await context(storage)) == (set(), [])


async def test_agents_may_share_a_store_and_it_may_be_a_link(state, tmp_path):
    (tmp_path / "real.json").write_text("{}")
    (tmp_path / "all.json").symlink_to("real.json")
    settings = {"agents": {"list": [{"id": "main"}, {"id": "work"}]}, "session": {"store": str(tmp_path / "all.json")}}
    async with state.open(**settings) as storage:
        for key in (MAIN, "agent:work:main"):
            await say(storage, key, key)
        assert [row.key for row in (await storage.rows(RowQuery(agent_id="work"))).rows] == ["agent:work:main"]
    assert list(json.loads((tmp_path / "real.json").read_text())) == [MAIN, "agent:work:main"]


async def test_a_copy_of_the_state_directory_leaves_the_original_alone(state, tmp_path):
    async with state.open() as storage:
        row = await say(storage, MAIN, "one")
    before, copy = state.transcript_of(row).read_bytes(), State(shutil.copytree(state.path, tmp_path / "copy"))
    async with copy.open() as storage:
        await say(storage, MAIN, "two")
        assert await context(storage) == ["one", "two"]
    assert state.transcript_of(row).read_bytes() == before


@pytest.mark.parametrize("seed", range(25))
async def test_saving_any_old_copy_changes_only_what_its_editor_changed(state, storage, autojump_clock, seed):
    chance, copies, names = random.Random(seed), [], [f"agent:main:{n}" for n in range(6)]
    await storage.patch(MAIN, {})
    for step in range(40):
        state.now += chance.choice([0, 1, 1000, -500])
        key, action = chance.choice(names), chance.random()
        if action < 0.5:
            await storage.patch(key, {"inputTokens": step, "model": chance.choice(["a", "b", None])})
        elif action < 0.6:
            await restart(storage, key)
        elif action < 0.7:
            async with storage.claim(key) as claim:
                await claim.delete()
        elif action < 0.85 or not copies:
            copies.append(await opened_in_editor(state))
        else:
            expected = {row.key: row.stored | {"updatedAt": 0} for row in (await storage.rows(RowQuery())).rows}
            rows = chance.choice(copies)
            rows[MAIN]["label"] = expected[MAIN]["label"] = f"edit {step}"
            await save(state, rows)
            assert {key: row | {"updatedAt": 0} for key, row in state.read_store().items()} == expected
