import pytest
import trio

from tests.runtimes.stage import Stage


@pytest.fixture
async def stage(real_time_world, tmp_path):
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    async with listener:
        stage = Stage(real_time_world, listener, tmp_path)
        yield stage
        await real_time_world.stop()
        for puppet in stage.puppets:
            assert puppet.is_gone
            await puppet.stream.aclose()
