"""A stream with an odd field gives a `ModelError` or an answer, and either can be stored."""

import math

import msgspec
import pytest

from clawtrio.errors import ModelError
from clawtrio.messages import AssistantMessage
from clawtrio.providers import failover
from tests.support.asking import open_asker
from tests.support.model_servers import APIS, CHAT, RESPONSES, open_model_server
from tests.support.odd import with_one_odd_field

COSTS = {CHAT: {"cost": 0.1}, RESPONSES: {"cost_in_usd_ticks": 5}}


@pytest.mark.parametrize("api", APIS)
async def test_the_end_of_a_stream(api, tmp_path, monkeypatch):
    monkeypatch.setattr(failover, "RETRY_DELAYS_S", {})

    async def send(call):
        await call.part("Hi")
        await call.send(*odd_ending, end=True)

    async def note_ending(call):
        await call.part("Hi")
        ending.extend(event for event in call._speaker.end(100, 10, 7, False) if isinstance(event, dict))
        if api in COSTS:
            ending[-1].get("response", ending[-1])["usage"] |= COSTS[api]
        await call.send(*ending, end=True)

    ending = []
    async with (
        open_model_server(note_ending) as server,
        open_asker(tmp_path, server.config(api, provider="openrouter", cost={"input": 1, "output": 1})) as ask,
    ):
        await ask()
        server.script = send
        for odd_ending in with_one_odd_field(ending, ("a\0\ud83d", -1, 10**30, math.inf)):
            if not all(isinstance(event, dict) and str(event.get("type")).isascii() for event in odd_ending):
                continue  # The server cannot frame it.
            try:
                answer = await ask()
            except ModelError as error:
                msgspec.json.encode(str(error))
                continue
            assert msgspec.json.decode(msgspec.json.encode(answer), type=AssistantMessage) == answer
            usage = answer.usage
            assert all(0 <= each < 10**6 for each in (usage.input, usage.output, usage.cache_read, usage.cost.total))
