import pytest
import trio

from tests.support.storage_kit import State


@pytest.fixture
def state(tmp_path):
    return State(tmp_path / "state")


@pytest.fixture
def virtual_time(autojump_clock, monkeypatch):
    """Disk work takes no time, so after `trio.sleep(1)` the background tasks have done a second's work."""

    async def run_here(work, *args, **_):
        await trio.lowlevel.checkpoint()
        return work(*args)

    monkeypatch.setattr(trio.to_thread, "run_sync", run_here)
