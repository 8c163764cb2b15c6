"""Token and cost totals of a transcript, or of all the transcripts under a directory."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
from msgspec import Struct

from clawtrio.transcript.scanner import BEST_ISA, Isa
from clawtrio.transcript.source import Source, explain_os_errors
from clawtrio.transcript.tally import UNKNOWN as UNKNOWN
from clawtrio.transcript.tally import Counter, Tally
from clawtrio.transcript.tally import Totals as Totals
from clawtrio.transcript.tally import UsageTotals as UsageTotals

_WORTH_A_THREAD_BYTES = 256 * 1024
_WORTH_A_CHECKPOINT_BYTES = 128 * 1024  # A smaller file is read sooner than its checkpoint.
_SAMPLE_BYTES = 4096
_TRANSCRIPT_NAME = r"(?!.*\.(trajectory\.jsonl|checkpoint\.|jsonl\.corrupt-)).+\.jsonl(\.(reset|deleted)\.[\dTZ.-]+)?"


class _Checkpoint(Struct, tag="usage-1"):
    """The tally of a file's finished lines, and what tells whether they are still there."""

    inode: int = 0
    size: int = 0
    changed_ns: int = 0
    offset: int = 0
    fingerprint: bytes = b""
    tally: Tally = msgspec.field(default_factory=Tally)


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
    cache = None if cache_dir is None else Path(cache_dir)
    with explain_os_errors(path):
        if Path(path).is_dir():
            return _tally_files(find_transcripts(Path(path)), cache, isa, on_progress).by_model_and_day()
        _count_file(counter := Counter(isa), path, cache)
    return counter.scan().by_model_and_day()


def extend_tally(source: Source, offset: int, earlier: bytes | None) -> bytes:
    """For a transcript that is no file, and so grows by whole lines: add what follows `offset` to a tally."""
    counter = Counter()
    if earlier:
        counter.tally = msgspec.json.decode(earlier, type=Tally)
    counter.read_source(source, offset)
    counter.end_file()
    return msgspec.json.encode(counter.scan())


def sum_tallies(tallies: Iterable[bytes]) -> UsageTotals:
    total = Tally()
    for tally in tallies:
        total.add(msgspec.json.decode(tally, type=Tally))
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


def _tally_files(
    files: list[os.DirEntry[str]], cache_dir: Path | None, isa: Isa, on_progress: Callable[[int, int], None] | None
) -> Tally:
    from concurrent.futures import ThreadPoolExecutor

    left, file_bytes = deque(files), _typical_bytes(files)
    # The smaller the files, the more of the work needs the GIL, and the fewer threads it has room for.
    helpers = min(2 + file_bytes // _WORTH_A_THREAD_BYTES, os.cpu_count() or 1, len(files) or 1) - 1

    def work(report: Callable[[int, int], None] | None) -> Tally:
        counter = Counter(isa, file_bytes * len(files))
        try:
            for file in iter(partial(_next, left), None):
                if report:
                    report(len(files) - len(left) - 1, len(files))
                with suppress(FileNotFoundError):  # A session can be reset at any moment.
                    _count_file(counter, file, cache_dir)
        finally:
            left.clear()  # After a failure the other threads stop too.
        return counter.scan()

    with ThreadPoolExecutor(helpers or 1) as pool:
        others = pool.map(work, [None] * helpers)
        total = work(on_progress)
        for tally in others:
            total.add(tally)
    if on_progress and files:
        on_progress(len(files), len(files))
    return total


def _next(left: deque[os.DirEntry[str]]) -> os.DirEntry[str] | None:
    try:
        return left.popleft()
    except IndexError:
        return None


def _typical_bytes(files: list[os.DirEntry[str]]) -> int:
    sizes = []
    for file in files[:: len(files) // 32 + 1]:
        with suppress(FileNotFoundError):
            sizes.append(file.stat().st_size)
    return sum(sizes) // max(len(sizes), 1)


def _count_file(counter: Counter, path: str | os.PathLike[str], cache_dir: Path | None) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        if cache_dir and os.fstat(fd).st_size >= _WORTH_A_CHECKPOINT_BYTES:
            _catch_up(counter, fd, cache_dir / f"usage-{_digest(os.fsencode(Path(path).absolute())).hex()}")
        else:
            counter.read(fd)
    finally:
        os.close(fd)
    counter.end_file()


def _catch_up(counter: Counter, fd: int, cache_path: Path) -> None:
    """A last line without its newline is not cached, since more may be written to it."""
    status = os.fstat(fd)
    try:
        last = msgspec.msgpack.decode(cache_path.read_bytes(), type=_Checkpoint)
    except (OSError, ValueError, msgspec.DecodeError):
        last = _Checkpoint()
    is_untouched = (status.st_size, status.st_ctime_ns) == (last.size, last.changed_ns)
    only_grew = status.st_ino == last.inode and (is_untouched or status.st_size > last.size)
    if not (only_grew and last.fingerprint == _fingerprint(fd, last.offset)):
        last, is_untouched = _Checkpoint(), False

    of_other_files, counter.tally = counter.scan(), last.tally
    os.lseek(fd, last.offset, os.SEEK_SET)
    counter.read(fd)
    tally, counter.tally = counter.scan(), of_other_files
    of_other_files.add(tally)
    if not is_untouched:
        size = os.lseek(fd, 0, os.SEEK_CUR)
        offset = size - counter.held
        _save(cache_path, _Checkpoint(status.st_ino, size, status.st_ctime_ns, offset, _fingerprint(fd, offset), tally))


def _fingerprint(fd: int, end: int) -> bytes:
    """Of both ends of the bytes before `end`. A rewrite that changes the length of any line shifts the last ones."""
    length = max(min(end, _SAMPLE_BYTES), 0)
    return _digest(os.pread(fd, length, 0) + os.pread(fd, length, max(end - length, 0)))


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
