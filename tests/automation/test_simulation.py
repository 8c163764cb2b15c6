"""The short form of `bench/simulate.py --background`."""

from collections import Counter

from tests.support.simulation import simulate
from tests.support.simulation_background import BackgroundSimulation


def test_background_work_runs_once_whatever_happens():
    happened = Counter()
    for seed in range(16):
        judge = simulate(seed, kind=BackgroundSimulation)
        assert not judge.violations, f"Replay it with: python bench/simulate.py --background --replay {seed}"
        happened += judge.counts
    assert happened.keys() >= {"crash", "cron", "heartbeat", "subagent", "announce", "send", "task cancelled"}
