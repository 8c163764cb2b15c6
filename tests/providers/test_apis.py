"""What holds for every API, each against its strict fake."""

import base64
import json
import random
import struct
import zlib

import msgspec
import pytest
import trio

from clawtrio.errors import ModelError
from clawtrio.messages import AssistantMessage, Image, Text, Thinking, ToolResult, UserMessage, text_of
from tests.support.asking import NOW_MS, WEATHER, open_asker
from tests.support.model_rules import OLLAMA
from tests.support.model_servers import API_KEY, APIS, GEMINI, open_model_server


def png():
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    head = chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 8, 0, 0, 0, 0))
    file = b"\x89PNG\r\n\x1a\n" + head + chunk(b"IDAT", zlib.compress(b"\0\0")) + chunk(b"IEND", b"")
    return Image(base64.b64encode(file).decode(), "image/png")


def result_of(call, *content):
    return ToolResult(call.id, call.name, content or (Text("Sunny"),), is_error=False)


def stored(message):
    return msgspec.json.decode(msgspec.json.encode(message), type=AssistantMessage)


@pytest.fixture(params=[*APIS, OLLAMA])
def api(request):
    return request.param


@pytest.fixture
async def server():
    async with open_model_server(lambda call: call.say("Done.")) as server:
        yield server


@pytest.fixture
async def ask(server, api, tmp_path):
    price = {"input": 2, "output": 10, "cacheRead": 0.5}
    async with open_asker(tmp_path, server.config(api, reasoning=True, input=["text", "image"], cost=price)) as ask:
        yield ask


async def test_text_is_streamed_counted_and_priced(server, ask, api):
    server.script = lambda call: call.say("Mer", "haba\u2028", "🌍", prompt_tokens=1000, cached_tokens=400)
    answer = await ask("Selam")

    assert [delta.text for delta in ask.deltas] == ["Mer", "haba\u2028", "🌍"]
    assert (text_of(answer.content), answer.stop_reason, answer.timestamp) == ("Merhaba\u2028🌍", "stop", NOW_MS)
    assert (answer.api, answer.provider, answer.model) == (api, "fake", "m")
    if api == OLLAMA:  # It does not say what was cached.
        assert msgspec.structs.astuple(answer.usage)[:5] == (1000, 7, 0, 0, 1007)
    else:
        assert msgspec.structs.astuple(answer.usage)[:5] == (600, 7, 400, 0, 1007)
        assert msgspec.structs.astuple(answer.usage.cost) == pytest.approx((0.0012, 0.00007, 0.0002, 0, 0.00147))
    (call,) = server.calls
    assert (call.system, call.news, call.key) == ("You are helpful.", "Selam", API_KEY)


async def test_thinking_and_a_batch_of_tools_go_back_as_they_came(server, ask):
    async def two_cities(call):
        await call.think("Two cities, so two calls.")
        await call.part("Looking.")
        await call.add_tool_call("get_weather", {"city": "İzmir"})
        await call.use("get_weather", city="Oslo")

    server.script = two_cities
    first = stored(await ask("Weather?", tools=[WEATHER], thinking="high"))
    assert ask.streamed("thinking") == first.content[0].thinking == "Two cities, so two calls."
    assert [call.arguments for call in first.tool_calls] == [{"city": "İzmir"}, {"city": "Oslo"}]
    assert first.stop_reason == "toolUse"

    server.script = lambda call: call.say("Done.")
    results = [result_of(call, Text(call.arguments["city"])) for call in first.tool_calls]
    await ask("Weather?", first, *results, tools=[WEATHER], thinking="high")
    _, said, *answers = server.calls[1].turns
    assert (said.thinking, said.text, len(said.calls)) == ("Two cities, so two calls.", "Looking.", 2)
    assert [(turn.role, turn.text) for turn in answers] == [("tool", "İzmir"), ("tool", "Oslo")]
    assert server.calls[1].tools == ["get_weather"]


async def test_images_of_users_and_of_tools_arrive(server, ask):
    server.script = lambda call: call.use("get_weather")
    question = UserMessage((Text("Where is this?"), png()))
    first = await ask(question, tools=[WEATHER])
    await ask(question, first, result_of(first.tool_calls[0], png()), tools=[WEATHER])
    assert [sum(turn.images for turn in call.turns) for call in server.calls] == [1, 2]


async def test_arguments_that_are_cut_short_are_kept_as_text(server, ask, api):
    if api in (GEMINI, OLLAMA):
        pytest.skip("It sends arguments whole")

    async def run_out(call):
        await call.add_tool_call("get_weather", '{"city": "Os')
        await call.finish(cut_short=True)

    server.script = run_out
    answer = await ask(tools=[WEATHER])
    assert [(call.arguments, call.partial_args) for call in answer.tool_calls] == [({}, '{"city": "Os')]
    assert answer.stop_reason == "length"


async def test_halves_of_a_character_are_joined_and_lone_ones_replaced(server, ask):
    server.script = lambda call: call.say("a\ud83d", "\ude00b\udc00", "c\ud83d")
    answer = await ask("cut \ud83d here")
    assert ask.streamed() == text_of(stored(answer).content) == "a😀b\ufffdc\ufffd"
    assert server.calls[0].news == "cut \ufffd here"


async def test_a_prompt_over_the_window_is_an_overflow(server, ask):
    server.window = 100
    with pytest.raises(ModelError) as caught:
        await ask("word " * 200)
    assert (caught.value.fault, server.overflows) == ("overflow", 1)


@pytest.mark.parametrize("ending", ["cut off", "ends early", "error event"])
async def test_a_stream_that_breaks_is_taken_back_and_asked_again(server, ask, ending):
    async def break_once(call):
        if len(server.calls) > 1:
            return await call.say("Whole.")
        await call.part("Hal")
        endings = {"cut off": call.cut_off, "ends early": lambda: call.send(end=True)}
        return await endings.get(ending, lambda: call.fail(500))()

    server.script = break_once
    assert text_of((await ask()).content) == ask.streamed() == "Whole."


async def test_a_refused_signature_is_left_out_on_a_second_try(server, ask, api):
    async def think(call):
        await call.think("Hmm.")
        await call.use("get_weather", city="Oslo")

    server.script = think
    first = await ask(tools=[WEATHER], thinking="low")

    async def refuse_thinking(call):
        if any(turn.thinking for turn in call.turns):
            await call.fail(400, "Invalid `signature` in `thinking` block")
        else:
            await call.say("Done.")

    server.script = refuse_thinking
    answer = await ask("hi", first, result_of(first.tool_calls[0]), tools=[WEATHER], thinking="low")
    assert (text_of(answer.content), len(server.calls)) == ("Done.", 3)


async def test_cancelling_hangs_up(server, ask):
    server.script = None
    async with trio.open_nursery() as nursery:
        nursery.start_soon(ask)
        call = await server.next_call()
        await call.part("So")
        nursery.cancel_scope.cancel()
    with trio.fail_after(10):
        await call.hung_up.wait()


async def test_a_request_begins_with_the_one_before_on_the_same_connection(server, ask):
    first = await ask("One")
    await ask("One", first, "Two")

    def history(call):
        items = next(call.body[name] for name in ("messages", "input", "contents") if name in call.body)
        return json.dumps(items).replace(', "cache_control": {"type": "ephemeral"}', "")

    assert history(server.calls[1]).startswith(history(server.calls[0]).removesuffix("]"))
    assert server.connections == 1


@pytest.mark.parametrize("seed", range(4))
async def test_a_conversation_can_change_its_api_at_any_step(server, tmp_path, seed):
    rng = random.Random(seed)

    async def anything(call):
        if rng.random() < 0.5:
            await call.think("Hmm.")
        for _ in range(rng.choice([0, 0, 1, 3])):
            await call.add_tool_call("get_weather", {"city": "Oslo"})
        await call.say("Text.")

    server.script = anything
    history = [UserMessage("Begin")]
    for _ in range(25):
        config = server.config(rng.choice([*APIS, OLLAMA]), models=[rng.choice("ab")], reasoning=True)
        async with open_asker(tmp_path, config) as ask:
            answer = stored(await ask(*history, tools=[WEATHER], thinking=rng.choice(["off", "high"])))
        history += [answer, *map(result_of, answer.tool_calls)]
        if not answer.tool_calls or rng.random() < 0.3:
            history.append(UserMessage("More"))
    assert len(server.calls) == 25
    assert any(isinstance(block, Thinking) for message in history[1:] for block in message.content)


@pytest.mark.parametrize(
    ("status", "words", "most", "sent"),
    [
        (400, "At least one of the image dimensions exceed max allowed size for many-image requests", 2, [3, 2]),
        (400, "Request payload size exceeds the limit: 20971520 bytes.", 1, [3, 2, 1]),
        (500, "image input is not supported", 0, [3, 2, 1, 0]),
    ],
)
async def test_refused_images_are_left_out_the_oldest_first(server, ask, status, words, most, sent):
    question = UserMessage((Text("Where is this?"), png()))
    server.script = lambda call: call.say("In Oslo.")
    reply = await ask(question)
    server.script = lambda call: call.use("get_weather")
    use = await ask(question, reply, question, tools=[WEATHER])

    def images(call):
        return sum(turn.images for turn in call.turns)

    server.script = lambda call: call.fail(status, words) if images(call) > most else call.say("Done.")
    await ask(question, reply, question, use, result_of(use.tool_calls[0], png()), tools=[WEATHER])
    assert list(map(images, server.calls[2:])) == sent
    assert "An image is left out" in server.calls[-1].text
