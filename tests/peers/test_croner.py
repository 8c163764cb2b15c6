"""Cron expressions against croner, the library that reads them in OpenClaw."""

import json
import random
import subprocess
from pathlib import Path

import pytest

from clawtrio.automation.cron.schedule import Schedule, next_after
from tests.peers.test_openclaw_cron import RIG

pytestmark = [pytest.mark.peers, pytest.mark.timeout(900)]

ASK = """
const {Cron} = require(process.argv[1]);
const cases = JSON.parse(require("fs").readFileSync(0));
const next = ([expr, timezone, after]) => new Cron(expr, {timezone}).nextRun(new Date(after))?.getTime() ?? null;
console.log(JSON.stringify(cases.map(next)));
"""
# `?` is left out: croner documents it as `*`, and yet runs `0 9 ? * MON` every day. So are the hours in which clocks
# change, where the two differ on purpose, and February, from which croner runs on into the first days of March.
FIELDS = (
    "0 * */20 5,50 10-40/15",
    "0 * */7 5,35 10-50/20 59",
    "9 5-23/3 8-17 6,23",
    "* * * 1 31 */2 */10 L l,15 LW 1W 15W 31W 10-20 5-25/5",
    "* * JAN mar-oct 4-12/3 6,12 3-12",
    "* * * 0 7 MON-FRI fri-sun 5-7 */2 1#2 FRI#L 5L friL 1-3#1 sat#5 +MON +1-5 0,6",
    "* 2027 2030-2040 2028-2040/2",
)
ZONES = ("UTC", "europe/berlin", "America/New_York", "Asia/Kolkata", "Asia/Calcutta", "US/Pacific", "+03:00", "-0330")


def test_the_next_times_are_the_same():
    if not RIG.exists():
        pytest.skip(f"{RIG} is not there")
    home = Path(subprocess.check_output([RIG, "peer", "2026.7.1"], text=True).strip()).parent
    dice, cases = random.Random(1), []
    for _ in range(3000):
        fields = [dice.choice(each.split()) for each in FIELDS]
        expr = " ".join(dice.choice((fields[1:6], fields[:6], fields)))
        cases.append((expr, dice.choice(ZONES), dice.randrange(1_798_000_000_000, 1_900_000_000_000)))
    node = [home.parent / "node/bin/node", "-e", ASK, home / "node_modules/croner"]
    inside = [RIG, "python", "-c", "import os, sys; os.execv(sys.argv[1], sys.argv[1:])", *node]
    theirs = json.loads(subprocess.check_output(inside, input=json.dumps(cases), text=True))
    ours = [next_after(Schedule(kind="cron", expr=expr, tz=zone), after) for expr, zone, after in cases]
    assert not [each for each in zip(cases, ours, theirs, strict=True) if each[1] != each[2]]
