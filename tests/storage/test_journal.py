"""Group commit, and the size of the log."""

import signal
import threading

import pytest
import trio
import trio.testing

from clawtrio.storage.local.journal import Journal
from tests.support.crashing_disk import FailingDisk
from tests.support.storage_kit import message


async def test_writes_that_arrive_together_share_a_commit(state, mock_clock):
    async with state.open() as storage:
        with FailingDisk(count=0) as watched:
            async with trio.open_nursery() as nursery:
                for n in range(100):
                    nursery.start_soon(storage.accept, message(str(n)))
        assert (watched.steps, len(await storage.pending())) == (["commit", "commit"], 100)


async def test_the_log_starts_over_in_the_background(state, autojump_clock, virtual_time):
    sizes = []
    async with state.open() as storage:
        for burst in range(3):
            for n in range(80):
                await storage.accept(message(f"{burst}-{n}"))
            sizes.append(state.journal_path.with_name("journal.sqlite-wal").stat().st_size)
            await trio.sleep(1)
    assert sizes[-1] < 1.5 * sizes[0]


def test_ctrl_c_in_a_waiting_write_does_not_stop_later_ones(tmp_path):
    trio.run(interrupt_a_write, tmp_path)  # Only the main task is sent the interrupt.


async def interrupt_a_write(tmp_path):
    journal, go_on = Journal(tmp_path / "journal.sqlite", lambda: 0, lambda db: None), threading.Event()

    async def press_ctrl_c():
        await trio.testing.wait_all_tasks_blocked()
        trio.lowlevel.enable_ki_protection(lambda: signal.raise_signal(signal.SIGINT))()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(journal.write, lambda db: go_on.wait(10))
        await trio.testing.wait_all_tasks_blocked()
        nursery.start_soon(press_ctrl_c)
        with pytest.raises(KeyboardInterrupt):
            await journal.write(lambda db: None)
        go_on.set()
    assert await journal.write(lambda db: "done") == "done"
    await journal.close()
