import json
import random

import pytest

from clawtrio.errors import InvalidRequest, TranscriptError
from clawtrio.transcript.history import context_json, read_history
from clawtrio.transcript.source import BytesSource
from clawtrio.transcript.texts import BranchPoint, Offshoot, read_texts, read_tree
from tests.support.transcripts import (
    HEADER,
    CountingSource,
    ForwardReader,
    entry,
    jsonl,
    random_tree,
    said,
    source_of,
)


def all_pages(source, limit):
    page = read_history(source, limit)
    rows = page.rows
    while page.before:
        assert len(page.rows) == limit
        page = read_history(source, limit, page.before)
        assert page.rows
        rows = page.rows + rows
    return [row.entry_id for row in rows]


@pytest.mark.parametrize("tangled", [False, True])
def test_pages_make_up_the_active_branch(tangled):
    for seed in range(300):
        rng = random.Random(seed)
        entries = random_tree(rng, rng.randrange(40), tangled=tangled)
        forward = ForwardReader(entries)
        expected = list(filter(forward.says_something, forward.path()))
        found = all_pages(source_of(*entries), rng.randint(1, 5))
        assert found == (expected[len(expected) - len(found) :] if tangled else expected), seed


def test_a_page_costs_the_same_however_far_back_it_is():
    source = CountingSource(jsonl(HEADER, *(said(f"e{n}", f"e{n - 1}" if n else None, "x" * 500) for n in range(2000))))
    before, pages = None, 0
    while not pages or before:
        source.bytes_read = 0
        before = read_history(source, 20, before).before
        assert source.bytes_read < 20_000
        pages += 1
    assert pages == 100


def test_a_cursor_outlives_appends_and_crosses_damage():
    lines = [said("a", None), b"\0\0\0", said("c", "b"), said("d", "c")]
    before = read_history(source_of(*lines), 2).before
    assert [row.entry_id for row in read_history(source_of(*lines, said("e", "d")), 2, before).rows] == ["a"]


@pytest.mark.parametrize("cursor", ["", "x", "0:a", "-1:a", "150:a", "99999:a", "²:a", "9" * 5000 + ":a"], ids=len)
def test_a_cursor_from_elsewhere_is_refused(cursor):
    with pytest.raises(InvalidRequest):
        read_history(source_of(said("a", None), said("b", "a")), 1, cursor)


def test_context_json_keeps_every_field(tmp_path):
    odd = {"role": "narrator", "content": [{"type": "audio", "url": "x"}], "__openclaw": {"senderIsOwner": True}}
    path = tmp_path / "session.jsonl"
    lines = [
        said("a", None),
        entry("message", "b", "a", message=odd),
        entry("compaction", "c", "b", summary="s", firstKeptEntryId="b", tokensBefore=9),
        entry("custom_message", "d", "c", customType="t", content="x", display=False, details={"k": 1}),
        entry("branch_summary", "e", "d", fromId="a", summary="t"),
        entry("message", "f", "e", message={"role": "hookMessage", "content": "\ud83d"}),
    ]
    path.write_bytes(jsonl(HEADER, *lines))
    time = {"timestamp": 1782878400000}
    assert json.loads(context_json(path))["messages"] == [
        {"role": "compactionSummary", "summary": "s", "tokensBefore": 9, **time},
        odd,
        {"role": "custom", "customType": "t", "content": "x", "display": False, "details": {"k": 1}, **time},
        {"role": "branchSummary", "summary": "t", "fromId": "a", **time},
        {"role": "custom", "content": "\ufffd"},
    ]


@pytest.mark.parametrize(
    ("name", "cause"), [("missing", "No such file"), (".", "not a file"), ("a.md", "not a transcript")]
)
def test_context_json_names_what_is_wrong(tmp_path, name, cause):
    (tmp_path / "a.md").write_text("# Notes\n")
    with pytest.raises(TranscriptError, match=cause):
        context_json(tmp_path / name)


def test_texts_catch_up_from_an_offset_and_wait_for_a_line_to_end():
    data = jsonl(HEADER, said("a", None, "one"), b"damage", entry("label", "l", "a"), said("b", "a", "two"))
    [first] = read_texts(BytesSource(data[:-1]))
    [second] = read_texts(BytesSource(data), first.offset)
    assert (first.entry_id, first.role, first.text, first.timestamp) == ("a", "user", "one", 1)
    assert (second.text, second.offset) == ("two", len(data))


def test_a_tree_view():
    lines = [said("a", None), said("b", "a", "long\n" * 50), said("c", "b"), said("d", "a"), said("e", "d")]
    source = source_of(*lines, entry("leaf", "marker", "e", targetId="c"))
    active = Offshoot("b", "c", "long " * 15 + "long…", messages=2, active=True)
    assert read_tree(source, 5) == [BranchPoint("a", "a", [active, Offshoot("d", "e", "d", 2, active=False)])]


def test_branch_points_are_the_entries_with_several_children():
    for seed in range(200):
        entries = random_tree(random.Random(seed), 25)
        forward, children = ForwardReader(entries), {}
        for name, parent in forward.parents.items():
            children.setdefault(forward.resolve(parent), []).append(name)
        points = read_tree(source_of(*entries), 100)
        found = {point.entry_id: [branch.first_id for branch in point.branches] for point in points}
        assert found == {parent: names for parent, names in children.items() if len(names) > 1}
        for branch in (branch for point in points for branch in point.branches):
            assert branch.first_id in forward.path(branch.tip_id)
            assert branch.active == (branch.first_id in forward.path())
        assert read_tree(source_of(*entries), 2) == points[:2]


def test_a_page_is_bounded_in_bytes_and_its_cursor_leads_to_the_rest(monkeypatch):
    source = source_of(said("a", None), said("b", "a"), said("c", "b"))
    monkeypatch.setattr("clawtrio.transcript.history.PAGE_BYTES", 1)
    pages = [read_history(source, 200)]
    while pages[-1].before:
        pages.append(read_history(source, 200, pages[-1].before))
    assert [[row.entry_id for row in page.rows] for page in pages] == [["c"], ["b"], ["a"]]
