"""The short form of `bench/simulate.py`."""

from collections import Counter

import pytest

from tests.support.simulation import simulate

MUST_HAPPEN = {"crash", "disk full", "abort", "delete", "tool", "summary", "flush", "Steered", "dropped", "failed"}


@pytest.mark.parametrize("first", [0, 200])
def test_the_promises_hold(first):
    happened = Counter()
    for seed in range(first, first + 200):  # Any change to the engine deals other events to a seed.
        judge = simulate(seed)
        assert not judge.violations, f"Replay it with: python bench/simulate.py --replay {seed}"
        happened += judge.counts
        if seed >= first + 23 and happened.keys() >= MUST_HAPPEN:
            break
    assert happened.keys() >= MUST_HAPPEN


def test_a_seed_replays_exactly():
    traces = [simulate(seed).trace for seed in range(100, 110)]
    assert traces == [simulate(seed).trace for seed in range(100, 110)]
    assert len(set(map(str, traces))) > 5
