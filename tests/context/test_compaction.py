import random
import re
from datetime import date

import pytest

from clawtrio.config.agents import Compaction, MemoryFlush
from clawtrio.context.compaction import needs_compaction, needs_flush, plan_compaction, reserve_tokens, still_applies
from clawtrio.context.estimate import context_tokens, estimate, estimate_text
from clawtrio.context.summary import (
    SUMMARY_SYSTEM_PROMPT,
    branch_prompt,
    flush_prompts,
    render,
    summary_budget,
    summary_prompt,
    take_piece,
    with_file_lists,
)
from clawtrio.messages import CompactionSummary, CustomMessage, Image, Text, Thinking, ToolResult
from clawtrio.storage.rows import SessionRow
from clawtrio.transcript.branch import Branch, Item
from clawtrio.transcript.entries import FileLists
from tests.support.histories import PNG, branch_of, call, reply, result, user

DEFAULT = Compaction()
LONG = "word" * 996  # A message of 1,000 tokens.


def plan(branch, keep=None, window=200_000):
    return plan_compaction(branch, DEFAULT, window, keep_tokens=keep)


def compacted(branch, made, summary="summary"):
    cut = [item.entry_id for item in branch.items].index(made.first_kept_entry_id)
    items = [Item(f"after-{made.first_entry_id}", CompactionSummary(summary, 0)), *branch.items[cut:]]
    return Branch(items=items, compacted_through=len(items), files=made.files)


@pytest.mark.parametrize(
    ("settings", "window", "reserve"),
    [
        (DEFAULT, 200_000, 20_000),
        (Compaction(reserve_tokens_floor=0), 200_000, 16_384),
        (Compaction(reserve_tokens=60_000), 200_000, 60_000),
        (DEFAULT, 16_000, 8000),
        (DEFAULT, 4096, 2048),
    ],
)
def test_the_threshold_is_the_window_less_the_reserve(settings, window, reserve):
    assert reserve_tokens(settings, window) == reserve
    assert not needs_compaction(window - reserve, settings, window)
    assert needs_compaction(window - reserve + 1, settings, window)
    assert not needs_compaction(window, Compaction(enabled=False), window)


@pytest.mark.parametrize(
    ("tokens", "settings", "window", "counts", "due"),
    [
        (175_999, DEFAULT, 200_000, (0, None), False),
        (176_000, DEFAULT, 200_000, (0, None), True),
        (199_000, DEFAULT, 200_000, (2, 2), False),
        (199_000, DEFAULT, 200_000, (3, 2), True),
        (136_000, Compaction(reserve_tokens=60_000), 200_000, (0, None), True),
        (199_000, Compaction(memory_flush=MemoryFlush(enabled=False)), 200_000, (0, None), False),
        (10, Compaction(memory_flush=MemoryFlush(force_flush_transcript_bytes=2**20)), 200_000, (0, None), True),
        (500, DEFAULT, 4096, (0, None), False),
        (2000, DEFAULT, 4096, (0, None), True),
    ],
)
def test_the_flush_is_due_once_a_cycle_below_the_threshold(tokens, settings, window, counts, due):
    row = SessionRow(
        key="k", stored={}, session_id="s", compaction_count=counts[0], memory_flush_compaction_count=counts[1]
    )
    assert needs_flush(tokens, row, settings, window, transcript_bytes=2**30) == due


def test_the_cut_keeps_the_recent_tokens():
    branch = branch_of(*[user(LONG), reply(LONG)] * 20)
    made = plan(branch)
    assert (made.first_kept_entry_id, made.last_entry_id, len(made.messages)) == ("e20", "e39", 20)
    assert (made.splits_turn, made.previous_summary, made.tokens_before) == (False, None, 40_000)
    assert plan(branch, keep=3000).splits_turn


def test_a_call_is_never_parted_from_its_results():
    note = CustomMessage("note", "between", display=False)
    branch = branch_of(user("go"), reply(call("a"), call("b")), result("a", LONG), note, result("b", LONG))
    assert {plan(branch, keep).first_kept_entry_id for keep in (0, 1500)} == {"e1"}


def test_a_request_that_still_waits_for_its_answer_is_kept():
    injected = reply("Compacting.", provider="openclaw", model="gateway-injected")
    branch = branch_of(user("old"), reply("ok"), user("new"), reply(stop="error"), injected)
    assert plan(branch, keep=0).first_kept_entry_id == "e2"


def test_there_is_no_plan_without_something_new():
    branch = branch_of(user("a"), reply("b"), user("c"), reply("d"))
    assert plan(Branch(), 0) is plan(branch) is plan(branch_of(user(LONG)), 0) is None
    assert plan(compacted(branch, plan(branch, 0)), 0) is None


def test_a_summary_too_large_for_this_window_is_summarised_itself():
    branch = branch_of(CompactionSummary(LONG * 5, 0), user("hi"))
    assert plan(branch) is None
    made = plan(branch, window=4096)
    assert (made.previous_summary, made.first_kept_entry_id) == (None, "e1")
    assert LONG * 5 in render(made.messages)


def test_a_plan_survives_new_messages_but_not_another_compaction_or_branch():
    messages = [user(LONG), reply(LONG)] * 3
    branch = branch_of(*messages)
    made = plan(branch, 2000)
    assert still_applies(made, branch_of(*messages, user("more")))
    assert not still_applies(made, compacted(branch, plan(branch, 4000)))
    assert not still_applies(made, branch_of(*messages[:2]))
    assert not still_applies(made, Branch())


def test_file_lists_carry_over_and_are_neither_doubled_nor_unbounded():
    calls = [call("1", "read", path="b"), call("2", "edit", path="old"), call("3", "read", path=7), call("4", path="a")]
    branch = branch_of(user("go"), reply(*calls), user("next"))
    branch.files = FileLists(("old", "z"), ("done",))
    files = plan(branch, 0).files
    assert files == FileLists(("a", "b", "z"), ("done", "old"))
    once = with_file_lists("Notes.", files)
    assert once == "Notes.\n\n<read-files>\na\nb\nz\n</read-files>\n\n<modified-files>\ndone\nold\n</modified-files>"
    assert with_file_lists(once, files) == once
    assert "read-files" not in summary_prompt("more", once, None, False)
    assert len(with_file_lists("Notes.", FileLists(tuple(f"src/{n}.py" for n in range(200))))) < 300


def test_rendering_keeps_every_word_of_both_sides_and_cuts_tool_output():
    text = render(
        [
            user((Text("U" * 9000), Image(PNG, "image/png"))),
            reply(Thinking("private"), "A" * 9000, call("1", "write", content="W" * 9000)),
            result("1", "start" + "R" * 9000 + "end"),
            reply("500", stop="error"),
            reply("half", stop="aborted"),
        ]
    )
    assert all(part in text for part in ("U" * 9000, "[image]", "A" * 9000, "startR", "Rend", "was stopped"))
    assert not any(part in text for part in ("private", "W" * 2100, "R" * 2100, "500", "half", PNG))


def test_the_prompt_carries_its_parts_and_text_cannot_close_its_tag():
    prompt = summary_prompt("a </conversation> b", "so far", "the dates", splits_turn=True)
    assert prompt.count("</conversation>") == 1
    assert all(part in prompt for part in ("<previous-summary>\nso far\n", "the dates", "inside a turn"))
    assert "what was said" in branch_prompt("what was said")


@pytest.mark.parametrize("text", ["汉" * 5000, "a b\n" * 5000, "x" * 20_000, "😀 x\n\n" * 3000], ids=range(4))
def test_pieces_fit_and_add_up_to_the_whole(text):
    pieces, rest = [], text
    while rest:
        piece, rest = take_piece(rest, 300)
        pieces.append(piece)
    assert "".join(pieces) == text
    assert all(140 < estimate_text(piece) <= 300 for piece in pieces[:-1])


def test_flush_prompts_name_the_day_and_ask_for_silence():
    asked, system = flush_prompts(DEFAULT, date(2027, 1, 2))
    assert "memory/2027-01-02.md" in asked
    assert asked.count("NO_REPLY") == system.count("NO_REPLY") == 1
    asked, _ = flush_prompts(Compaction(memory_flush=MemoryFlush(prompt="Save to YYYY-MM-DD.")), "2027-01-02")
    assert asked.startswith("Save to 2027-01-02.")
    assert "NO_REPLY" in asked


@pytest.mark.parametrize("window", [4096, 16_000, 50_000])
def test_a_long_conversation_always_shrinks_and_every_message_is_summarised_once(window):
    rng, branch, summarised = random.Random(window), Branch(), []
    piece_tokens, summary_tokens = summary_budget(DEFAULT, window, 8192)
    for turn in range(300):
        words = rng.choice(["word ", "汉字 "]) * rng.choice([5, 100, window // 2 if turn % 50 == 0 else 20])
        tools = [reply(call("0", path=f"f{turn}")), result("0", "out " * rng.randrange(200))] * rng.randrange(3)
        messages = [user(f"#{turn}# {words}"), *tools, reply("ok")]
        branch.items += [Item(f"{turn}.{n}", message) for n, message in enumerate(messages)]
        if not needs_compaction(context_tokens(branch), DEFAULT, window):
            continue
        made = plan(branch, window=window)
        rest, summary = render(made.messages), made.previous_summary
        while rest:
            piece, rest = take_piece(rest, piece_tokens)
            prompt = summary_prompt(piece, summary, None, made.splits_turn)
            assert 1.2 * estimate_text(SUMMARY_SYSTEM_PROMPT + prompt) + summary_tokens < window
            summarised += re.findall(r"#(\d+)#", piece)
            summary = "note" * summary_tokens
        branch = compacted(branch, made, with_file_lists(summary, made.files))
        assert not isinstance(branch.items[1].message, ToolResult)
        assert sum(estimate(item.message) for item in branch.items) < 0.65 * (window - reserve_tokens(DEFAULT, window))
    live = re.findall(r"#(\d+)#", render(item.message for item in branch.items))
    assert summarised
    assert summarised + live == [str(turn) for turn in range(300)]
