import base64
import random
import re
from itertools import pairwise

import pytest

from clawtrio.context.mend import INTERRUPTED_RESULT, STOPPED_NOTE, mend
from clawtrio.messages import (
    AssistantMessage,
    Image,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    UserMessage,
    text_of,
)
from tests.support.histories import PNG, call, reply, result, user

COMPLETIONS, RESPONSES = "openai-completions", "openai-responses"
ANTHROPIC, GOOGLE = "anthropic-messages", "google-generative-ai"
TARGETS = [(COMPLETIONS, "m"), (COMPLETIONS, "devstral"), (RESPONSES, "m"), (ANTHROPIC, "m"), (GOOGLE, "m"), ("x", "m")]


def mended(*messages, api=COMPLETIONS, model="m", sees_images=True, **options):
    return mend(messages, api=api, provider="p", model=model, sees_images=sees_images, **options)


def texts(messages):
    return [text_of(message.content) for message in messages]


def test_a_sound_history_is_passed_on_as_the_same_objects():
    history = [user("a"), reply("b", call("call_1")), result("call_1"), reply("c"), user((Image(PNG, "image/png"),))]
    assert all(one is other for one, other in zip(history, mended(*history), strict=True))


def test_a_stopped_request_is_marked_and_its_half_call_dropped():
    half = reply("I will", ToolCall("1", "exec", {}, partial_args='{"comm'), stop="aborted")
    assert mended(user("delete it"), half, result("1"), user("hi")) == [user(f"delete it\n\n{STOPPED_NOTE}\n\nhi")]


def test_a_request_that_is_being_resumed_is_not_marked_as_stopped():
    assert mended(user("go"), reply("I wi", stop="aborted")) == [user("go")]
    assert texts(mended(user("go"), reply(stop="aborted"), reply("ok"), user("more"))) == ["go", "ok", "more"]


@pytest.mark.parametrize(
    "bad",
    [
        reply("400 Bad Request", stop="error"),
        reply(),
        reply(" \n"),
        reply(Thinking("hmm", "c2ln"), stop="length"),
        reply(ToolCall("1", "exec", {}, partial_args="{"), stop="length"),
        reply("Status: fine", provider="openclaw", model="gateway-injected"),
        result("nobody-called"),
    ],
)
def test_what_is_no_answer_is_not_replayed(bad):
    assert mended(user("a"), bad, user("b")) == [user("a\n\nb")]


def test_a_call_with_broken_arguments_keeps_the_error_that_it_got():
    broken = reply(ToolCall("1", "read", {}, partial_args="{oops"))
    assert mended(user("a"), broken, result("1", "not JSON"))[1:] == [reply(call("1")), result("1", "not JSON")]


def test_each_call_gets_one_result_straight_after_it():
    calls = reply(call("a"), call("b"), call("c"))
    out = mended(user("go"), calls, result("b", "B"), user("also"), result("a", "A"), result("a", "again"))
    assert texts(out[2:]) == ["A", "B", INTERRUPTED_RESULT, "also"]
    assert out[4].is_error


def test_reused_ids_are_told_apart():
    again = reply(call("0"), call("0"))
    out = mended(user("go"), reply(call("0")), again, result("0", "second"), result("0", "third"))
    pairs = [(m.tool_call_id, text_of(m.content)) for m in out if isinstance(m, ToolResult)]
    assert pairs == [("0", INTERRUPTED_RESULT), ("c00000001", "second"), ("c00000002", "third")]


def test_thinking_goes_back_only_signed_and_only_to_its_own_model():
    good, secret = Thinking(" a ", "sig"), Thinking("", "opaque", redacted=True)
    history = [user("q"), reply(good, Thinking("unsigned"), secret, "answer", api=ANTHROPIC), user("r")]
    assert mended(*history, api=ANTHROPIC)[1].content == (good, secret, Text("answer"))
    assert mended(*history, api=ANTHROPIC, model="other")[1].content == (Text("answer"),)
    assert mended(*history, api=ANTHROPIC, keep_thinking=False)[1].content == (Text("answer"),)


def test_responses_item_ids_go_back_only_with_their_reasoning():
    history = [user("q"), reply(Thinking("", "{}"), call("call_1|fc_1"), api=RESPONSES), result("call_1|fc_1")]
    assert mended(*history, api=RESPONSES) == history
    assert mended(*history, api=RESPONSES, model="other")[1].content == (call("call_1"),)


def png(width):
    return base64.b64encode(base64.b64decode(PNG)[:16] + width.to_bytes(4) + bytes(20)).decode()


@pytest.mark.parametrize(
    ("data", "options", "marker"),
    [
        pytest.param(PNG, {"sees_images": False}, "cannot see", id="blind"),
        pytest.param("bm90IGFuIGltYWdl", {}, "format", id="garbage"),
        pytest.param("R0lGODlh", {"api": GOOGLE}, "format", id="gif"),
        pytest.param(PNG[:32] + "A" * 6_000_000, {"api": ANTHROPIC}, "too large", id="heavy"),
        pytest.param(png(9000), {"api": ANTHROPIC}, "too large", id="wide"),
    ],
)
def test_an_image_that_would_be_refused_becomes_a_marker(data, options, marker):
    [message] = mended(user((Image(data, "image/png"),)), **options)
    [block] = message.content
    assert marker in block.text


def test_an_image_is_sent_under_its_real_type():
    assert mended(user((Image(PNG, "image/jpeg"),))) == [user((Image(PNG, "image/png"),))]


IDS = ["0", "0", "call_1", "", "c00000002", "call_2|fc_2", "call_3|bad id", "functions.read:0", "x" * 70, "Abc123xyz"]


def random_steps(rng, api, model):
    """Steps of a damaged conversation. A request may be made after any of them."""
    contents = ["hi", "", " ", (), (Text(""),), (Image(PNG, "image/png"), Text("look")), (Text("a"), Text("b"))]
    for _ in range(25):
        if rng.random() < 0.4:
            yield [user(rng.choice(contents))]
            continue
        calls = [
            ToolCall(rng.choice(IDS), rng.choice(["read", "", "a b"]), {}, rng.choice([None, "c2ln", "?"]), partial)
            for partial in rng.choices([None, None, "{"], k=rng.choice([0, 0, 1, 3]))
        ]
        words = ["ok", "", Text("ok", "?"), Thinking("t"), Thinking("t", "c2ln"), Thinking("t", "?")]
        blocks = [*rng.choices(words, k=rng.randrange(3)), *calls]
        rng.shuffle(blocks)
        results = [result(c.id, rng.choice(["out", ""])) for c in calls for _ in range(rng.choice([0, 1, 1, 2]))]
        rng.shuffle(results)
        stop = rng.choice(["stop", "toolUse", "length", "stop", "error", "aborted"])
        yield [reply(*blocks, stop=stop, api=api, model=rng.choice([model, "other"])), *results, result("orphan")]


def assert_valid(messages, api, model):
    id_form = {RESPONSES: r"[\w-]{1,64}(\|fc_[\w-]+)?"}.get(api, r"[\w-]{1,40}")
    ids, owed = [], []
    for message in messages:
        blocks = (Text(message.content),) if isinstance(message.content, str) else message.content
        assert blocks
        assert all(block.text.strip() for block in blocks if isinstance(block, Text))
        if isinstance(message, ToolResult):
            assert (message.tool_call_id, message.tool_name) == owed.pop(0)
            continue
        assert not owed
        if isinstance(message, AssistantMessage):
            assert message.stop_reason not in ("error", "aborted")
            assert not isinstance(blocks[-1], Thinking)
            assert_signatures_valid(message, api, model)
            owed = [(c.id, c.name) for c in message.tool_calls]
            ids += [c.id.partition("|")[0] for c in message.tool_calls]
            assert all(re.fullmatch("[A-Za-z0-9]{9}" if model == "devstral" else id_form, id_) for id_, _ in owed)
            assert all(re.fullmatch(r"[\w-]{1,64}", name) for _, name in owed)
    assert not owed
    assert len(ids) == len(set(ids))
    if api != RESPONSES:
        roles = "".join({UserMessage: "u", AssistantMessage: "a", ToolResult: "t"}[type(m)] for m in messages)
        assert re.fullmatch("u(a(t+|u))*" if model == "devstral" else "u(a(t+u?|u))*", roles), roles


def assert_signatures_valid(message, api, model):
    for block in message.content:
        names = ("thinking_signature", "text_signature", "thought_signature")
        signature = next(getattr(block, name) for name in names if hasattr(block, name))
        if signature or isinstance(block, Thinking):
            assert message.model == model
            assert signature in {GOOGLE: (None, "c2ln"), COMPLETIONS: (None, "c2ln", "?")}.get(api, ("c2ln", "?"))


@pytest.mark.parametrize(("api", "model"), TARGETS)
def test_any_history_gives_a_valid_request_that_begins_with_the_one_before(api, model):
    for seed in range(60):
        history, requests = [], []
        for step in random_steps(random.Random(seed), api, model):
            history += step
            request = mended(*history, api=api, model=model)
            assert_valid(request, api, model)
            if request and text_of(request[-1].content) != "(continue)":
                requests.append(request)
        for before, after in pairwise(requests):
            last = len(before) - 1
            assert after[:last] == before[:last], seed
            # Only a last user message can change, and only by growing.
            assert after[last] == before[last] or isinstance(before[last], UserMessage), seed
            assert text_of(after[last].content).startswith(text_of(before[last].content)), seed
