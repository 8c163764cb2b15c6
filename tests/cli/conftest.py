import io
import json
import os
import sys
from functools import partial

import pytest
import trio

from clawtrio.cli import main
from tests.support.commands import Result
from tests.support.model_servers import open_model_server


@pytest.fixture
def state(tmp_path, monkeypatch):
    """An empty state directory, and an environment that has nothing of the user's."""
    for name in os.environ.keys() - {"PATH", "PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)
    (tmp_path / "state").mkdir(0o700)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("OPENCLAW_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "state"


@pytest.fixture
def cli(state, capsys, monkeypatch):
    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        return Result(main(list(map(str, arguments))), *capsys.readouterr())

    return run


@pytest.fixture
def async_cli(cli):
    """The command gets a thread, so that the test's servers go on serving."""
    return lambda *arguments, **options: trio.to_thread.run_sync(partial(cli, *arguments, **options))


@pytest.fixture
async def model(state):
    """A model server that the state directory's config names."""
    async with open_model_server() as server:
        config = {**server.config(), "gateway": {"port": 0}, "messages": {"queue": {"debounceMs": 0}}}
        (state / "openclaw.json").write_text(json.dumps(config))
        yield server
