"""The short form of `bench/simulate.py --background`."""

from collections import Counter

from tests.support.simulation import simulate
from tests.support.simulation_background import BackgroundSimulation

MUST_HAPPEN = {"crash", "cron", "heartbeat", "subagent", "announce", "send", "task cancelled"}


def test_background_work_runs_once_whatever_happens():
    happened = Counter()
    for seed in range(200):
        judge = simulate(seed, kind=BackgroundSimulation)
        assert not judge.violations, f"Replay it with: python bench/simulate.py --background --replay {seed}"
        happened += judge.counts
        if seed >= 15 and happened.keys() >= MUST_HAPPEN:
            break
    assert happened.keys() >= MUST_HAPPEN
