import pytest
import trio

from tests.channels.scene import Scene
from tests.channels.services import IMessage


@pytest.fixture
async def scene(service, world, nursery, tmp_path_factory):
    fake = service()
    if service is IMessage:  # Time must not run away from a process that is still starting.
        trio.lowlevel.current_clock().autojump_threshold = 0.001
        fake.folder = tmp_path_factory.mktemp("mac")
    await fake.start(nursery)
    yield Scene(fake, world.state)
    assert fake.violations == []
