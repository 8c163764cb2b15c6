import pytest

from tests.support.background import BackgroundWorld


@pytest.fixture
async def real_time_world(tmp_path, nursery):
    """Here `world` has cron, heartbeats and subagents."""
    world = BackgroundWorld(tmp_path, nursery)
    yield world
    await world.stop()
