"""Token and cost totals of a transcript, or of all the transcripts under a directory."""

from __future__ import annotations

import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Self

import msgspec
from msgspec import Struct

from clawtrio.transcript import lenient_json
from clawtrio.transcript.decoding import epoch_ms
from clawtrio.transcript.scanner import BEST_ISA, Isa, UsageRecord, total_usage
from clawtrio.transcript.source import Source, explain_os_errors

UNKNOWN = "unknown"
"""Stands for a provider, a model or a day that is not stored."""

BUFFER_BYTES = 2 * 2**20  # With less, threads spend their time handing each other the GIL.
_WORTH_A_THREAD_BYTES = 512 * 1024
_SAMPLE_BYTES = 4096
_QUARTER_HOUR_S = 900
_TRANSCRIPT_NAME = r"(?!.*\.(trajectory\.jsonl|checkpoint\.|jsonl\.corrupt-)).+\.jsonl(\.(reset|deleted)\.[\dTZ.-]+)?"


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


class _Tally(Struct):
    """Totals by model and quarter of an hour since the epoch, which do not depend on the time zone. 0 is no time."""

    cells: dict[str, dict[int, Totals]] = {}

    def add_records(self, records: Iterable[UsageRecord]) -> Self:
        for record in records:
            model = f"{_text(record.provider) or UNKNOWN}/{_text(record.model) or UNKNOWN}"
            at_ms = epoch_ms(_text(record.iso_time)) or record.epoch_ms
            quarter = int(at_ms // (_QUARTER_HOUR_S * 1000))
            self.cells.setdefault(model, {}).setdefault(quarter, Totals()).add(record)
        return self

    def add(self, other: _Tally) -> None:
        for model, quarters in other.cells.items():
            for quarter, totals in quarters.items():
                self.cells.setdefault(model, {}).setdefault(quarter, Totals()).add(totals)

    def by_model_and_day(self) -> UsageTotals:
        usage = UsageTotals()
        for model, quarters in sorted(self.cells.items()):
            days: defaultdict[tuple[int, ...], Totals] = defaultdict(Totals)
            for quarter, totals in quarters.items():
                days[time.localtime(quarter * _QUARTER_HOUR_S)[:3] if quarter > 0 else ()].add(totals)
            for date, totals in days.items():
                usage.add(totals)
                usage.by_model.setdefault(model, Totals()).add(totals)
                usage.by_day.setdefault("{:04}-{:02}-{:02}".format(*date) if date else UNKNOWN, {})[model] = totals
        usage.by_day = dict(sorted(usage.by_day.items()))
        return usage


class _Checkpoint(Struct, tag="usage-1"):
    """The tally of a file's finished lines, and what tells whether they are still there."""

    inode: int = 0
    size: int = 0
    changed_ns: int = 0
    offset: int = 0
    fingerprint: bytes = b""
    tally: _Tally = msgspec.field(default_factory=_Tally)


def read_usage(
    path: str | os.PathLike[str],
    *,
    cache_dir: str | os.PathLike[str] | None = None,
    on_progress: Callable[[int, int], None] | None = None,
    isa: Isa = BEST_ISA,
) -> UsageTotals:
    """Add up the model calls of a transcript, on all its branches. Raises `TranscriptError` if it cannot be read.

    A directory gives the sum of the transcripts and archives under it, and `on_progress` is told the files done and
    the files in all. With `cache_dir`, a repeated query reads only what has been appended.
    """
    root, total = Path(path), _Tally()
    tally_file = partial(_tally_file, cache_dir=None if cache_dir is None else Path(cache_dir), isa=isa)
    with explain_os_errors(path):
        if not root.is_dir():
            return tally_file(root).by_model_and_day()
        files = find_transcripts(root)
        for done, tally in enumerate(_on_all_cores(tally_file, files), 1):
            total.add(tally)
            if on_progress:
                on_progress(done, len(files))
    return total.by_model_and_day()


def extend_tally(source: Source, offset: int, earlier: bytes | None) -> bytes:
    """For a transcript that is no file, and so grows by whole lines: add what follows `offset` to a tally."""
    tally, buffer = msgspec.json.decode(earlier, type=_Tally) if earlier else _Tally(), bytearray()
    for at in range(offset, source.size, BUFFER_BYTES):
        buffer += source.read(at, min(BUFFER_BYTES, source.size - at))
        if finished := buffer.rfind(b"\n") + 1:
            tally.add_records(total_usage(buffer, finished))
            buffer = buffer[finished:]
    return msgspec.json.encode(tally.add_records(total_usage(buffer + b"\n", len(buffer) + 1)))


def sum_tallies(tallies: Iterable[bytes]) -> UsageTotals:
    total = _Tally()
    for tally in tallies:
        total.add(msgspec.json.decode(tally, type=_Tally))
    return total.by_model_and_day()


def is_transcript_name(name: str) -> bool:
    return re.fullmatch(_TRANSCRIPT_NAME, name) is not None


def find_transcripts(directory: os.PathLike[str]) -> list[os.DirEntry[str]]:
    """Transcripts and their archives, at any depth. Sidecars, checkpoints and backups repeat them, and are left out."""
    found, name = [], re.compile(_TRANSCRIPT_NAME)
    with os.scandir(directory) as entries:
        for entry in sorted(entries, key=lambda entry: entry.name):
            if entry.is_dir(follow_symlinks=False):
                found += find_transcripts(entry)
            elif name.fullmatch(entry.name) and entry.is_file():
                found.append(entry)
    return found


def _on_all_cores(tally_file: Callable[[os.PathLike[str]], _Tally], files: list[os.DirEntry[str]]) -> Iterator[_Tally]:
    """One tally for each file, in no particular order. Small files are quicker to read than to hand to a thread."""
    from concurrent.futures import ThreadPoolExecutor

    def if_still_there(file: os.DirEntry[str]) -> _Tally:
        try:
            return tally_file(file)
        except FileNotFoundError:  # A session can be reset at any moment.
            return _Tally()

    large = []
    for file in files:
        with suppress(FileNotFoundError):
            if file.stat().st_size >= _WORTH_A_THREAD_BYTES:
                large.append(file)
                continue
        yield if_still_there(file)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        yield from pool.map(if_still_there, large)


def _text(written: bytearray) -> str:
    return str(lenient_json.decode(written)) if written else ""


def _tally_file(path: os.PathLike[str], cache_dir: Path | None, isa: Isa) -> _Tally:
    with FileIO(path) as file:
        if cache_dir is None or not file.seekable():
            tally = _Tally()
            unfinished = _tally_finished_lines(file, tally, isa)
        else:
            name = _digest(os.fsencode(Path(path).absolute())).hex()
            tally, unfinished = _catch_up(file, cache_dir / f"usage-{name}", isa)
    # A last line without its newline counts if it is whole. It is not cached, since more may be written to it.
    return tally.add_records(total_usage(unfinished + b"\n", len(unfinished) + 1, isa)) if unfinished else tally


def _tally_finished_lines(file: FileIO, tally: _Tally, isa: Isa) -> bytearray:
    """Read to the end of the file, and return what follows its last newline."""
    size = os.fstat(file.fileno()).st_size or BUFFER_BYTES  # A pipe has none.
    buffer, held = bytearray(min(size + 1, BUFFER_BYTES)), 0
    while count := file.readinto(memoryview(buffer)[held:]):
        filled = held + count
        finished = buffer.rfind(b"\n", held, filled) + 1
        held = filled - finished
        if finished:
            tally.add_records(total_usage(buffer, finished, isa))
            buffer[:held] = buffer[finished:filled]
        elif held == len(buffer):
            buffer += bytes(held // 2)
    return buffer[:held]


def _catch_up(file: FileIO, cache_path: Path, isa: Isa) -> tuple[_Tally, bytearray]:
    status = os.fstat(file.fileno())
    try:
        last = msgspec.msgpack.decode(cache_path.read_bytes(), type=_Checkpoint)
    except (OSError, ValueError, msgspec.DecodeError):
        last = _Checkpoint()
    is_untouched = (status.st_size, status.st_ctime_ns) == (last.size, last.changed_ns)
    only_grew = status.st_ino == last.inode and (is_untouched or status.st_size > last.size)
    if not (only_grew and last.fingerprint == _fingerprint(file, last.offset)):
        last, is_untouched = _Checkpoint(), False

    file.seek(last.offset)
    unfinished = _tally_finished_lines(file, last.tally, isa)
    if not is_untouched:
        offset = file.tell() - len(unfinished)
        fingerprint = _fingerprint(file, offset)
        _save(cache_path, _Checkpoint(status.st_ino, file.tell(), status.st_ctime_ns, offset, fingerprint, last.tally))
    return last.tally, unfinished


def _fingerprint(file: FileIO, end: int) -> bytes:
    """Of both ends of the bytes before `end`. A rewrite that changes the length of any line shifts the last ones."""
    length = max(min(end, _SAMPLE_BYTES), 0)
    return _digest(os.pread(file.fileno(), length, 0) + os.pread(file.fileno(), length, max(end - length, 0)))


def _digest(data: bytes) -> bytes:
    import hashlib

    return hashlib.blake2b(data, digest_size=16).digest()


def _save(cache_path: Path, checkpoint: _Checkpoint) -> None:
    """A cache that cannot be written only makes the next query slower."""
    draft = cache_path.with_suffix(f".{os.urandom(4).hex()}")
    with suppress(OSError, OverflowError):
        cache_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            draft.touch(mode=0o600)
            draft.write_bytes(msgspec.msgpack.encode(checkpoint))
            draft.replace(cache_path)
        finally:
            draft.unlink(missing_ok=True)
