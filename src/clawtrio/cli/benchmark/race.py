"""Times the contestants on the same files, and checks that they give the same answer."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from pathlib import Path

from msgspec import Struct

from clawtrio.cli.benchmark.contestants import Answer, Contestant
from clawtrio.cli.benchmark.display import table
from clawtrio.transcript.scanner import BEST_ISA

ROUNDS = 3


class Result(Struct, rename="camel"):
    name: str
    seconds: float | None = None
    """Of its best round. None if it failed."""
    megabytes_per_second: float | None = None
    totals: Answer | None = None
    agrees: bool = False
    """With the first contestant."""
    error: str | None = None


class Race(Struct, rename="camel"):
    files: int
    bytes: int
    instruction_set: str
    results: list[Result]


def race(paths: list[Path], contestants: Mapping[str, Contestant], show: Callable[[str], None]) -> Race:
    """They take turns in each round, so that a busy spell of the machine does not fall on one of them alone."""
    size = sum(path.stat().st_size for path in paths)
    results = [Result(name) for name in contestants]
    for round_number in range(1, ROUNDS + 1):
        for result in (result for result in results if result.error is None):
            show(f"Round {round_number} of {ROUNDS}: {result.name}")
            began = time.perf_counter()
            try:
                result.totals = sum(map(contestants[result.name], paths), Answer())
            except Exception as error:  # Each parser refuses a damaged file in its own way.
                result.seconds, result.totals, result.error = None, None, f"{type(error).__name__}: {error}"
            else:
                result.seconds = min(time.perf_counter() - began, result.seconds or float("inf"))
    for result in results:
        result.megabytes_per_second = result.seconds and size / 1e6 / result.seconds
        result.agrees = bool(result.totals and results[0].totals and result.totals.agrees_with(results[0].totals))
    return Race(len(paths), size, BEST_ISA.name, results)


def race_table(race: Race) -> str:
    ours = race.results[0].seconds
    rows = [["Parser", "MB/s", "ms", "Time, relative", "Totals"]]
    for result in sorted(race.results, key=lambda result: result.seconds or float("inf")):
        if result.seconds is None:
            rows.append([result.name, "-", "-", "-", "failed"])
            continue
        speed, relative = f"{result.megabytes_per_second:,.0f}", f"{result.seconds / ours:.1f}x" if ours else "-"
        rows.append(
            [result.name, speed, f"{result.seconds * 1000:,.1f}", relative, "same" if result.agrees else "differ"]
        )
    files = "1 file" if race.files == 1 else f"{race.files:,} files"
    title = f"Token totals of {race.bytes / 1e6:,.1f} MB in {files}: one core, {race.instruction_set}, best of {ROUNDS}"
    failures = [f"{result.name}: {result.error}" for result in race.results if result.error]
    return "\n\n".join([title, table(rows), *failures])
