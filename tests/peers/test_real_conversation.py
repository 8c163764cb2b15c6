"""Whole conversations with a real model: tools, steering, a stop, a restart, and five windows' worth of turns."""

import random

import pytest

import clawtrio
from clawtrio import events
from tests.peers.conftest import REAL_MODEL_WINDOW

pytestmark = pytest.mark.peers

MAIN = "agent:main:main"
APIS = ["openai-completions", "openai-responses", "anthropic-messages"]
PROSE = "the harbour ferry leaves at nine and the baker sells warm bread to every traveller who asks politely"


def config_for(url, api="openai-completions", window=REAL_MODEL_WINDOW, tools=("get_weather",)):
    model = {"id": "smol", "contextWindow": window, "maxTokens": 60, "params": {"temperature": 0}}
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


@pytest.mark.parametrize("api", APIS)
async def test_five_windows_of_conversation_go_on_through_overflows_and_summaries(real_model, tmp_path, api):
    rng, seen, words_sent = random.Random(1), [], 0
    # The first half believes in a window twice the real one, and so runs into the server's own overflow error.
    for window in (2 * REAL_MODEL_WINDOW, REAL_MODEL_WINDOW):
        async with clawtrio.open_engine(
            tmp_path, config=config_for(real_model, api, window), tools=[get_weather]
        ) as engine:
            with engine.listen(seen.append):
                for _ in range(15):
                    outcome = await ask(
                        engine, f"Remember this: {' '.join(rng.choices(PROSE.split(), k=700))}. Say OK."
                    )
                    assert outcome.status in ("answered", "silent"), outcome.reason
                    words_sent += 700
            row = await engine.sessions.get(MAIN)
    assert words_sent > 5 * REAL_MODEL_WINDOW  # A word is a token at least.
    assert {event.trigger for event in seen if isinstance(event, events.CompactionStarted)} == {"overflow", "threshold"}
    assert row.compaction_count >= 5
