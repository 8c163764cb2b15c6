import json
import random

import pytest

from clawtrio.errors import InvalidRequest
from clawtrio.messages import AssistantMessage, Text, ToolCall, Usage, UserMessage
from clawtrio.transcript import entries as written
from clawtrio.transcript.branch import Branch, read_branch
from clawtrio.transcript.file import encode_entries, move_marker
from clawtrio.transcript.scanner import AVAILABLE_ISAS
from clawtrio.transcript.source import BytesSource
from tests.support.transcripts import (
    HEADER,
    TIME,
    CountingSource,
    ForwardReader,
    entry,
    jsonl,
    random_tree,
    said,
    source_of,
)


def ids(source, at=None, **options):
    return [item.entry_id for item in read_branch(source, at, **options).items]


def compaction(entry_id, parent_id, first_kept):
    return entry("compaction", entry_id, parent_id, summary="so far", firstKeptEntryId=first_kept, tokensBefore=9)


@pytest.mark.parametrize("isa", AVAILABLE_ISAS, ids=lambda isa: isa.name)
@pytest.mark.parametrize("tangled", [False, True])
def test_the_tail_scan_agrees_with_the_forward_rules(isa, tangled):
    for seed in range(500):
        rng = random.Random(f"{isa.name} {seed}")
        entries = random_tree(rng, rng.randrange(1, 40), tangled=tangled)
        source, forward = source_of(*entries), ForwardReader(entries)
        assert ids(source, isa=isa) == forward.context(), seed
        assert read_branch(source).cursor == forward.resolve(forward.leaf)
        at = rng.choice(entries)["id"]
        assert ids(source, at, isa=isa) == forward.context(at), seed


def test_an_appended_entry_lands_on_its_branch_for_every_reader():
    markers = 0
    for seed in range(600):
        rng = random.Random(seed)
        entries = random_tree(rng, rng.randrange(1, 12))
        source, at = source_of(*entries), rng.choice((None, entries[-1]["id"], rng.choice(entries)["id"]))
        cursor = read_branch(source, at).cursor
        marker = move_marker(source, cursor, TIME)
        assert at or not marker
        markers += bool(marker)
        after = [*entries, *map(json.loads, marker.splitlines()), said("new", cursor)]
        assert ids(source_of(*after)) == ForwardReader(after).context() == [*ids(source, at), "new"], seed
    assert markers > 5


def random_written_entry(rng, branch, name):
    place = (name, branch.cursor, TIME)
    match rng.randrange(8):
        case 0 | 1:
            live = [item.entry_id for item in branch.items] + [entry_id for entry_id, _ in branch.unseen]
            files = rng.choice((None, written.FileLists((name,), ("b",))))
            return written.CompactionEntry(*place, "summary", rng.choice([*live, name, "nowhere"]), 5, files)
        case 2:
            return written.CustomEntry(*place, "note", {"a": 1})
        case 3:
            return written.CustomMessageEntry(*place, "note", (Text("words"),), display=False)
        case 4:
            return written.BranchSummaryEntry(*place, "root", rng.choice(("", "went elsewhere")))
        case 5:
            content = (Text("half \ud83d"), ToolCall("c", "read", {"path": ["\udc00"]}))
            origin = {"api": "a", "provider": "p", "model": "m", "stop_reason": "toolUse"}
            return written.MessageEntry(*place, AssistantMessage(content=content, usage=Usage(3), **origin))
    return written.MessageEntry(*place, UserMessage(name), ("run",))


def test_apply_equals_reading_again():
    for seed in range(150):
        rng = random.Random(seed)
        data = jsonl(HEADER, *random_tree(rng, rng.randrange(15)))
        branch = read_branch(BytesSource(data))
        for number in range(15):
            new = random_written_entry(rng, branch, f"new{number}")
            branch.apply(new)
            data += encode_entries([new])
            assert branch == read_branch(BytesSource(data)), seed
            assert branch.size_bytes == sum(item.size_bytes for item in branch.items)


def test_what_a_compaction_leaves():
    last = compaction("c", "b", "b") | {"details": {"readFiles": ["x"], "modifiedFiles": None}}
    branch = read_branch(source_of(said("a", None), said("b", "a"), last, said("d", "c", runIds=["r"])))
    assert [(item.entry_id, item.run_ids) for item in branch.items] == [("c", ()), ("b", ()), ("d", ("r",))]
    assert (branch.compacted_through, branch.files, branch.cursor) == (2, written.FileLists(("x",)), "d")
    assert branch.items[0].message.timestamp == 1782878400000


@pytest.mark.parametrize("first_kept", ["e4998", "c"])
def test_only_the_tail_is_read(first_kept):
    history = [said(f"e{number}", f"e{number - 1}", "x" * 500) for number in range(5000)]
    marker = entry("leaf", "marker", "p", targetId="u", appendParentId="p")
    tail = [compaction("c", "e4999", first_kept), said("u", "c"), said("p", "u"), marker, said("z", "u")]
    source = CountingSource(jsonl(HEADER, *history, *tail))
    assert ids(source) == (["c", "u", "z"] if first_kept == "c" else ["c", "e4998", "e4999", "u", "z"])
    assert source.bytes_read < 20_000


@pytest.mark.parametrize("data", [b"", b"\n\n", jsonl(HEADER), b"\xff\0garbage", jsonl(HEADER) + b'{"type":"mess'])
def test_a_file_without_entries(data):
    assert read_branch(BytesSource(data)) == Branch()


@pytest.mark.parametrize("at", ["nowhere", "session", "torn", ""])
def test_an_entry_that_is_not_there(at):
    with pytest.raises(InvalidRequest, match="no entry"):
        read_branch(source_of(said("a", None), b'{"id":"torn","ty'), at)


def test_damage_to_any_line_costs_that_line_only():
    names = ["a", "b", "c", "d", "e", "f"]
    chain = [said(name, parent) for name, parent in zip(names, [None, *names], strict=False)]
    chain[4] = compaction("e", "d", "b")
    lines = [json.dumps(line, separators=(",", ":")).encode() for line in chain]
    for place, line in enumerate(lines):
        context = names if place == 4 else ["e", "b", "c", "d", "f"]
        expected = [name for name in context if name != names[place]]
        for damaged in [b"\0" * len(line), *(line[:cut] for cut in range(1, len(line)))]:
            source = source_of(*lines[:place], damaged, *lines[place + 1 :])
            assert ids(source) == expected, damaged
            assert read_branch(source).cursor == ("e" if place == 5 else "f")


def test_an_entry_glued_to_a_torn_one_is_bridged_without_reading_everything():
    history = [said(f"e{number}", f"e{number - 1}", "x" * 500) for number in range(1000)]
    glued = b'{"type":"mess' + json.dumps(said("b", "a"), separators=(",", ":")).encode()
    source = CountingSource(
        jsonl(HEADER, *history, compaction("c", "e999", "c"), said("a", "c"), glued, said("d", "b"))
    )
    assert ids(source) == ["c", "a", "d"]
    assert source.bytes_read < 20_000


def test_a_torn_entry_that_still_names_its_parent_does_not_bring_back_another_branch():
    torn = json.dumps(said("c", "a")).encode()[:-9]
    assert ids(source_of(said("a", None), said("abandoned", "a"), torn, said("d", "c"))) == ["a", "d"]


def test_a_missing_parent_without_damage_ends_the_path():
    assert ids(source_of(said("a", None), said("c", "b"))) == ["c"]


def test_a_repeated_id_means_the_nearest_earlier_entry():
    source = source_of(said("a", None, "1"), said("b", "a", "2"), said("a", "b", "3"), said("c", "a", "4"))
    assert [item.message.content for item in read_branch(source).items] == ["1", "2", "3", "4"]


def test_a_file_as_an_editor_saves_it():
    clean = jsonl(HEADER, said("a", None, "one\u2028line"), said("b", "a"))
    saved = b"\xef\xbb\xbf" + clean.replace(b"\\u2028", "\u2028".encode()).replace(b"\n", b"\r\n \r\n").rstrip()
    assert [item.message.content for item in read_branch(BytesSource(saved)).items] == ["one\u2028line", "b"]


def test_a_context_larger_than_the_line_cache():
    chain = [said(f"e{number}", f"e{number - 1}" if number else None, "x" * 2**20) for number in range(12)]
    assert ids(source_of(*chain, compaction("c", "e11", "e1"))) == ["c", *(f"e{number}" for number in range(1, 12))]
