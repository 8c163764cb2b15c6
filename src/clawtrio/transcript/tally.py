"""Token and cost totals, and how they are made from a transcript's bytes."""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from clawtrio.transcript import lenient_json
from clawtrio.transcript.decoding import epoch_ms
from clawtrio.transcript.scanner import BEST_ISA, MAX_LINE_BYTES, Isa, UsageRecord, total_usage
from clawtrio.transcript.source import Source

UNKNOWN = "unknown"
"""Stands for a provider, a model or a day that is not stored."""

BUFFER_BYTES = 2 * 2**20  # With less, threads spend their time handing each other the GIL.
_SPARE_BYTES = 64 * 1024
_QUARTER_HOUR_S = 900


class Totals(Struct, rename="camel"):
    input: int = 0
    """Without the cached tokens."""
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cost: float = 0.0
    """US dollars, as they were stored with each call."""
    calls: int = 0

    def add(self, other: Totals | UsageRecord) -> None:
        self.input += other.input
        self.output += other.output
        self.cache_read += other.cache_read
        self.cache_write += other.cache_write
        self.cost += other.cost
        self.calls += other.calls


class UsageTotals(Totals):
    by_model: dict[str, Totals] = {}
    """By `provider/model`."""
    by_day: dict[str, dict[str, Totals]] = {}
    """By `YYYY-MM-DD` in the host's time zone, in order, and then by `provider/model`."""


Cells = list[tuple[str, str, Totals]]
"""Days, models and their totals."""


class Tally(Struct):
    """Totals by model and quarter of an hour since the epoch, which do not depend on the time zone. 0 is no time."""

    cells: dict[str, dict[int, Totals]] = {}

    def add_records(self, records: Iterable[UsageRecord]) -> None:
        by_name: dict[tuple[bytes, bytes], dict[int, Totals]] = {}
        for record in records:
            if (quarters := by_name.get(name := (record.provider, record.model))) is None:
                model = f"{_text(record.provider) or UNKNOWN}/{_text(record.model) or UNKNOWN}"
                quarters = by_name[name] = self.cells.setdefault(model, {})
            quarter = int((epoch_ms(_text(record.iso_time)) or record.epoch_ms) // (_QUARTER_HOUR_S * 1000))
            quarters.setdefault(quarter, Totals()).add(record)

    def add(self, other: Tally) -> None:
        for model, quarters in other.cells.items():
            for quarter, totals in quarters.items():
                self.cells.setdefault(model, {}).setdefault(quarter, Totals()).add(totals)

    def by_model_and_day(self) -> UsageTotals:
        return sum_cells(
            (_day(quarter), model, totals)
            for model, quarters in self.cells.items()
            for quarter, totals in quarters.items()
        )


def cells_of(usage: UsageTotals) -> Cells:
    return [(day, model, totals) for day, models in usage.by_day.items() for model, totals in models.items()]


def sum_cells(cells: Iterable[tuple[str, str, Totals]]) -> UsageTotals:
    sums: defaultdict[tuple[str, str], Totals] = defaultdict(Totals)
    for day, model, totals in cells:
        sums[model, day].add(totals)
    usage = UsageTotals()
    for (model, day), totals in sorted(sums.items()):
        usage.add(totals)
        usage.by_model.setdefault(model, Totals()).add(totals)
        usage.by_day.setdefault(day, {})[model] = totals
    usage.by_day = dict(sorted(usage.by_day.items()))
    return usage


def _day(quarter: int) -> str:
    return time.strftime("%Y-%m-%d", time.localtime(quarter * _QUARTER_HOUR_S)) if quarter > 0 else UNKNOWN


class Counter:
    """Gathers bytes, of one file or of many, and scans them a buffer at a time."""

    def __init__(self, isa: Isa = BEST_ISA, expected_bytes: int = 0) -> None:
        self.tally, self.held, self._isa = Tally(), 0, isa
        self._buffer = bytearray(min(expected_bytes + _SPARE_BYTES, BUFFER_BYTES))
        self._view = memoryview(self._buffer)

    def read(self, fd: int) -> None:
        while count := os.readv(fd, [self._view[self.held :]]):
            self._advance(count)

    def read_source(self, source: Source, offset: int) -> None:
        while count := min(len(self._buffer) - self.held, source.size - offset):
            self._view[self.held : self.held + count] = source.read(offset, count)
            offset += count
            self._advance(count)

    def end_file(self) -> None:
        """A last line without its newline counts if it is whole, and must not run into the next file's first."""
        self._buffer[self.held] = ord("\n")
        self._advance(1)

    def scan(self) -> Tally:
        """Count the finished lines. What follows them stays held."""
        if finished := self._buffer.rfind(b"\n", 0, self.held) + 1:
            self.tally.add_records(total_usage(self._buffer, finished, self._isa))
            self._view[: self.held - finished] = self._view[finished : self.held]
            self.held -= finished
        return self.tally

    def _advance(self, count: int) -> None:
        self.held += count
        if self.held == len(self._buffer):
            self.scan()
            if self.held == MAX_LINE_BYTES:  # Drop it, and leave a start by which the rest is no JSON either.
                self._buffer[0], self.held = ord("?"), 1
            size = min(max(min(4 * len(self._buffer), BUFFER_BYTES), 2 * self.held), MAX_LINE_BYTES)
            if size > len(self._buffer):
                held, self._buffer = self._view[: self.held], bytearray(size)
                self._view = memoryview(self._buffer)
                self._view[: self.held] = held


def _text(written: bytes) -> str:
    return str(lenient_json.decode(written)) if written else ""
