import pytest

from tests.support.storage_kit import State


@pytest.fixture
def state(tmp_path):
    return State(tmp_path / "state")
