import logging

import pytest
import trio

from tests.support.gateway import open_served


@pytest.fixture
async def serve(tmp_path, nursery, caplog):
    """Starts a gateway for the rest of the test, and fails the test if it logs an unexpected exception."""

    async def hold(arguments, options, task_status):
        async with open_served(tmp_path, *arguments, **options) as served:
            task_status.started(served)
            await trio.sleep_forever()

    async def start(*arguments, **options):
        return await nursery.start(hold, arguments, options)

    crashes = []
    watcher = logging.Handler(logging.ERROR)
    watcher.emit = lambda record: crashes.append(watcher.format(record))
    start.crashes = crashes
    logging.getLogger("clawtrio").addHandler(watcher)
    yield start
    logging.getLogger("clawtrio").removeHandler(watcher)
    assert not crashes
