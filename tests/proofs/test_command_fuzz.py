"""Random commands and directives, through the whole engine."""

import random

import pytest

from clawtrio.engine.commands.table import COMMANDS
from clawtrio.envelope import OWNER
from tests.support.world import GUEST, MAIN, ended

NAMES = [f"/{name}" for command in COMMANDS for name in (command.name, *command.aliases)]
GAPS = (" ", " ", " ", "", ":", ": ", "\n", "\r\n", "\t", "\u00a0", "\u2028", "\x1c")
WORDS = (
    *("steer", "collect", "followup", "interrupt", "reset", "default", "on", "off", "full", "deny", "list", "stop"),
    *("debounce:", "debounce=", "cap:", "drop:", "old", "0", "1", "-1", ".5", "1e9", "ms", "s", "٣", "²", "9" * 5000),
    *("/", "/queue", "//", "../../x", "a/b", "@", "%s", "{0}", "*", "\\", "'", '"', "agent:x:y", "embedded/model"),
    *("\x00", "\ud83d", "\ufeff", "İ", "ß", "😀", "\u202e", "NO_REPLY", "x" * 600, "hello"),
)
OWNERS_FIELDS = ("modelOverride", "thinkingLevel", "verboseLevel", "elevatedLevel", "sendPolicy", "queueMode")


def random_text(rng):
    parts = [rng.choice(("", "", "", " ", "\n", "Please ")), rng.choice((*NAMES, "/queue", "/queue", "/unknown"))]
    parts += [rng.choice(GAPS) + rng.choice(WORDS) for _ in range(rng.choice((0, 1, 1, 2, 3, 6)))]
    return rng.choice((str, str, str.upper, str.title))("".join(parts))


@pytest.mark.parametrize("sender", [OWNER, GUEST])
@pytest.mark.parametrize("seed", range(2))
async def test_any_command_gets_an_outcome_and_leaves_the_session_able_to_answer(world, caplog, seed, sender):
    rng, world.model.otherwise = random.Random(seed), "ok"
    engine = await world.start()
    await world.ask("hello")
    before = await engine.sessions.get(MAIN)
    for _ in range(300):
        text = random_text(rng)
        outcome = await ended(await world.send(text, sender=sender))
        assert outcome.status == "answered" or (outcome.command and outcome.reason), text
        assert not any(record.exc_info for record in caplog.records), text
    assert (await world.ask("hello again")).text.startswith("ok")
    if sender is GUEST:
        after = await engine.sessions.get(MAIN)
        assert (after.session_id, (await engine.sessions.page()).total) == (before.session_id, 1)
        assert not after.stored.keys() & OWNERS_FIELDS
