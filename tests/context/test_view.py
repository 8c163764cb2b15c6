import random

import pytest

from clawtrio.context.estimate import cap_tool_result, context_tokens, estimate, estimate_content, estimate_text
from clawtrio.context.view import model_messages
from clawtrio.messages import (
    BashExecution,
    BranchSummary,
    CompactionSummary,
    CustomMessage,
    Image,
    Text,
    Thinking,
    ToolResult,
    UserMessage,
    text_of,
)
from tests.support.histories import PNG, agent_with, branch_of, call, reply, result, user

NOW = 1_798_879_020_000
MINUTE = 60_000
AGENT = agent_with()
IMAGE = Image(PNG, "image/png")


def view(*messages, agent=AGENT, window=100_000, now=NOW, **options):
    return model_messages(branch_of(*messages, **options), agent, window, now)


@pytest.mark.parametrize(
    ("text", "tokens"),
    [("", 0), ("word" * 100, 100), ("汉" * 20_000, 20_000), ("я" * 100, 50), ("abc 汉" * 10, 20)],
    ids=range(5),
)
def test_the_estimate_goes_by_script(text, tokens):
    assert estimate_text(text) == tokens


def test_context_is_the_last_reported_count_and_what_follows():
    later = user("x" * 400)
    failed = reply("x" * 400, stop="error", tokens=5)
    branch = branch_of(user("a"), reply("b", tokens=30_000), user("c"), reply("d", tokens=30_100), later, failed)
    assert context_tokens(branch, overhead=900) == 30_100 + estimate(later)


def test_missing_or_stale_usage_is_estimated():
    messages = [CompactionSummary("s" * 40, 0), user("x" * 400), reply("y" * 400, tokens=190_000), reply("z" * 40)]
    assert context_tokens(branch_of(*messages, compacted_through=3), overhead=900) == 900 + 220 + 4 * 4


@pytest.mark.parametrize("letter", ["a", "я", "汉", "😀"])
@pytest.mark.parametrize("window", [4096, 200_000])
def test_a_large_result_keeps_its_ends_and_fits(letter, window):
    capped = cap_tool_result((Text(f"head{letter * 200_000}tail"), IMAGE, IMAGE), window)
    assert window * 0.1 < estimate_content(capped) <= window * 0.3
    assert all(part in capped[0].text for part in ("head", "characters left out", "tail"))
    assert len(capped) == (3 if window > 4096 else 1)
    assert cap_tool_result(capped, window) is capped


def test_the_results_of_one_reply_fit_together_and_small_ones_stay_whole():
    results = [result(str(n), "x" * 130_000) for n in range(5)]
    small = result("5", "y" * 4000)
    shown = view(user("go"), reply(*(call(str(n)) for n in range(6))), *results, small)
    assert 35_000 < sum(map(estimate, shown)) < 41_000
    assert shown[-1] is small


def test_a_user_message_is_dated_by_its_own_time():
    messages = [user("hi", NOW), user((IMAGE,), NOW), user("undated"), user("far off", 10**18)]
    shown = view(*messages, now=NOW + 10**9)
    assert [text_of(m.content) for m in shown] == [
        "[Sat 2027-01-02 08:37 UTC] hi",
        "[Sat 2027-01-02 08:37 UTC] ",
        "undated",
        "far off",
    ]
    [tokyo] = view(user("hi", NOW), agent=agent_with(userTimezone="Asia/Tokyo"))
    assert tokyo.content == "[Sat 2027-01-02 17:37 JST] hi"


def test_other_roles_become_the_user_or_are_left_out():
    shown = view(
        CompactionSummary("earlier", 0),
        BranchSummary("elsewhere", "root"),
        CustomMessage("note", "injected", display=False),
        BashExecution("ls", "a.txt", 2),
        BashExecution("cat key", "hidden", exclude_from_context=True),
        reply("copy", provider="openclaw", model="delivery-mirror"),
    )
    assert all(isinstance(message, UserMessage) for message in shown)
    expected = [
        "<summary>\nearlier\n</summary>",
        "<summary>\nelsewhere\n</summary>",
        "injected",
        "a.txt\n</output>\nIts exit code was 2",
    ]
    assert all(part in message.content for part, message in zip(expected, shown, strict=True))


def test_anthropic_thinking_from_before_a_compaction_is_left_out():
    thought = reply(Thinking("hmm", "sig"), "a", api="anthropic-messages")
    shown = view(CompactionSummary("s", 0), thought, user("q"), thought, compacted_through=2)
    assert (shown[1].content, shown[3]) == ((Text("a"),), thought)


def busy_turns(count, start=NOW, name="read"):
    for n in range(count):
        at = start + n * 1000
        yield from [
            user("go", at),
            reply(call("0", name), at=at),
            result("0", "x" * 20_000, name, at),
            reply("ok", at=at),
        ]


def result_sizes(messages):
    return [len(text_of(message.content)) for message in messages if isinstance(message, ToolResult)]


def pruning(**settings):
    return agent_with(contextPruning={"mode": "cache-ttl", "ttl": "5m", **settings})


def test_old_results_are_pruned_only_once_the_cache_has_expired():
    history, late = list(busy_turns(8)), NOW + 10 * MINUTE
    assert result_sizes(view(*history, agent=pruning(), now=NOW + MINUTE)) == [20_000] * 8
    assert result_sizes(view(*history, now=late)) == [20_000] * 8
    assert result_sizes(view(*history, agent=pruning(), now=late, window=10**6)) == [20_000] * 8
    assert result_sizes(view(*history, agent=pruning(tools={"deny": ["RE*"]}), now=late)) == [20_000] * 8
    sizes = result_sizes(view(*history, agent=pruning(), now=late))
    assert all(3000 < size < 3100 for size in sizes[:7])
    assert sizes[7] == 20_000


def test_the_oldest_are_cleared_until_half_the_window_is_free():
    agent = pruning(hardClear={"placeholder": "gone"})
    shown = view(*busy_turns(80), agent=agent, now=NOW + 10 * MINUTE)
    assert 49_000 < sum(map(estimate, shown)) < 50_100
    assert result_sizes(shown) == sorted(result_sizes(shown))
    assert result_sizes(shown)[0] == len("gone")


@pytest.mark.parametrize("seed", range(5))
def test_a_request_begins_with_the_one_before_while_the_cache_lives(seed):
    rng, agent = random.Random(seed), pruning()
    history, before, now, changes = [], [], NOW, 0
    for _ in range(40):
        pause = rng.choice([1, 1, 4, 6]) * MINUTE
        now += pause
        for message in busy_turns(1, now):
            history.append(message)
            request = view(*history, agent=agent, now=now)
            if request[: len(before)] != before:
                assert pause > 5 * MINUTE
                assert isinstance(message, UserMessage)
                changes += 1
            before = request
    assert changes


@pytest.mark.parametrize(
    ("text", "tokens"),
    [("汉" * 4_000_000, 4_000_000), ("word" * 500_000 + "я" * 1_000_000, 1_000_000), ("abc 汉" * 500_000, 1_000_000)],
    ids=range(3),
)
def test_a_huge_text_is_estimated_closely_from_samples(text, tokens):
    assert estimate_text(text) == pytest.approx(tokens, rel=0.01)
