import json
import os
import random
import time
import tracemalloc

import msgspec
import pytest

from clawtrio.errors import TranscriptError
from clawtrio.transcript import tally
from clawtrio.transcript.scanner import AVAILABLE_ISAS
from clawtrio.transcript.usage import read_usage
from tests.support.transcripts import HEADER, expected_usage, jsonl, random_lines, reply

every_isa = pytest.mark.parametrize("isa", AVAILABLE_ISAS, ids=lambda isa: isa.name)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "session.jsonl"


@pytest.fixture
def kathmandu(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "NPT-5:45")
        time.tzset()
        yield
    time.tzset()


def assert_totals(found, data):
    expected = expected_usage(data)
    cells = {(day, model): totals for day, models in found.by_day.items() for model, totals in models.items()}
    assert cells.keys() == expected.keys()
    for key, totals in cells.items():
        assert msgspec.to_builtins(totals) == pytest.approx(dict(expected[key]), rel=1e-13, abs=0)
    assert found.input == sum(totals.input for totals in found.by_model.values())
    assert found.input == sum(counter["input"] for counter in expected.values())


@every_isa
@pytest.mark.usefixtures("kathmandu")
def test_random_lines_add_up_as_with_json(path, isa):
    data = b"\n".join(random_lines(random.Random(10 + isa), 2500))
    path.write_bytes(data)
    found = read_usage(path, isa=isa)
    assert found.calls > 500
    assert_totals(found, data)
    assert path.read_bytes() == data


@every_isa
def test_any_buffer_boundary(path, isa, monkeypatch):
    data = jsonl(*random_lines(random.Random(2), 8), reply())
    path.write_bytes(data)
    expected = read_usage(path)
    assert_totals(expected, data)
    for size in range(2, 1500, 7):
        monkeypatch.setattr(tally, "BUFFER_BYTES", size)
        assert read_usage(path, isa=isa).input == expected.input


@every_isa
def test_a_torn_line_never_counts(path, isa):
    line = json.dumps(reply(100)).encode()
    torn = [line[:cut] for cut in range(1, len(line))]
    path.write_bytes(jsonl(*torn, *(start + line for start in torn), line + line, reply(7)) + line[:-1])
    assert read_usage(path, isa=isa).input == 7


def test_a_line_of_50_megabytes(path):
    long_line = json.dumps(reply(10, text="@")).encode().replace(b"@", rb"\"usage\":{\"input\":9}\\" * 2_100_000)
    path.write_bytes(jsonl(reply(1), long_line, reply(100)))
    assert [read_usage(path, isa=isa).input for isa in AVAILABLE_ISAS] == [111] * len(AVAILABLE_ISAS)


def test_memory_does_not_grow_with_the_file(path):
    path.write_bytes(jsonl(reply()) * 150_000)
    tracemalloc.start()
    try:
        assert read_usage(path).calls == 150_000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 10
    finally:
        tracemalloc.stop()


def test_a_file_as_an_editor_saves_it(path):
    line = json.dumps(reply(5)).encode()
    path.write_bytes(b"\xef\xbb\xbf" + line + b"\r\n\r\n  \n" + line)
    found = read_usage(str(path))
    assert (found.input, found.output, found.cache_read, found.cache_write, found.cost) == (10, 4, 6, 8, 1.0)


@pytest.mark.parametrize(
    ("written", "tokens"),
    [("12.0", 12), ("1.2e3", 1200), ("1E+2", 100), ("-4", 0), ('"7"', 0), ("null", 0), ("1e999", 0), ("0e999", 0)],
)
def test_counts_in_odd_forms(path, written, tokens):
    path.write_bytes(jsonl(reply(999)).replace(b"999", written.encode()))
    assert (read_usage(path).input, read_usage(path).output) == (tokens, 2)


@pytest.mark.usefixtures("kathmandu")
def test_days_are_local(path):
    path.write_bytes(jsonl(reply(1, time="2026-07-01T18:14:59.999Z"), reply(10, time="2026-07-01T18:15:00.000Z")))
    days = {day: models["p/m"].input for day, models in read_usage(path).by_day.items()}
    assert days == {"2026-07-01": 1, "2026-07-02": 10}


def test_a_directory_has_transcripts_and_archives_only(tmp_path):
    stamp = "2026-07-01T04-00-00.123Z"
    counted = ["a.jsonl", "a-topic-7.jsonl", f"b.jsonl.reset.{stamp}", f"c.jsonl.deleted.{stamp}", "deep/er/d.jsonl"]
    passed_over = ["a.trajectory.jsonl", "a.checkpoint.12ab.jsonl", f"a.jsonl.bak.{stamp}", "a.jsonl.lock", "notes.md"]
    passed_over += [f"a.jsonl.corrupt-{stamp}-0a0b0c0d.jsonl", f"a.trajectory.jsonl.deleted.{stamp}", "a.jsonl.1.tmp"]
    for name in counted + passed_over:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(jsonl(HEADER, reply(model=name)))
    (tmp_path / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe.jsonl")
    progress = []
    found = read_usage(tmp_path, on_progress=lambda *step: progress.append(step))
    assert set(found.by_model) == {f"p/{name}" for name in counted}
    assert found.calls == 5
    assert (progress, progress[-1]) == (sorted(progress), (5, 5))


@pytest.mark.parametrize("buffer_bytes", [7, 5000, tally.BUFFER_BYTES])
@pytest.mark.usefixtures("kathmandu")
def test_files_that_share_a_buffer_do_not_run_into_each_other(tmp_path, buffer_bytes, monkeypatch):
    monkeypatch.setattr(tally, "BUFFER_BYTES", buffer_bytes)
    rng, line = random.Random(buffer_bytes), json.dumps(reply(1000)).encode()
    contents = [b"\n".join(random_lines(rng, rng.randrange(20))) for _ in range(40)]
    contents += [b"", line[:50], line[50:], line, jsonl(reply()) * 1000 + line, jsonl(reply(2)) * 1000 + line[:50]] * 3
    for number, content in enumerate(contents):
        (tmp_path / f"{number:03}.jsonl").write_bytes(content)
    for cache in (None, tmp_path / "cache", tmp_path / "cache"):
        assert_totals(read_usage(tmp_path, cache_dir=cache), b"\n".join(contents))
    assert len(list(cache.iterdir())) == 6


def test_a_file_that_goes_away_meanwhile_is_passed_over(tmp_path, monkeypatch):
    for name in "abc":
        (tmp_path / f"{name}.jsonl").write_bytes(jsonl(reply()))
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    assert read_usage(tmp_path, on_progress=lambda *_: (tmp_path / "b.jsonl").unlink(missing_ok=True)).calls == 2


def test_a_missing_file_is_named(path):
    with pytest.raises(TranscriptError, match=r"session\.jsonl: No such file"):
        read_usage(path)


def test_a_repeated_query_scans_only_new_bytes(path, tmp_path, monkeypatch):
    scanned, total_usage = [], tally.total_usage
    monkeypatch.setattr(tally, "total_usage", lambda *args: scanned.append(args[1]) or total_usage(*args))
    line = jsonl(reply())
    path.write_bytes(line * 1000)
    assert read_usage(path, cache_dir=tmp_path / "cache").input == 1000
    scanned.clear()
    for appended, expected in (b"", 1000), (line[:50], 1000), (line[50:-1], 1001), (b"", 1001), (b"\n" + line, 1002):
        with path.open("ab") as file:
            file.write(appended)
        assert read_usage(path, cache_dir=tmp_path / "cache").input == expected
    assert sum(scanned) < 6 * len(line)


@pytest.mark.parametrize("change", ["shorter", "same size", "longer", "replaced", "cache damaged", "cache blocked"])
def test_the_cache_never_gives_stale_totals(path, tmp_path, change):
    cache, padding = tmp_path / "cache", jsonl(reply(0)) * 1000
    path.write_bytes(padding + jsonl(reply(1)) + padding)
    assert read_usage(path, cache_dir=cache).input == 1
    [cached] = cache.iterdir()
    time.sleep(0.02)  # File times move in ticks.
    if change == "replaced":
        path.rename(tmp_path / "old")
    if change.startswith("cache"):
        cached.write_bytes(cached.read_bytes()[:-9])
    middle = jsonl(reply(2, text="longer" if change == "longer" else "hello"))
    path.write_bytes(padding + middle + padding * {"shorter": 0, "replaced": 2}.get(change, 1))
    assert read_usage(path, cache_dir=cached if change == "cache blocked" else cache).input == 2
