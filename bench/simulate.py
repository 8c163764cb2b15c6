"""Run the deterministic simulation of the engine for many seeds, or replay one with its trace."""

import argparse
import sys
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.support.simulation import simulate
from tests.support.simulation_background import BackgroundSimulation


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--failures", type=int, default=1, help="stop after this many seeds have failed")
    parser.add_argument("--replay", type=int, metavar="SEED", help="run this seed alone, and print its trace")
    parser.add_argument("--background", action="store_true", help="with cron jobs, heartbeats and subagents")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.seeds) if options.replay is None else [options.replay]
    counts, failures, done = Counter(), 0, 0
    for seed in seeds:
        judge = simulate(seed, kind=BackgroundSimulation if options.background else None)
        counts += judge.counts
        done += 1
        if options.replay is not None:
            for time_s, *words in judge.trace:
                print(f"{time_s:8.3f}", *filter(None, words))
        if judge.violations:
            failures += 1
            again = f"python bench/simulate.py {'--background ' * options.background}--replay {seed}"
            print(f"FAILED: {judge.violations[0]}\n  {again}", flush=True)
            if failures == options.failures:
                break
        if done % 1000 == 0:
            print(f"{done:,} seeds, {failures} failed", flush=True)
    print(", ".join(f"{count:,} {kind}" for kind, count in counts.most_common()))
    print(f"{done:,} seeds, {failures} failed, {time.process_time():.0f} s of CPU")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
