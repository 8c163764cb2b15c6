import json
import random

import pytest

from clawtrio.transcript import scanner
from clawtrio.transcript.scanner import (
    AVAILABLE_ISAS,
    BLANK,
    DAMAGED,
    ENTRY_KINDS,
    index_lines,
    lines_before,
    lines_from,
)
from clawtrio.transcript.source import BytesSource
from tests.support.transcripts import KNOWN_TYPES, NOT_JSON, jsonl, mended, parse, random_lines, said

pytestmark = pytest.mark.parametrize("isa", AVAILABLE_ISAS, ids=lambda isa: isa.name)


def assert_like_json(texts, isa):
    for text, line in zip(texts, index_lines(jsonl(*texts), isa=isa), strict=True):
        value = parse(text)
        assert line.raw == text + b"\n"
        assert (line.kind in (BLANK, DAMAGED)) == (value is NOT_JSON), text
        if not isinstance(value, dict):
            continue
        assert (line.kind in ENTRY_KINDS) == (value.get("type") in KNOWN_TYPES)
        assert bool(line.flags & scanner.HAS_PARENT) == ("parentId" in value)
        for name, found in ("id", line.id), ("parentId", line.parent_id):
            if value.get(name) and isinstance(value[name], str):
                assert found == mended(value[name])
            else:
                assert found in (None, scanner.implied_id(line.start))
        message = bytes(line.raw[line.message_start : line.message_end])
        expected = value.get("message") if isinstance(value.get("message"), dict) else None
        assert json.dumps(parse(message) if message else None) == json.dumps(expected)


def test_random_lines_are_read_as_json_reads_them(isa):
    assert_like_json(list(random_lines(random.Random(isa.value), 2000)), isa)


def test_runs_of_backslashes_at_every_place_in_a_block(isa):
    ends = (b'"}', b'n"}', b'x"}', b'u00e9"}', b'u00g9"}', b'\t"}', b'""}', b"")
    starts = [b'{"a":"' + b"x" * offset + b"\\" * run for offset in range(131) for run in (0, 1, 2, 3, 63, 64, 65, 129)]
    assert_like_json([start + end for start in starts for end in ends], isa)


def test_every_byte_in_a_string_and_after_a_backslash(isa):
    starts = [b'{"a":"' + b"x" * offset + escape for offset in (0, 7, 12, 63) for escape in (b"", b"\\")]
    assert_like_json([start + bytes([byte]) + b'"}' for start in starts for byte in range(256) if byte != 10], isa)


def test_short_token_sequences(isa):
    rng = random.Random(0)
    tokens = b'{ } [ ] , : "a" "a": 0 1 - . e E + true false null nul NaN Infinity {} [] \r'.split(b" ")
    values = [b"".join(rng.choices(tokens, k=rng.randrange(7))) for _ in range(6000)]
    assert_like_json([shape % value for value in values for shape in (b"%b", b'{"x":[%b]}', b'{"id":%b}')], isa)


def test_every_cut_of_a_line_at_the_very_end_of_the_buffer(isa):
    text = json.dumps(said("a", "b", 'é\\"' * 30)).encode()
    for cut in range(1, len(text) + 1):
        [line] = index_lines(text[:cut], isa=isa)
        assert (line.end, line.kind) == (cut, scanner.MESSAGE if cut == len(text) else DAMAGED)


@pytest.mark.parametrize("pairs", [31, 32, 33, 500, 32_768])
def test_deep_nesting_is_matched_bracket_for_bracket(isa, pairs):
    opening, closing = b'{"x":' + b'[{"a":' * pairs + b"0", b"}]" * (pairs - 1)
    texts = (opening + closing + b"}]}", opening + closing + b"]}}", opening + b"]}" + closing + b"}")
    assert [line.kind for line in index_lines(jsonl(*texts), isa=isa)] == [scanner.UNKNOWN, DAMAGED, DAMAGED]


def test_nesting_past_the_limit_is_damage(isa):
    assert index_lines(b'{"x":' + b"[" * 70_000 + b"]" * 70_000 + b"}", isa=isa)[0].kind == DAMAGED


def test_windows_of_any_size_give_the_same_lines_from_either_end(isa):
    data = jsonl(*random_lines(random.Random(1), 60), b"", b"x" * 70_000) + b"torn"
    source, expected = BytesSource(data), index_lines(data, isa=isa)
    assert list(lines_from(source, isa=isa)) == expected
    for window in (1, 2, 63, 64, 700, 5000, len(data)):
        lines = lines_before(source, len(data), window, isa)
        while lines[0].start:
            lines = lines_before(source, lines[0].start, window, isa) + lines
        assert lines == expected
