import json
import tracemalloc

import pytest

from clawtrio.errors import InvalidRequest
from clawtrio.storage.importing.transcripts import RESET, split_at_reset
from clawtrio.storage.search.index import SearchIndex
from clawtrio.transcript import branch, scanner, tally
from clawtrio.transcript.branch import read_branch
from clawtrio.transcript.entries import CustomEntry
from clawtrio.transcript.file import copy_branch, upgrade
from clawtrio.transcript.history import read_history
from clawtrio.transcript.source import BytesSource, open_source
from clawtrio.transcript.usage import read_usage
from tests.support.transcripts import HEADER, TIME, jsonl, reply, said, source_of

LIMIT = 3 * 2**20


@pytest.fixture(autouse=True)
def low_limit(monkeypatch):
    for module in (scanner, tally, branch):
        monkeypatch.setattr(module, "MAX_LINE_BYTES", LIMIT)


def answer(entry_id, parent_id, size=None):
    """With `size`, its line has that many bytes."""

    def line(text):
        return json.dumps({**reply(text=text), "id": entry_id, "parentId": parent_id}).encode()

    return line("x" * (size - len(line("")) - 1) if size else "hello")


def ids(source):
    context = [item.entry_id for item in read_branch(source).items]
    assert [row.entry_id for row in read_history(source, 10).rows] == context
    return context


@pytest.mark.parametrize(("size", "is_read"), [(LIMIT, True), (LIMIT + 1, False), (3 * LIMIT, False)])
def test_only_a_line_past_the_limit_is_passed_over(tmp_path, size, is_read):
    data = jsonl(HEADER, said("a", None), said("other", "a"), answer("long", "a", size), answer("b", "long"))
    assert ids(BytesSource(data)) == (["a", "long", "b"] if is_read else ["a", "b"])
    (tmp_path / "s.jsonl").write_bytes(data)
    assert read_usage(tmp_path / "s.jsonl").calls == 1 + is_read


@pytest.mark.parametrize("before", [b"", jsonl(HEADER, said("a", None))])
def test_an_endless_line_is_never_in_memory_and_what_follows_it_is_read(tmp_path, before):
    path = tmp_path / "s.jsonl"
    with path.open("wb") as file:
        file.write(before + b'{"type":"mess')
        file.truncate(20 * LIMIT)

    def seen():
        with open_source(path) as source:
            context = ids(source)
        hits = SearchIndex(tmp_path, {str(path): "key"}).search("hello", 10)
        return context, [hit.entry_id for hit in hits], read_usage(path, cache_dir=tmp_path / "cache").calls

    earlier = ["a"] if before else []
    tracemalloc.start()
    try:
        assert seen() == (earlier, [], 0)
        with path.open("ab") as file:
            file.write(b"\n" + jsonl(answer("b", "a" if before else None)))
        assert seen() == ([*earlier, "b"], ["b"], 1)
        assert tracemalloc.get_traced_memory()[1] < 4 * LIMIT
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("end", [b"", b"\n"])
def test_an_upgrade_keeps_every_byte_of_it(end):
    entries = jsonl(said("a", None)) + answer("long", "a", 2 * LIMIT)
    pieces = list(upgrade(BytesSource(jsonl({**HEADER, "version": 2}) + entries + end), "new", ".", TIME))
    assert b"".join(pieces).partition(b"\n")[2] == entries + b"\n"
    assert max(map(len, pieces)) < LIMIT


def test_a_fork_goes_on_without_it():
    data = jsonl(HEADER, said("a", None), answer("long", "a", 2 * LIMIT), answer("b", "long"))
    assert ids(BytesSource(jsonl(HEADER) + copy_branch(BytesSource(data)))) == ["a", "b"]


def test_a_split_at_a_reset_keeps_every_byte_of_it(tmp_path):
    path, archive = tmp_path / "s.jsonl", tmp_path / "archive"
    before = jsonl(HEADER, said("a", None), answer("long", "a", 2 * LIMIT))
    reset = {"type": "custom", "id": "r", "parentId": "long", "customType": RESET, "data": {}}
    after = jsonl(answer("longer", "r", 3 * LIMIT), answer("b", "longer"))
    path.write_bytes(before + jsonl(reset) + after)
    assert split_at_reset(path, archive)
    assert (archive.read_bytes() == before, path.read_bytes().endswith(after)) == (True, True)


def test_an_entry_that_could_not_be_read_again_is_refused():
    live = read_branch(source_of(said("a", None)))
    with pytest.raises(InvalidRequest, match="3 MiB"):
        live.apply(CustomEntry("b", "a", TIME, "note", "x" * LIMIT))
    assert live.cursor == "a"
