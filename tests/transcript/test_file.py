import json
import random

import pytest

from clawtrio.errors import TranscriptError
from clawtrio.messages import UserMessage
from clawtrio.transcript.branch import read_branch
from clawtrio.transcript.entries import CustomEntry, Header, MessageEntry
from clawtrio.transcript.file import copy_branch, encode_entries, ends_cleanly, read_header, upgrade
from clawtrio.transcript.source import BytesSource, open_source
from clawtrio.transcript.usage import read_usage
from tests.support.transcripts import (
    HEADER,
    NOT_JSON,
    TIME,
    CountingSource,
    ForwardReader,
    entry,
    jsonl,
    parse,
    random_tree,
    reply,
    said,
    source_of,
)


def upgraded(data):
    return b"".join(upgrade(BytesSource(data), "new", "/work", TIME))


def context(source, at=None):
    return [(item.entry_id, item.message) for item in read_branch(source, at).items]


def test_entries_are_one_line_each_whatever_their_text():
    message = MessageEntry("a", None, TIME, UserMessage("\ud83e" + "\udd9e\n\udd9e"))
    lines = encode_entries([message, CustomEntry("b", "a", TIME, "t", {"\ud800": ["\ud800"]})]).split(b"\n")
    assert json.loads(lines[0]) == entry("message", "a", None, message={"role": "user", "content": "🦞\n\ufffd"})
    assert json.loads(lines[1])["data"] == {"\ufffd": ["\ufffd"]}
    assert lines[2:] == [b""]


def test_headers():
    header = Header(version=3, id="s", timestamp=TIME, cwd=".", parent_session="p.jsonl")
    assert read_header(BytesSource(b"\xef\xbb\xbf\r\n" + encode_entries([header]))) == header
    assert read_header(BytesSource(jsonl({"type": "session", "id": "s"}))).version == 1
    for data in b"", b"junk\n", jsonl({"type": "session"}), jsonl(said("a", None)):
        assert read_header(BytesSource(data)) is None


@pytest.mark.parametrize(("data", "clean"), [(b"", True), (b"{}\n", True), (b"{}\n{", False), (b"{}\r", False)])
def test_ends_cleanly(data, clean):
    assert ends_cleanly(BytesSource(data)) is clean


def test_a_current_file_needs_no_upgrade_by_its_head_alone():
    source = CountingSource(jsonl(HEADER, *[said("a", None)] * 2000))
    assert upgrade(source, "new", ".", TIME) is None
    assert source.bytes_read < 20_000
    assert upgrade(BytesSource(b""), "new", ".", TIME) is None


@pytest.mark.parametrize(("index", "kept"), [(0, []), (1, ["1", "2"]), (2, ["2"]), (3, ["2"]), (4, []), (99, [])])
def test_version_1_is_upgraded_with_the_ids_that_it_was_read_with(index, kept):
    def old(role, text):
        return {"type": "message", "timestamp": TIME, "message": {"role": role, "content": text}, "extra": [1]}

    compaction = {"type": "compaction", "timestamp": TIME, "summary": "s", "firstKeptEntryIndex": index}
    lines = [
        old("user", "1"),
        b"damage",
        {"type": "novel", "x": 1},
        old("user", "2"),
        compaction,
        old("hookMessage", "3"),
    ]
    data = jsonl({"type": "session", "id": "old", "provider": "p"}, *lines)[:-1]
    before, after = context(BytesSource(data)), upgraded(data)
    assert [message.content for _, message in before[1:]] == [*kept, "3"]
    assert context(BytesSource(after)) == before

    header, *entries = (line for line in map(parse, after.splitlines()) if line is not NOT_JSON)
    assert ForwardReader(entries).context() == [entry_id for entry_id, _ in before]
    assert (header["version"], header["id"], header["provider"]) == (3, "old", "p")
    assert (entries[0]["extra"], entries[1]["x"], entries[-1]["message"]["role"]) == ([1], 1, "custom")
    assert b"\ndamage\n" in after
    assert after.endswith(b"\n")


def test_version_2_changes_only_the_old_role():
    body = jsonl(said("a", None), entry("message", "b", "a", message={"role": "hookMessage", "content": "x"}))
    _, first, second = upgraded(jsonl(HEADER | {"version": 2}) + body).splitlines()
    assert first == body.splitlines()[0]
    assert json.loads(second) == entry("message", "b", "a", message={"role": "custom", "content": "x"})


@pytest.mark.parametrize("head", [b"", b'{"type":"sess\n', b'{"type":"session"}\n'])
def test_a_bad_header_is_replaced_and_the_tree_is_kept(head):
    for seed in range(30):
        data = head + jsonl(*random_tree(random.Random(seed), 20))
        after = BytesSource(upgraded(data))
        assert read_header(after) == Header(version=3, id="new", timestamp=TIME, cwd="/work")
        assert context(after) == context(BytesSource(data))


def test_a_copy_has_the_same_context_as_one_plain_chain():
    for seed in range(300):
        rng = random.Random(seed)
        entries = random_tree(rng, 25, tangled=True)
        source, at = source_of(*entries), rng.choice((None, rng.choice(entries)["id"]))
        copies = [json.loads(line) for line in copy_branch(source, at).splitlines()]
        assert context(source_of(*copies)) == context(source, at), seed
        assert [line["parentId"] for line in copies] == [None, *(line["id"] for line in copies)][:-1]


def test_a_fork_does_not_count_twice_but_knows_its_size(tmp_path):
    original = source_of(reply(7))
    (tmp_path / "a.jsonl").write_bytes(original.read(0, original.size))
    (tmp_path / "b.jsonl").write_bytes(fork := jsonl(HEADER) + copy_branch(original))
    assert read_usage(tmp_path).input == 7
    assert read_branch(BytesSource(fork)).items[0].message.usage.input == 7


def test_a_file_that_shrinks_while_it_is_read(tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes(jsonl(HEADER))
    with open_source(path) as source:
        path.write_bytes(b"")
        with pytest.raises(TranscriptError, match="cut short"):
            read_branch(source)
