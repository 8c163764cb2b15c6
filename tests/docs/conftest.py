import os

import pytest


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty home directory to work in, and an environment that has nothing of the user's."""
    for name in os.environ.keys() - {"PATH", "PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path
