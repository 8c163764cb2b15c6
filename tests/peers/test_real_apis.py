"""The three APIs that llama.cpp serves, with a real model behind them."""

import pytest

from clawtrio.errors import ModelError
from clawtrio.messages import AssistantMessage, Text, ToolCall, ToolResult, Usage, UserMessage, text_of
from tests.support.asking import WEATHER, open_asker

pytestmark = pytest.mark.peers


@pytest.fixture(params=["openai-completions", "openai-responses", "anthropic-messages"])
async def ask(request, real_model, tmp_path):
    model = {"id": "smol", "contextWindow": 4096, "maxTokens": 80, "params": {"temperature": 0}}
    provider = {"baseUrl": f"{real_model}/v1", "api": request.param, "models": [model]}
    async with open_asker(tmp_path, {"models": {"providers": {"local": provider}}}) as ask:
        yield ask


def said(block):
    return AssistantMessage(content=(block,), api="", provider="", model="", usage=Usage(), stop_reason="stop")


async def test_a_conversation_has_text_and_usage(ask):
    question = UserMessage("What is the capital of France?")
    first = await ask(question)
    assert "Paris" in text_of(first.content)
    assert ask.streamed() == text_of(first.content)
    assert 10 < first.usage.prompt < 100
    assert 0 < first.usage.output <= 80

    second = await ask(question, first, UserMessage("And the capital of Italy?"))
    assert "Rome" in text_of(second.content)
    assert first.usage.prompt + first.usage.output < second.usage.prompt < 250


async def test_a_tool_is_called_and_its_result_is_read(ask):
    history = []
    for city in ("Oslo", "Rome"):  # A model this small calls a tool only after it has seen that done.
        example = ToolCall(f"call{city}", "get_weather", {"city": city})
        result = ToolResult(example.id, example.name, (Text("Rain"),), is_error=False)
        history += [f"What is the weather in {city}?", said(example), result, said(Text("Rain."))]
    history.append("What is the weather in Paris?")
    first = await ask(*history, system="", tools=[WEATHER])
    call = first.tool_calls[0]
    assert (first.stop_reason, call.name, call.arguments) == ("toolUse", "get_weather", {"city": "Paris"})

    result = ToolResult(call.id, call.name, (Text("Sunny, 21 degrees. " * 20),), is_error=False)
    second = await ask(*history, first, result, system="", tools=[WEATHER])
    assert second.usage.prompt > first.usage.prompt + 100


async def test_a_prompt_over_the_window_is_an_overflow(ask):
    with pytest.raises(ModelError, match="exceeds the available context size") as caught:
        await ask(UserMessage("many words " * 3000))
    assert caught.value.fault == "overflow"
