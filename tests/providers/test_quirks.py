"""What is particular to one API, or to one of the servers that imitate it."""

import json

import pytest

from clawtrio.errors import ModelError
from clawtrio.messages import Text, Thinking, ToolCall, ToolResult, UserMessage, text_of
from clawtrio.providers import anthropic, openai_chat, openai_responses
from clawtrio.providers.api import Model, Request
from clawtrio.providers.gemini_schema import gemini_schema
from clawtrio.providers.remote import Access
from tests.support.asking import WEATHER, open_asker
from tests.support.model_rules import Refusal, check_gemini_schema, validate, wire_body
from tests.support.model_servers import ANTHROPIC, APIS, CHAT, GEMINI, RESPONSES, open_model_server

DONE = b"data: [DONE]\n\n"


@pytest.fixture
async def server():
    async with open_model_server() as server:
        yield server


async def answer_to(server, tmp_path, events, api=CHAT, *messages, **settings):
    server.script = lambda call: call.send(*events, end=True)
    async with open_asker(tmp_path, server.config(api, **settings)) as ask:
        return await ask(*messages)


def delta(finish=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish}]}


def call(arguments, name=None, **fields):
    return delta(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


def result_of(answer):
    return ToolResult(answer.tool_calls[0].id, "f", (Text("ok"),), is_error=False)


@pytest.mark.parametrize(
    "events",
    [
        [
            call('{"n":', "f", index=0, id="a"),
            call('{"n":', "f", index=1, id="b"),
            call("1}", index=0),
            call("2}", index=1),
        ],
        [call('{"n":1}', "f", index=0, id="a"), call('{"n":2}', "f", index=0, id="b")],
        [call('{"n":1}', "f", index=0, id="a"), call('{"n":2}', "f", index=1, id="a")],
        [call({"n": 1}, "f"), call({"n": 2}, "f")],
        [call('{"n":', "f", id="a"), call("1}", "f", id="x"), call("", "f", id="b"), call('{"n":2}', "", id="")],
    ],
    ids=["interleaved", "one index", "one id", "objects with no id or index", "name repeated"],
)
async def test_two_calls_however_they_are_streamed(server, tmp_path, events):
    answer = await answer_to(server, tmp_path, [*events, delta("stop")])
    assert [(call.name, call.arguments) for call in answer.tool_calls] == [("f", {"n": 1}), ("f", {"n": 2})]
    assert len({call.id for call in answer.tool_calls} - {""}) == 2
    assert answer.stop_reason == "toolUse"


@pytest.mark.parametrize(("raw", "partial"), [("", None), ("null", None), ("[1]", "[1]"), ("{'a': 1}", "{'a': 1}")])
async def test_arguments_that_are_not_an_object(server, tmp_path, raw, partial):
    answer = await answer_to(server, tmp_path, [call(raw, "f", id="a"), DONE])
    assert answer.content == (ToolCall("a", "f", {}, partial_args=partial),)


@pytest.mark.parametrize(
    "events",
    [
        [{"choices": []}, delta(content=None), delta(content="Hi"), b"data:\n\n", DONE],
        [delta("stop", content="Hi") | {"id": None, "usage": None}],
        [delta(content=[{"type": "text", "text": "Hi"}]), delta("eos")],
        [delta(content="\n<th"), delta(content="ink>Hm</thi"), delta(content="nk>\n"), delta("stop", content="\nHi")],
    ],
)
async def test_text_however_it_is_streamed(server, tmp_path, events):
    assert text_of((await answer_to(server, tmp_path, events)).content) == "Hi"


@pytest.mark.parametrize("text", ["<th", "<table>", "Write <think> first", " <b>"])
async def test_text_that_only_resembles_a_thinking_tag_is_kept(server, tmp_path, text):
    assert (await answer_to(server, tmp_path, [*(delta(content=char) for char in text), DONE])).content == (Text(text),)


async def test_a_server_that_does_not_stream(server, tmp_path):
    body = json.dumps({"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]})
    server.script = lambda call: call.respond(200, body, {"content-type": "application/json"})
    async with open_asker(tmp_path, server.config()) as ask:
        assert text_of((await ask()).content) == ask.streamed() == "Hi"


async def test_an_answer_that_used_every_token_allowed_was_cut_short(server, tmp_path):
    server.script = lambda call: call.say("Once upon", output_tokens=16)
    async with open_asker(tmp_path, server.config(RESPONSES)) as ask:
        assert (await ask(max_tokens=16)).stop_reason == "length"


@pytest.mark.parametrize(
    ("path", "model", "window"),
    [
        ("/", {}, 32_768),
        ("/v1", {"contextWindow": 8192}, 8192),
        ("/api", {"contextWindow": 131_072, "contextTokens": 16_000}, 16_000),
        ("", {"contextWindow": 131_072, "params": {"num_ctx": 4096}}, 4096),
    ],
)
async def test_ollama_is_told_the_window_that_the_session_compacts_for(server, tmp_path, path, model, window):
    server.script = lambda call: call.say("Hi")
    provider = {"baseUrl": server.url + path, "models": [{"id": "m", **model}]}
    async with open_asker(tmp_path, {"models": {"providers": {"ollama": provider}}}) as ask:
        await ask()
        assert ask.models.chain(ask.agent)[0].context_window == window
    [call] = server.calls
    assert (call.path, call.key, call.body["options"]["num_ctx"]) == ("/api/chat", "", window)


async def test_lines_of_json_may_be_cut_anywhere(server, tmp_path):
    stream = '{"message": {"content": "Gün"}}\r\n\n{"message": {"content": "aydın"}, "done": true}'.encode()
    answer = await answer_to(server, tmp_path, [bytes([byte]) for byte in stream], "ollama")
    assert text_of(answer.content) == "Günaydın"


async def test_an_answer_that_anthropic_says_to_discard_runs_no_tool(server, tmp_path):
    events = [
        {"type": "content_block_start", "index": 0, "content_block": {"type": "tool_use", "id": "a", "name": "f"}},
        {"type": "message_delta", "delta": {"stop_reason": "schema_enforcement_failed"}},
    ]
    with pytest.raises(ModelError, match="schema_enforcement_failed"):
        await answer_to(server, tmp_path, events, ANTHROPIC)


@pytest.mark.parametrize(
    ("module", "base_url", "tiers"),
    [
        (openai_responses, "https://api.openai.com/v1", ["priority", None, None]),
        (openai_chat, "https://api.openai.com/v1", ["priority", None, None]),
        (openai_chat, "https://api.groq.com/openai/v1", [None, None, None]),
        (anthropic, "https://api.anthropic.com", ["auto", "standard_only", None]),
    ],
)
def test_fast_mode_is_a_service_tier(module, base_url, tiers):
    model = Model(provider="p", id="m", name="", api="", context_window=9000, max_tokens=100)
    requests = [Request(model=model, system="", messages=[UserMessage("hi")], fast=on) for on in (True, False, None)]
    assert [module.build(each, Access(base_url)).body.get("service_tier") for each in requests] == tiers


async def test_the_priority_tier_is_counted_at_its_price(server, tmp_path):
    last = delta("stop", content="Hi") | {"service_tier": "priority", "usage": {"prompt_tokens": 1000}}
    assert (await answer_to(server, tmp_path, [last], cost={"input": 1})).usage.cost.total == 0.002


async def test_compat_and_params_shape_the_request(server, tmp_path):
    compat = {"maxTokensField": "max_completion_tokens", "supportsUsageInStreaming": False, "thinkingFormat": "qwen"}
    params = {"temperature": 0, "extra_body": {"top_k": 5}}
    settings = {"compat": compat, "params": params, "reasoning": True, "headers": {"X-Team": "blue"}}
    await answer_to(server, tmp_path, [delta("stop", content="Hi")], **settings)
    body = server.calls[0].body
    assert {name: body[name] for name in body.keys() - {"model", "messages", "stream"}} == {
        "max_completion_tokens": 4096,
        "enable_thinking": False,
        "temperature": 0,
        "top_k": 5,
    }
    assert server.calls[0].headers["x-team"] == "blue"


async def test_openrouter_gets_its_reasoning_back_and_its_cost_is_kept(server, tmp_path):
    detail = {"type": "reasoning.text", "index": 0}
    events = [
        b": OPENROUTER PROCESSING\n\n",
        delta(reasoning="H", reasoning_details=[detail | {"text": "H"}]),
        delta(reasoning="m", reasoning_details=[detail | {"text": "m", "signature": "c2ln"}]),
        call("{}", "f", id="a"),
        delta("tool_calls") | {"usage": {"prompt_tokens": 9, "completion_tokens": 1, "cost": 0.25}},
    ]
    settings = {"provider": "openrouter", "models": ["anthropic/claude"]}
    first = await answer_to(server, tmp_path, events, **settings)
    assert (first.content[0], first.usage.cost.total) == (Thinking("Hm", "reasoning"), 0.25)
    await answer_to(server, tmp_path, events, CHAT, "hi", first, result_of(first), **settings)
    system, _, said, result = server.calls[1].body["messages"]
    assert said["reasoning_details"] == [detail | {"text": "Hm", "signature": "c2ln"}]
    assert system["content"][0]["cache_control"] == result["content"][0]["cache_control"] == {"type": "ephemeral"}


async def test_anthropic_keeps_redacted_thinking_and_marks_the_cache(server, tmp_path):
    usage = {"input_tokens": 3, "cache_creation_input_tokens": 50, "cache_read_input_tokens": 100, "output_tokens": 1}
    events = [
        {"type": "message_start", "message": {"id": "msg_1", "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "redacted_thinking", "data": "b3BhcXVl"}},
        {"type": "content_block_start", "index": 1, "content_block": {"type": "tool_use", "id": "a", "name": "f"}},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 9}},
        {"type": "message_stop"},
    ]
    first = await answer_to(server, tmp_path, events, ANTHROPIC)
    assert (first.usage.input, first.usage.cache_write, first.usage.total_tokens) == (3, 50, 162)
    await answer_to(server, tmp_path, events, ANTHROPIC, "hi", first, result_of(first))
    body = server.calls[1].body
    assert body["messages"][1]["content"][0] == {"type": "redacted_thinking", "data": "b3BhcXVl"}
    ends = [body["system"][-1], *(message["content"][-1] for message in body["messages"])]
    assert ["cache_control" in block for block in ends] == [True, True, False, True]


async def test_responses_are_stored_in_the_shapes_that_openclaw_reads(server, tmp_path):
    async def reply(call):
        await call.think("Hm")
        await call.part("Hi")
        await call.use("f")

    server.script = reply
    async with open_asker(tmp_path, server.config(RESPONSES)) as ask:
        thinking, text, tool_call = (await ask()).content
    assert json.loads(thinking.thinking_signature).keys() == {"id", "type", "summary", "encrypted_content"}
    assert (text.text_signature, tool_call.id) == ('{"v":1,"id":"msg_1_2"}', "call_1_2|fc_1_3")


@pytest.mark.parametrize(
    ("api", "event"),
    [
        (CHAT, delta("content_filter")),
        (ANTHROPIC, {"type": "message_delta", "delta": {"stop_reason": "refusal"}}),
        (RESPONSES, {"type": "response.incomplete", "response": {"incomplete_details": {"reason": "content_filter"}}}),
        (GEMINI, {"candidates": [{"finishReason": "SAFETY"}]}),
        (GEMINI, {"promptFeedback": {"blockReason": "OTHER"}}),
    ],
)
async def test_a_filtered_answer_is_an_error_and_is_not_asked_for_again(server, tmp_path, api, event):
    with pytest.raises(ModelError, match="The provider stopped the answer"):
        await answer_to(server, tmp_path, [event], api)
    assert len(server.calls) == 1


async def test_gemini_goes_on_after_a_finish_reason_that_says_nothing(server, tmp_path):
    pieces = [("One ", "FINISH_REASON_UNSPECIFIED"), ("two", "STOP")]
    chunks = [{"candidates": [{"content": {"parts": [{"text": text}]}, "finishReason": why}]} for text, why in pieces]
    assert text_of((await answer_to(server, tmp_path, chunks, GEMINI)).content) == "One two"


def body_for(api, model_id="m", thinking="off"):
    model = Model(provider="p", id=model_id, name="", api=api, context_window=99_000, max_tokens=32_000, reasoning=True)
    return wire_body(Request(model=model, system="", messages=[UserMessage("hi")], tools=[WEATHER], thinking=thinking))


ADAPTIVE = {"type": "adaptive", "display": "summarized"}


@pytest.mark.parametrize(
    ("api", "model_id", "level", "expected"),
    [
        (ANTHROPIC, "claude-haiku-4-5", "medium", {"thinking": {"type": "enabled", "budget_tokens": 8192}}),
        (ANTHROPIC, "claude-haiku-4-5", "off", {"thinking": None}),
        (ANTHROPIC, "claude-opus-4-8", "xhigh", {"thinking": ADAPTIVE, "output_config": {"effort": "xhigh"}}),
        (ANTHROPIC, "claude-sonnet-5", "off", {"thinking": {"type": "disabled"}}),
        (ANTHROPIC, "claude-fable-5", "off", {"thinking": ADAPTIVE, "output_config": {"effort": "low"}}),
        (ANTHROPIC, "claude-sonnet-5-5", "off", {"thinking": ADAPTIVE, "output_config": {"effort": "low"}}),
        ("ollama", "qwen3", "off", {"think": False}),
        ("ollama", "gpt-oss:20b", "xhigh", {"think": "high"}),
        (RESPONSES, "m", "xhigh", {"reasoning": {"effort": "high", "summary": "auto"}}),
        (CHAT, "m", "minimal", {"reasoning_effort": "low"}),
        (CHAT, "m", "off", {"reasoning_effort": None}),
        (GEMINI, "gemini-3.7-flash", "high", {"thinkingConfig": {"includeThoughts": True, "thinkingLevel": "HIGH"}}),
        (GEMINI, "gemini-2.5-flash", "off", {"thinkingConfig": {"includeThoughts": False, "thinkingBudget": 0}}),
    ],
)
def test_thinking_levels(api, model_id, level, expected):
    body = body_for(api, model_id, level)
    assert {name: body.get("generationConfig", body).get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("schema", "narrowed"),
    [
        ({"type": "string", "format": "uri", "$comment": "x"}, {"type": "string"}),
        ({"type": ["integer", "null"]}, {"type": "integer", "nullable": True}),
        ({"oneOf": [{"const": "a"}, {"enum": ["b"]}]}, {"type": "string", "enum": ["a", "b"]}),
        ({"enum": [1, 2]}, {"type": "integer", "description": "One of: 1, 2."}),
        ({"type": "array"}, {"type": "array", "items": {"type": "string"}}),
        ({"type": "object", "additionalProperties": True, "required": ["gone"]}, {"type": "object"}),
        ({"anyOf": [{"type": "string"}, {"type": "number"}]}, {"anyOf": [{"type": "string"}, {"type": "number"}]}),
        (
            {"allOf": [{"$ref": "#/$defs/Node"}], "description": "d"},
            {"type": "object", "properties": {"$ref": {"type": "object"}}, "description": "d"},
        ),
    ],
)
def test_schemas_are_narrowed_for_gemini(schema, narrowed):
    node = {"type": "object", "properties": {"$ref": {"$ref": "#/$defs/Node"}}}
    result = gemini_schema({"type": "object", "properties": {"p": schema}, "$defs": {"Node": node}})
    check_gemini_schema(result)
    assert result == {"type": "object", "properties": {"p": narrowed}}


@pytest.mark.parametrize("api", APIS)
async def test_the_fakes_refuse_a_call_or_a_result_that_stands_alone(server, tmp_path, api):
    server.script = lambda call: call.use("f")
    async with open_asker(tmp_path, server.config(api)) as ask:
        first = await ask(system="")
        await ask("hi", first, result_of(first), system="")
    body = server.calls[1].body
    name = next(name for name in ("messages", "input", "contents") if name in body)
    user, *pair = body[name]
    for half in pair:
        with pytest.raises(Refusal):
            validate(api, body | {name: [user, half, user]}, model="m")


async def test_gemini_gets_the_id_of_its_call_back_with_the_result(tmp_path):
    part = {"functionCall": {"id": "call_8f-2", "name": "get_weather", "args": {}}}
    chunk = {"candidates": [{"content": {"parts": [part]}, "finishReason": "STOP"}]}
    async with (
        open_model_server(lambda call: call.send(chunk, end=True)) as server,
        open_asker(tmp_path, server.config(GEMINI)) as ask,
    ):
        use = await ask(tools=[WEATHER])
        await ask("hi", use, ToolResult("call_8f-2", "get_weather", (Text("Sunny"),), False), tools=[WEATHER])
    _, call, result = (content["parts"][0] for content in server.calls[1].body["contents"])
    assert call["functionCall"]["id"] == result["functionResponse"]["id"] == "call_8f-2"


VENDOR_EFFORTS = [
    ("xai", "grok-4.7", [None, "low", "low", "medium", "high", "xhigh"]),
    ("xai", "grok-4.3", ["none", "low", "low", "medium", "high", "high"]),
    ("xai", "grok-4", [None] * 6),
    ("deepseek", "deepseek-v4-pro", [None, "low", "low", "medium", "high", "high"]),
    ("mistral", "mistral-medium-latest", [None, *["high"] * 5]),
    ("mistral", "magistral-medium-latest", [None] * 6),
]


@pytest.mark.parametrize(("provider", "model", "efforts"), VENDOR_EFFORTS)
async def test_each_thinking_level_is_sent_in_words_that_the_model_takes(server, tmp_path, provider, model, efforts):
    server.script = lambda call: call.say("Hi")
    settings = {"provider": provider, "models": [model], "reasoning": True, "params": {"temperature": 0.7}}
    async with open_asker(tmp_path, server.config(RESPONSES if provider == "xai" else CHAT, **settings)) as ask:
        for level in ("off", "minimal", "low", "medium", "high", "xhigh"):
            await ask(thinking=level)
    bodies = [each.body for each in server.calls]
    assert [body.get("reasoning_effort") or body.get("reasoning", {}).get("effort") for body in bodies] == efforts
    assert [body.get("temperature") for body in bodies] == [0.7] * 6


@pytest.mark.parametrize("signed", [{}, {"signature": "c2ln"}])
async def test_mistral_gets_its_thinking_back_as_it_sent_it(server, tmp_path, signed):
    def thought(text, **more):
        return {"type": "thinking", "thinking": [{"type": "text", "text": text}], **more}

    hello = {"type": "text", "text": "Hi"}
    events = [delta(content=[thought("H", **signed)]), delta("stop", content=[thought("m"), hello]), DONE]
    settings = {"provider": "mistral", "models": ["mistral-small-latest"]}
    first = await answer_to(server, tmp_path, events, **settings)
    await answer_to(server, tmp_path, events, CHAT, "hi", first, "again", **settings)
    assert server.calls[1].body["messages"][2] == {"role": "assistant", "content": [thought("Hm", **signed), hello]}


async def test_thinking_that_mistral_no_longer_takes_is_left_out(server, tmp_path):
    async def answer(call):
        if any(isinstance(message["content"], list) for message in call.body["messages"]):
            await call.fail(400, "Reasoning input is not enabled for this model")
        else:
            thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}
            await call.send(delta("stop", content=[thought, {"type": "text", "text": "Hi"}]), DONE, end=True)

    server.script = answer
    async with open_asker(tmp_path, server.config(provider="mistral", models=["mistral-medium-latest"])) as ask:
        assert text_of((await ask("hi", await ask(), "again")).content) == "Hi"


@pytest.mark.parametrize(
    ("reported", "total"),
    [
        ({"cost": 1}, 1),
        ({"cost": 0.25, "is_byok": False, "cost_details": {"upstream_inference_cost": 0.25}}, 0.25),
        ({"cost": 0.25, "is_byok": True, "cost_details": {"upstream_inference_cost": 5}}, 5.25),
    ],
)
async def test_openrouters_cost_includes_what_ones_own_key_is_charged(server, tmp_path, reported, total):
    events = [delta("stop", content="Hi") | {"usage": {"prompt_tokens": 9, **reported}}, DONE]
    assert (await answer_to(server, tmp_path, events, provider="openrouter")).usage.cost.total == total


async def test_xais_own_cost_is_kept(server, tmp_path):
    events = [
        {"type": "response.output_text.delta", "delta": "Hi"},
        {"type": "response.completed", "response": {"usage": {"input_tokens": 9, "cost_in_usd_ticks": 2_500_000_000}}},
    ]
    assert (await answer_to(server, tmp_path, events, RESPONSES, provider="xai")).usage.cost.total == 0.25
