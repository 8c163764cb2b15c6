"""The short form of `bench/kill.py`."""

from bench.kill import run_trial


async def test_a_gateway_that_is_killed_under_load_loses_and_repeats_nothing(tmp_path):
    trial = await run_trial(tmp_path, kills=4, seed=0)
    assert not trial.faults
    assert trial.counts["answered"]
