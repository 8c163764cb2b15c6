"""Send messages through three gateways under kill -9, SIGSTOP and crashes of PostgreSQL, and check the result."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import trio

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.support.cluster_trial import Trial
from tests.support.postgres import running_server


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=5000)
    parser.add_argument("--rounds", type=int, default=10, help="each has a kill, a freeze and a crash of the server")
    parser.add_argument("--lease", type=float, default=2, help="in seconds")
    parser.add_argument("--seed", type=int, default=0)
    options, began = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder, running_server(durable=True) as server:
        trial = Trial(Path(folder), server, options.seed, options.lease)
        trio.run(trial.run, options.messages, options.rounds)
    print(*trial.faults[:20], ", ".join(f"{count:,} {what}" for what, count in trial.counts.items()), sep="\n")
    print(f"{len(trial.acknowledged):,} acknowledged, {len(trial.faults)} faults in {time.monotonic() - began:.0f} s")
    return bool(trial.faults)


if __name__ == "__main__":
    sys.exit(main())
