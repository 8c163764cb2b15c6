"""OpenClaw's real `cron` commands against our gateway, and our gateway on the jobs that the real one has stored."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.peers, pytest.mark.timeout(900)]

RIG = Path(__file__).parents[3] / "shared" / "rig" / "run"


@pytest.mark.parametrize(
    ("scenario", "version"), [("commands", "2026.7.1"), ("commands", "2026.9.6"), ("takeover", "2026.7.1")]
)
def test_openclaws_cron(scenario, version):
    if not RIG.exists():
        pytest.skip(f"{RIG} is not there")
    openclaw = subprocess.check_output([RIG, "peer", version], text=True).strip()
    script = Path(__file__).with_name("openclaw_cron_scenarios.py")
    command = [RIG, "python", script, scenario, f"{sys.executable} -m clawtrio", openclaw]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]
