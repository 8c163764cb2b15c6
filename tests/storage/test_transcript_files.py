"""Transcripts that are damaged, changed from outside, or not where they should be."""

import json
import os
from pathlib import Path

import pytest

from clawtrio.storage.local.paths import transcript_name
from tests.support.storage_kit import MAIN, NOW, OTHER, add, context, message, say

HEADER = b'{"type":"session","version":3,"id":"abc","timestamp":"2027-01-01T00:00:00.000Z","cwd":"."}\n'


def line(text, parent=None):
    entry = {"type": "message", "id": text, "parentId": parent, "message": {"role": "user", "content": text}}
    return json.dumps(entry).encode() + b"\n"


def seed(state, data, **fields):
    state.write_store({MAIN: {"sessionId": "abc", "updatedAt": NOW - 5000} | fields})
    (path := state.sessions / "abc.jsonl").write_bytes(data)
    return path


@pytest.mark.parametrize(
    ("data", "kept", "is_rewritten"),
    [
        (b"", [], False),
        (HEADER + line("one") + b'{"type":"message","id":"x","message":{"content":"\xc5', ["one"], False),
        (HEADER + line("one")[:-1], ["one"], False),
        (HEADER + line("one") + b"\0" * 100, ["one"], False),
        (HEADER.replace(b":3", b":2") + line("one"), ["one"], True),
        (HEADER[:20] + b"\n" + line("one"), ["one"], True),
        (HEADER[:20], [], True),
    ],
)
async def test_a_conversation_goes_on_in_a_damaged_or_old_file(state, data, kept, is_rewritten):
    path = seed(state, data)
    for text in ("two", "three"):
        async with state.open() as storage:
            await say(storage, MAIN, text)
    async with state.open() as storage:
        assert await context(storage) == [*kept, "two", "three"]
    assert [backup.read_bytes() for backup in state.sessions.glob("abc.jsonl.bak.*")] == [data] * is_rewritten
    assert is_rewritten or path.read_bytes().startswith(data)


@pytest.mark.parametrize(("slip", "kept"), [(b"}}", ["one", "two", "three"]), (b",}}", ["one", "three"])])
async def test_a_message_that_a_hand_edit_has_broken_is_reported(state, caplog, slip, kept):
    seed(state, HEADER + line("one") + line("two", "one").replace(b"}}", slip) + line("three", "two"))
    async with state.open() as storage:
        assert await context(storage) == kept
    assert ("left out of the context: 1" in caplog.text) == ("two" not in kept)


def replace(path):
    path.with_name("new").write_bytes(HEADER + line("uno"))
    path.with_name("new").replace(path)


OUTSIDE_CHANGES = [
    (Path.unlink, []),
    (replace, ["uno"]),
    (lambda path: path.write_bytes(path.read_bytes() + line("more", "one")), ["one", "more"]),
]


@pytest.mark.parametrize("is_accepted", [False, True])
@pytest.mark.parametrize(("change", "expected"), OUTSIDE_CHANGES)
async def test_a_change_from_outside_between_turns_is_seen(state, change, expected, is_accepted):
    path = seed(state, HEADER + line("one"))
    async with state.open() as storage:
        await storage.accept(message("a"))
        assert await context(storage) == ["one"]
        change(path)
        if is_accepted:
            await storage.accept(message("b"))
        await say(storage, MAIN, "two")
        assert await context(storage) == [*expected, "two"]


async def test_an_edit_in_place_that_keeps_the_size_is_seen(state):
    async with state.open() as storage:
        path = state.transcript_of(await say(storage, MAIN, "secret"))
        path.write_bytes(path.read_bytes().replace(b"secret", b"xxxxxx"))
        os.utime(path, (0, path.stat().st_mtime + 1))
        assert await context(storage) == ["xxxxxx"]


@pytest.mark.parametrize("change", [change for change, _ in OUTSIDE_CHANGES])
async def test_after_a_change_during_a_turn_the_file_is_what_counts(state, change):
    path = seed(state, HEADER + line("one"))
    async with state.open() as storage:
        async with storage.claim(MAIN) as claim:
            add(claim, "before")
            await claim.commit()
            change(path)
            add(claim, "two")
            await claim.commit()
        running = await context(storage)
    async with state.open() as storage:
        assert await context(storage) == running
    assert (running[-1], json.loads(path.read_bytes().splitlines()[0])["type"]) == ("two", "session")


async def test_the_start_of_a_session_comes_from_its_header_if_the_row_lacks_it(state):
    seed(state, HEADER)
    async with state.open() as storage, storage.claim(MAIN) as claim:
        assert (claim.row.session_started_at, claim.row.updated_at) == (1798761600000, NOW - 5000)
        await claim.commit({"label": "x"})
    assert state.read_store()[MAIN]["sessionStartedAt"] == 1798761600000


@pytest.mark.parametrize(
    ("session_file", "name"),
    [
        ("x-topic-1.jsonl", "x-topic-1.jsonl"),
        ("./sub/x.jsonl", "sub/x.jsonl"),
        ("/state/sessions/sub/x.jsonl", "sub/x.jsonl"),
        ("/state/sessions/../x.jsonl", "x.jsonl"),
        ("/elsewhere/x.jsonl", "x.jsonl"),
        ("~/.openclaw/x.jsonl", "x.jsonl"),
        ("C:\\Users\\me\\x.jsonl", "x.jsonl"),
        *[(bad, "abc.jsonl") for bad in ("../x.jsonl", "a/../../x.jsonl", "sessions.json", "", "x\0.jsonl", 5)],
        ("x" * 300 + ".jsonl", "abc.jsonl"),
    ],
)
def test_the_name_of_a_transcript(session_file, name):
    assert transcript_name(Path("/state/sessions"), {"sessionId": "abc", "sessionFile": session_file}) == name


@pytest.mark.parametrize(
    "session_file", ["abc.jsonl", "link.jsonl", "folder/secret.jsonl", "pipe.jsonl", "sessions.json/x.jsonl"]
)
async def test_no_link_leads_outside(state, tmp_path, session_file):
    (secret := tmp_path / "secret.jsonl").write_bytes(HEADER + line("secret"))
    seed(state, b"", sessionFile=session_file).unlink()
    for name, target in [("abc.jsonl", secret), ("link.jsonl", secret), ("folder", tmp_path)]:
        (state.sessions / name).symlink_to(target)
    os.mkfifo(state.sessions / "pipe.jsonl")
    async with state.open() as storage:
        assert (await storage.history(await storage.row(MAIN), 5)).rows == []
        await say(storage, MAIN, "one")
    async with state.open() as storage, storage.claim(MAIN) as claim:
        assert len(claim.branch.items) == 1
        await claim.delete()
    assert secret.read_bytes() == HEADER + line("secret")


async def test_a_link_within_the_folder_is_followed(state):
    seed(state, HEADER + line("one"), sessionFile="link.jsonl")
    (state.sessions / "link.jsonl").symlink_to("abc.jsonl")
    async with state.open() as storage:
        await say(storage, MAIN, "two")
    assert b"two" in (state.sessions / "abc.jsonl").read_bytes()


async def test_a_long_thread_id_still_makes_a_name_that_can_be_archived(state):
    async with state.open() as storage:
        row = await say(storage, key := f"{MAIN}:thread:{'é' * 400}", "one")
        async with storage.claim(key) as claim:
            [archive] = await claim.delete()
    assert archive.name == f"{Path(row.session_file).name}.deleted.2027-01-15T08-00-00.000Z"


async def test_branches_are_cached_within_a_bound_and_no_file_stays_open(state, mock_clock):
    async def branch_of(key):
        async with storage.claim(key) as claim:
            return claim.branch

    async with state.open(clawtrio={"contextCacheMb": 0.1}) as storage:
        await say(storage, MAIN, "x" * 60_000)
        first = await branch_of(MAIN)
        assert await branch_of(MAIN) is first
        await say(storage, OTHER, "y" * 60_000)
        again = await branch_of(MAIN)
        assert (again is first, again == first) == (False, True)
        descriptors = len(list(Path("/dev/fd").iterdir()))
        for n in range(20):
            await say(storage, f"agent:main:{n}", "one")
        assert len(list(Path("/dev/fd").iterdir())) <= descriptors + 3  # The journal's readers open when first used.


async def test_usage_is_summed_from_the_transcript(state):
    said = {"role": "assistant", "content": [], "usage": {"input": 7, "output": 2}}
    seed(state, HEADER + (json.dumps({"type": "message", "id": "a", "message": said}).encode() + b"\n") * 2)
    async with state.open() as storage:
        assert (await storage.usage(await storage.row(MAIN))).input == 14
        assert (await storage.usage(await storage.patch(OTHER, {}))).input == 0
