import pytest

from tests.peers.real_model import serve_real_model

REAL_MODEL_WINDOW = 4096


@pytest.fixture(scope="session")
def real_model(tmp_path_factory):
    yield from serve_real_model(REAL_MODEL_WINDOW, tmp_path_factory)
