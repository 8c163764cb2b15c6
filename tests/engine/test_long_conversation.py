"""Months of conversation: nothing that was said is dropped without a summary, and every request is valid."""

import random
import re

import trio

from clawtrio.errors import ModelError
from clawtrio.testing import call as tool_call
from tests.support.model_rules import APIS, Refusal, validate_request
from tests.support.world import MAIN, ended

TURNS, WINDOW, SEED = 2000, 8000, 2027
MARKER = re.compile(r"(?:fact|summary)-\d+")


class Narrator:
    """Plays every model. A summary is only a label, and `covers` remembers what was shown to its writer."""

    context_window = WINDOW

    def __init__(self, rng):
        self.rng = rng
        self.facts, self.covers, self.invalid = [], {}, []
        self.apis, self.overflows, self.failed_summaries = set(), 0, 0
        self.last_context = ""

    def fact(self):
        self.facts.append(f"fact-{len(self.facts)}")
        filler = self.rng.choice(["word ", "記録", "слово "]) * self.rng.choice([5, 20, 200])
        return f"{self.facts[-1]} {filler}"

    def known_from(self, text):
        return set().union(*(self.covers.get(marker, {marker}) for marker in MARKER.findall(text)))

    async def reply(self, request):
        try:
            # The real window is smaller than the configured one, so that real overflows happen too.
            text = "\n".join(turn.text for turn in validate_request(request, window=WINDOW * 3 // 5).turns)
        except Refusal as refusal:
            self.overflows += refusal.is_overflow
            self.invalid += [] if refusal.is_overflow else [str(refusal)]
            return ModelError(str(refusal), "overflow" if refusal.is_overflow else "bad_request")
        self.apis.add(request.model.api)
        await trio.sleep(self.rng.choice([0.1, 0.1, 2]))
        if not request.tools:
            return self.summary(text)
        self.last_context = text
        if self.rng.random() < 0.3:
            return [tool_call("note") for _ in range(self.rng.randint(1, 3))]
        return "noted"

    def summary(self, text):
        if self.rng.random() < 0.3:
            self.failed_summaries += 1
            return self.rng.choice(["", ModelError("no", "bad_request")])
        label = f"summary-{len(self.covers)}"
        self.covers[label] = self.known_from(text)
        return label


def config_for(api):
    return {
        "models": {"providers": {"own": {"api": api, "models": [{"id": "m", "contextWindow": WINDOW}]}}},
        "agents": {"defaults": {"compaction": {"memoryFlush": {"enabled": False}}}},
        "session": {"reset": {"mode": "idle", "idleMinutes": 0}},
        "tools": {"allow": ["note"]},
    }


async def test_every_fact_stays_in_the_context_or_in_a_summary_that_is(world):
    rng = random.Random(SEED)
    narrator, statuses = Narrator(rng), []

    async def note() -> str:
        """Look something up."""
        return narrator.fact()

    async def start():
        world.model.otherwise = narrator.reply
        await world.start(config_for(rng.choice(APIS)), model="own/m", providers={"own": world.model}, tools=[note])

    await start()
    for _ in range(TURNS):
        turn = await world.send(narrator.fact())
        if rng.random() < 0.02:
            await trio.sleep(rng.random())
            await world.stop()
            await start()
            turn = await world.send(turn.message.text, run_id=turn.run_id)
        statuses.append((await ended(turn)).status)
        world.model.requests.clear()
        world.events.clear()
    while (await world.ask("what do you know?")).status != "answered":
        pass

    assert not narrator.invalid
    assert set(narrator.facts) == narrator.known_from(narrator.last_context)
    assert narrator.apis == set(APIS)
    assert min(narrator.overflows, narrator.failed_summaries) > 20
    assert (await world.engine.sessions.get(MAIN)).compaction_count > 100
    assert statuses.count("answered") > TURNS * 0.9
