import json

import pytest

from clawtrio.config.load import load_config


@pytest.fixture
def load(tmp_path):
    """Saves an `openclaw.json`, from text or from data, and loads it with only the given environment."""

    def load(config, overrides=None, **environ):
        text = config if isinstance(config, str) else json.dumps(config)
        (tmp_path / "openclaw.json").write_bytes(text.encode())
        return load_config(tmp_path, overrides, {"HOME": str(tmp_path / "home"), **environ})

    return load
