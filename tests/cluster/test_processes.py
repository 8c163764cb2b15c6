"""Real processes."""

import subprocess
import sys

import pytest

from tests.support.cluster_trial import Trial


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("messages", "rounds"), [(1000, 1), pytest.param(5000, 10, marks=pytest.mark.peers)])
async def test_messages_outlast_kills_freezes_and_crashes_of_the_server(tmp_path, postgres, messages, rounds):
    trial = Trial(tmp_path, postgres, seed=0, lease_s=2)
    await trial.run(messages, rounds)
    assert (trial.faults, len(trial.acknowledged)) == ([], messages)
    assert trial.counts["leases lost by a living node"] > 0


def test_a_gateway_without_a_database_imports_none_of_this(tmp_path):
    program = """
import pathlib, sys, trio
from clawtrio.config.load import load_config
from clawtrio.gateway.opening import open_gateway

async def main():
    async with open_gateway(load_config(pathlib.Path(sys.argv[1]), {"gateway": {"port": 0}}, {})):
        print(*sys.modules)

trio.run(main)
"""
    modules = subprocess.run(
        [sys.executable, "-c", program, tmp_path], check=True, capture_output=True, text=True
    ).stdout
    assert "clawtrio.engine.engine" in modules
    assert [word for word in ("psycopg", "postgres", "cluster", "automation.shared") if word in modules] == []
