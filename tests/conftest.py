import signal

import pytest
import trio
from trio.testing import MockClock

from tests.support.postgres import database_url, postgres  # noqa: F401 (fixtures)
from tests.support.world import World, run_inline


def run_on_virtual_time(function, clock, instruments):
    return trio.run(function, clock=MockClock(autojump_threshold=0), instruments=instruments)


def pytest_configure():
    """A shell starts a background job with Ctrl-C ignored, and every process of a test would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """pytest-trio uses a clock only if the test itself names it, and `world` should be enough to ask for."""
    for item in items:
        if "world" in item.fixturenames:
            item.add_marker(pytest.mark.trio(run=run_on_virtual_time), append=False)


@pytest.fixture
async def world(real_time_world, monkeypatch):
    monkeypatch.setattr(trio.to_thread, "run_sync", run_inline)
    yield real_time_world
    await real_time_world.stop()


@pytest.fixture
async def real_time_world(tmp_path, nursery):
    """For tests with processes, sockets or threads in them."""
    world = World(tmp_path, nursery)
    yield world
    await world.stop()
