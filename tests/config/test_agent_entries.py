"""OpenClaw 2026.9 writes agents as a map."""

import pytest

from clawtrio.config.load import load_config
from clawtrio.errors import ConfigError


def test_entries_are_agents_and_their_restrictions_hold(tmp_path):
    entries = {"family": {"tools": {"deny": ["exec"]}}, "main": {}}
    config = load_config(tmp_path, {"agents": {"entries": entries}}, {})
    assert (config.default_agent, config.unserved) == ("main", ())
    assert [config.agent(name).tools.permits("exec") for name in entries] == [False, True]


def test_entries_beside_a_list_are_ambiguous(tmp_path):
    with pytest.raises(ConfigError, match=r"agents\.entries cannot stand beside"):
        load_config(tmp_path, {"agents": {"entries": {"a": {}}, "list": [{"id": "b"}]}}, {})
