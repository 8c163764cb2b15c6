"""A crash, and then a failure, at every step of each kind of write. Time stands still: no upkeep runs."""

import json
from contextlib import suppress
from itertools import count

import pytest
import trio

from clawtrio.errors import StorageError
from tests.support.crashing_disk import CrashingDisk, FailingDisk
from tests.support.storage_kit import MAIN, OTHER, add, context, message, outcome, say

VERSION_1 = (
    b'{"type":"session","id":"old","timestamp":"2025-01-01T00:00:00.000Z","cwd":"."}\n'
    b'{"type":"message","timestamp":"2025-01-01T00:00:00.000Z","message":{"role":"user","content":"one"}}\n'
    b'{"type":"message","timestamp":"2025-01-01T00:00:00.000Z","message":{"role":"user","content":"two"}}\n'
)


async def crash_two_turns(state):
    done = []
    with CrashingDisk(state.path, note=lambda: list(done)) as crashing:
        async with state.open() as storage:
            for run_id in "ab":
                await storage.accept(message(run_id))
                done.append(run_id)
                async with storage.claim(MAIN) as claim:
                    add(claim, run_id)
                    await claim.commit({"label": run_id}, [outcome(run_id)])
                done.append(run_id.upper())
    for crash in crashing.crashes():
        async with state.open() as storage:
            said = await context(storage)
            assert said == ["a", "b"][: len(said)], crash
            ended = [found.run_id for found in await storage.outcomes(MAIN, 5)][::-1]
            known = ended + [found.run_id for found in await storage.pending()]
            assert {run_id for run_id in crash.note if run_id.islower()} <= set(known), crash
            assert {run_id.lower() for run_id in crash.note if run_id.isupper()} <= set(ended) <= set(said), crash
            assert (await storage.row(MAIN)).label == (ended[-1] if ended else None), crash
            row = await say(storage, MAIN, "after")
            assert [found.message["content"] for found in (await storage.history(row, 5)).rows] == [*said, "after"]
            assert list(state.sessions.glob("*.jsonl")) == [state.transcript_of(row)], crash


async def test_a_crash_in_a_turn_loses_nothing_acknowledged(state, mock_clock):
    await crash_two_turns(state)


@pytest.mark.parametrize("step", ["sync", "sync_folder"])
async def test_the_crashes_would_show_a_missing_sync(state, mock_clock, monkeypatch, step):
    monkeypatch.setattr(
        CrashingDisk,
        "around",
        lambda self, name, *rest, real=CrashingDisk.around: name == step or real(self, name, *rest),
    )
    with pytest.raises(AssertionError):
        await crash_two_turns(state)


@pytest.mark.parametrize("action", ["restart", "delete"])
async def test_a_crash_in_a_reset_leaves_the_old_session_or_a_new_one_and_the_transcript(state, mock_clock, action):
    async with state.open() as storage:
        old = await say(storage, MAIN, "one")
    original, done = state.transcript_of(old).read_bytes(), []
    with CrashingDisk(state.path, note=lambda: bool(done)) as crashing:
        async with state.open() as storage, storage.claim(MAIN) as claim:
            await (claim.restart({}) if action == "restart" else claim.delete())
            done.append(True)
    for crash in crashing.crashes():
        async with state.open() as storage:
            said = await context(storage)
            is_old = (await storage.row(MAIN)).session_id == old.session_id
        assert said == (["one"] if is_old else []), crash
        [kept] = state.sessions.glob(f"{old.session_id}.*")
        assert kept.read_bytes() == original, crash
        assert not crash.note or (not is_old and kept.suffix != ".jsonl"), crash


async def test_a_crash_in_an_upgrade_keeps_the_conversation_and_the_original(state, mock_clock):
    state.write_store({MAIN: {"sessionId": "old"}})
    (state.sessions / "old.jsonl").write_bytes(VERSION_1)
    with CrashingDisk(state.path) as crashing:
        async with state.open() as storage:
            await context(storage)
    for crash in crashing.crashes():
        async with state.open() as storage:
            assert await context(storage) == ["one", "two"], crash
        assert VERSION_1 in [path.read_bytes() for path in state.sessions.glob("old.jsonl.bak.*Z")], crash
        assert json.loads((state.sessions / "old.jsonl").read_bytes().splitlines()[0])["version"] == 3, crash


async def test_a_crash_in_a_store_rewrite_leaves_a_whole_file_that_is_taken_for_no_edit(state, mock_clock, monkeypatch):
    async with state.open() as storage:
        await storage.patch(MAIN, {"label": "old"})
    async with state.open() as storage:
        await storage.patch(MAIN, {"label": "new"})
        await storage.patch(OTHER, {})
        crashing = CrashingDisk(state.path).__enter__()
    crashing.__exit__()
    monkeypatch.delattr("clawtrio.storage.local.edits.split")
    labels = set()
    for crash in crashing.crashes():
        labels.add(state.read_store()[MAIN]["label"])
        async with state.open():
            pass
        assert (state.read_store()[MAIN]["label"], list(state.read_store())) == ("new", [MAIN, OTHER]), crash
        assert list(state.sessions.iterdir()) == [state.store_path], crash
    assert labels == {"old", "new"}


@pytest.mark.parametrize("failures", [1, 2, 100])
@pytest.mark.parametrize("before", [[], ["one"]], ids=["new", "existing"])
async def test_after_a_failed_commit_the_next_writes_each_entry_once(state, mock_clock, before, failures):
    async with state.open() as storage:
        for passing in count():
            await say(storage, key := f"agent:main:{passing}", *before)
            async with storage.claim(key) as claim:
                add(claim, "two")
                add(claim, "three")
                with FailingDisk(passing, failures) as failing, suppress(StorageError):
                    await claim.commit({"label": "x"}, [outcome(key)])
                    assert not failing.failed
                assert (await storage.turn(key) is None) == bool(failing.failed)
                add(claim, "four")
                await claim.commit()
            _, *entries = map(json.loads, state.transcript_of(claim.row).read_bytes().splitlines())
            assert [entry["message"]["content"] for entry in entries] == [*before, "two", "three", "four"]
            if not failing.failed:
                break
    assert passing >= 3


async def test_a_message_that_could_not_be_stored_is_not_held(state, mock_clock):
    async with state.open() as storage:
        with FailingDisk(), pytest.raises(StorageError, match="disk is full"):
            await storage.accept(message("a"))
        assert await storage.turn("a") is None
        assert await storage.accept(message("a")) is None


async def test_a_store_that_could_not_be_rewritten_catches_up(state, mock_clock):
    for passing in count():
        async with state.open() as storage:
            await storage.patch(MAIN, {"label": str(passing)})
            failing = FailingDisk(passing, 1000).__enter__()
        failing.__exit__()
        async with state.open():
            pass
        assert state.read_store()[MAIN]["label"] == str(passing)
        if not failing.failed:
            break


async def test_a_warm_turn_is_three_syncs_in_three_thread_hops(state, mock_clock, monkeypatch):
    hops, real = [], trio.to_thread.run_sync
    async with state.open() as storage:
        await say(storage, MAIN, "one")
        with monkeypatch.context() as patches, FailingDisk(count=0) as watched:
            patches.setattr(trio.to_thread, "run_sync", lambda *args: hops.append(args) or real(*args))
            await storage.row(MAIN)
            await storage.accept(message("a"))
            await say(storage, MAIN, "two", inputTokens=1)
    assert (watched.steps, len(hops)) == (["commit", "write", "sync", "commit"], 3)
