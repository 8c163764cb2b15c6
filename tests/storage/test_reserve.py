"""Outcomes that a full disk refuses, when the process ends before there is room."""

import pytest

from clawtrio.errors import StorageError
from clawtrio.storage.local import turns
from clawtrio.storage.local.offline import read_only_journal
from clawtrio.storage.local.reserve import RESERVE_BYTES
from tests.support.crashing_disk import FullDisk
from tests.support.storage_kit import NOW, message, outcome


async def refuse(storage, *outcomes):
    with FullDisk(), pytest.raises(StorageError):
        await storage.settle(outcomes)


async def pending_at_next_start(state):
    async with state.open() as storage:
        return [each.run_id for each in await storage.pending()]


async def test_they_stand_at_the_next_start_however_often_they_were_tried(state):
    long = outcome("a", status="failed", text="x" * (RESERVE_BYTES // 2))
    async with state.open() as storage:
        for run_id in "abc":
            await storage.accept(message(run_id))
        for _ in range(3):
            await refuse(storage, long)
        await refuse(storage, long, outcome("b", status="aborted"))
    async with state.open() as storage:
        assert [await storage.turn(run_id) for run_id in "abc"] == [long, outcome("b", status="aborted"), message("c")]
    assert (state.path / "clawtrio/outcomes.reserve").read_bytes() == bytes(RESERVE_BYTES)


async def test_they_stand_without_a_gateway_and_after_a_start_that_found_no_room(state):
    async with state.open() as storage:
        for run_id in "ab":
            await storage.accept(message(run_id))
        await refuse(storage, outcome("a"))
    with FullDisk(), pytest.raises(StorageError):
        await pending_at_next_start(state)
    with read_only_journal(state.config()) as journal:
        assert (turns.find(journal, "a"), turns.pending(journal)) == (outcome("a"), [message("b")])
    assert await pending_at_next_start(state) == ["b"]


async def test_the_room_is_used_again_once_the_journal_has_them(state):
    first, second = (outcome(run_id, text="x" * (RESERVE_BYTES * 2 // 3)) for run_id in "ab")
    async with state.open() as storage:
        for run_id in "ab":
            await storage.accept(message(run_id))
        await refuse(storage, first)
        await storage.settle([first])
        await refuse(storage, second)
    assert await pending_at_next_start(state) == []


async def test_one_that_does_not_fit_keeps_no_other_out(state):
    async with state.open() as storage:
        for run_id in "ab":
            await storage.accept(message(run_id))
        await refuse(storage, outcome("a", text="x" * RESERVE_BYTES), outcome("b"))
    assert await pending_at_next_start(state) == ["a"]


async def test_an_old_line_does_not_end_a_later_message_with_the_same_run_id(state):
    async with state.open() as storage:
        await refuse(storage, outcome("a", ended_at=NOW - 1))
        await storage.accept(message("a"))
    assert await pending_at_next_start(state) == ["a"]


@pytest.mark.parametrize("content", [b"", b"\xff{\n[1]\n"])
async def test_a_damaged_reserve_is_made_again(state, content):
    await pending_at_next_start(state)
    (reserve := state.path / "clawtrio/outcomes.reserve").write_bytes(content)
    await pending_at_next_start(state)
    assert reserve.read_bytes() == bytes(RESERVE_BYTES)
