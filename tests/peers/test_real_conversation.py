"""Whole conversations with a real model: tools, steering, a stop, a restart, and five windows' worth of turns."""

import random

import pytest

import clawtrio
from clawtrio import events
from clawtrio.testing import ScriptedModel, call
from tests.peers.conftest import REAL_MODEL_WINDOW
from tests.peers.real_model import serve_real_model
from tests.support.gateway import open_process, shown

pytestmark = pytest.mark.peers

MAIN = "agent:main:main"
SMALL_WINDOW = 1024
APIS = ["openai-completions", "openai-responses", "anthropic-messages"]
PROSE = "the harbour ferry leaves at nine and the baker sells warm bread to every traveller who asks politely"


def config_for(url, api="openai-completions", window=REAL_MODEL_WINDOW, tools=("get_weather",), max_tokens=60):
    model = {"id": "smol", "contextWindow": window, "maxTokens": max_tokens, "params": {"temperature": 0}}
    return {
        "models": {"providers": {"local": {"baseUrl": f"{url}/v1", "api": api, "models": [model]}}},
        "agents": {"defaults": {"model": "local/smol", "skipBootstrap": True}},
        "tools": {"allow": list(tools)},
    }


def get_weather(city: str) -> str:
    """The weather in a city."""
    return "Rain"


async def ask(engine, text):
    return await (await engine.submit(MAIN, text)).outcome()


async def show_how(state_dir, examples, **options):
    """A model this small calls a tool only after it has seen that done, so the conversation begins with a script."""
    script = ScriptedModel(*(step for _, tool_call in examples for step in (tool_call, "Done.")))
    async with clawtrio.open_engine(state_dir, model=script, **options) as engine:
        for question, _ in examples:
            await ask(engine, question)


async def test_the_library_runs_a_function_for_the_model_and_remembers(real_model, tmp_path):
    examples = [
        (f"What is the weather in {city}?", call("get_weather", city=city)) for city in ("Oslo", "Rome", "Bern")
    ]
    await show_how(tmp_path, examples, tools=[get_weather])
    async with clawtrio.open_engine(tmp_path, config=config_for(real_model), tools=[get_weather]) as engine:
        turn = await engine.submit(MAIN, "What is the weather in Paris?")
        calls = [event.arguments async for event in turn.events() if isinstance(event, events.ToolStarted)]
        assert calls[0] == {"city": "Paris"}
        outcome = await turn.outcome()
    assert outcome.status == "answered"
    assert outcome.input_tokens > outcome.output_tokens > 0


async def test_a_person_uses_a_tool_steers_stops_restarts_and_carries_on(real_model, tmp_path):
    names = ("one.txt", "two.txt", "three.txt", "four.txt")
    (tmp_path / "workspace").mkdir()
    for name in names:
        (tmp_path / "workspace" / name).write_text(f"This is {name}.")
    await show_how(tmp_path, [(f"Read the file {name}", call("read", path=name)) for name in names[:-1]])

    async with open_process(tmp_path, config_for(real_model, tools=["read"])) as gateway:
        client = await gateway.connect(caps=["tool-events"])
        first = await client.send("Read the file four.txt")
        steer = await client.send("Thank you.")
        assert (await client.end_of(steer))["answeredBy"] == first
        result = await client.event("agent", lambda event: event["data"].get("phase") == "result")
        assert "This is four.txt." in shown(result["data"]["result"])

        stopped = await client.send("Write a long story about a harbour.")
        await client.event("agent", lambda event: event["runId"] == stopped)
        assert (await client.call("chat.abort", sessionKey=MAIN))["runIds"] == [stopped]
        interrupted = await client.send("What is the capital of France?")

    async with open_process(tmp_path) as gateway:  # The first was killed with that message unanswered.
        client = await gateway.connect()
        assert (await client.call("agent.wait", runId=interrupted))["status"] == "ok"
        history = [shown(row) for row in (await client.call("chat.history", sessionKey=MAIN))["messages"]]
    assert "Read the file four.txt" in history
    assert history.count("What is the capital of France?") == 1


@pytest.fixture(scope="module")
def small_window_model(tmp_path_factory):
    yield from serve_real_model(SMALL_WINDOW, tmp_path_factory)


@pytest.mark.parametrize("api", APIS)
async def test_five_windows_of_conversation_go_on_through_overflows_and_summaries(small_window_model, tmp_path, api):
    rng, seen, turns, words = random.Random(1), [], 11, 235
    assert 2 * turns * words > 5 * SMALL_WINDOW  # A word is a token at least.
    # The first half believes in a larger window than the real one, and so runs into the server's own overflow error.
    for window in (3 * SMALL_WINDOW, SMALL_WINDOW):
        config = config_for(small_window_model, api, window, tools=["none"], max_tokens=12)
        async with clawtrio.open_engine(tmp_path, config=config) as engine:
            with engine.listen(seen.append):
                for _ in range(turns):
                    outcome = await ask(engine, f"Remember: {' '.join(rng.choices(PROSE.split(), k=words))}. Say OK.")
                    assert outcome.status in ("answered", "silent"), outcome.reason
            row = await engine.sessions.get(MAIN)
    assert {event.trigger for event in seen if isinstance(event, events.CompactionStarted)} == {"overflow", "threshold"}
    assert row.compaction_count >= 5
