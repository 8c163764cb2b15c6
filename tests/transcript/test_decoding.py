import json
import random

import msgspec
import pytest

from clawtrio.messages import CustomMessage, Message, Text, ToolCall, ToolResult, Usage, UserMessage
from clawtrio.transcript.branch import read_branch
from clawtrio.transcript.history import context_json, read_history
from clawtrio.transcript.source import BytesSource
from clawtrio.transcript.texts import read_texts, read_tree
from tests.support.transcripts import entry, jsonl, random_lines, said, source_of


def decoded(message):
    """What becomes of a message between two others, which must both survive it."""
    text = message if isinstance(message, bytes) else json.dumps(message).encode()
    line = json.dumps(entry("message", "b", "a", message="@")).encode().replace(b'"@"', text)
    first, *middle, last = read_branch(source_of(said("a", None), line, said("c", "b"))).items
    assert (first.entry_id, last.entry_id) == ("a", "c")
    return middle[0].message if middle else None


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({"role": "user", "content": None, "timestamp": None}, UserMessage("")),
        ({"role": "user", "content": "hi", "timestamp": 12.0, "extra": 1}, UserMessage("hi", 12)),
        ({"role": "user", "content": "a\ud83d b"}, UserMessage("a\ufffd b")),
        (b'{"role":"user","content":"a\xff b"}', UserMessage("a\ufffd b")),
        (b'{"role":"user","content":"hi","x":NaN,"y":1e999,"timestamp":%b}' % (b"9" * 5000), UserMessage("hi")),
        (
            {"role": "user", "content": [{"type": "audio"}, None, "a", {"type": "input_text", "text": "b"}]},
            UserMessage((Text("a"), Text("b"))),
        ),
        ({"role": "user", "content": {"type": "text", "text": "a"}}, UserMessage((Text("a"),))),
        ({"role": "toolResult", "toolCallId": 7, "content": "ok"}, ToolResult("7", "", (Text("ok"),), is_error=False)),
        ({"role": "hookMessage", "customType": "t", "content": "c"}, CustomMessage("t", "c", display=False)),
        ({"role": "narrator", "content": "hi"}, None),
        ({"role": ["user"]}, None),
        (None, None),
    ],
    ids=lambda value: str(value)[:40],
)
def test_odd_messages(stored, expected):
    assert decoded(stored) == expected


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (None, ()),
        ("words", (Text("words"),)),
        ([{"type": "toolCall", "id": "c", "name": "n", "arguments": None}], (ToolCall("c", "n", {}),)),
        ([{"type": "image", "data": ""}, {"type": "text", "text": "a", "textSignature": "s"}], (Text("a", "s"),)),
    ],
)
def test_odd_replies(content, expected):
    message = decoded({"role": "assistant", "content": content, "usage": {"input": 3.0, "output": None, "cost": 1}})
    assert (message.content, message.usage, message.model) == (expected, Usage(3), "")


@pytest.mark.parametrize(
    ("context_usage", "sizes"),
    [
        (None, (900, 950)),
        ({"state": "available", "promptTokens": 300, "totalTokens": 310}, (300, 310)),
        ({"state": "unavailable"}, (0, 0)),
    ],
)
def test_context_usage_wins(context_usage, sizes):
    usage = {"input": 100, "cacheRead": 800, "output": 50, "contextUsage": context_usage}
    found = decoded({"role": "assistant", "usage": usage}).usage
    assert (found.prompt, found.context) == sizes


@pytest.mark.parametrize("depth", [100, 150, 900, 20_000])
def test_deep_arguments_keep_the_message_and_can_be_encoded_again(depth):
    call = b'{"type":"toolCall","id":"c","name":"n","arguments":{"a":%b,"b":"]"}}' % (b"[" * depth + b"]" * depth)
    message = decoded(b'{"role":"assistant","content":[%b,{"type":"text","text":"after"}]}' % call)
    assert (message.content[0].arguments["b"], message.content[1]) == ("]", Text("after"))
    assert json.dumps(message.content[0].arguments).count("[") == min(depth, 187)


def test_every_reader_gives_clean_values_for_random_lines(tmp_path):
    path, messages = tmp_path / "session.jsonl", 0
    for text in random_lines(random.Random(3), 1200):
        path.write_bytes(data := jsonl(said("first", None), text))
        source = BytesSource(data)
        for item in read_branch(source).items:
            assert msgspec.json.decode(msgspec.json.encode(item.message), type=Message) == item.message
            messages += item.entry_id != "first"
        assert isinstance(msgspec.json.decode(context_json(path))["messages"], list)
        msgspec.json.encode([read_history(source, 5), list(read_texts(source)), read_tree(source, 5)])
    assert messages > 300
