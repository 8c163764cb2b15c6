"""Retries and fallbacks, on virtual time with a provider of the test's own; keys, against the fake server."""

import json
import sqlite3
from contextlib import closing

import pytest
import trio

from clawtrio.errors import ModelError
from clawtrio.messages import AssistantMessage, Text, Thinking, Usage, text_of
from clawtrio.providers.api import Delta
from tests.support.asking import NOW_MS, open_asker
from tests.support.model_servers import ANTHROPIC, API_KEY, open_model_server


def answer(*content, stop="stop", **usage):
    return AssistantMessage(content=content, api="", provider="", model="", usage=Usage(**usage), stop_reason=stop)


class Scripted:
    """Each model has a list of outcomes, the last of which repeats: an error, an answer or an async function."""

    context_window = 1000

    def __init__(self, **outcomes):
        self.outcomes, self.asked = outcomes, []

    async def complete(self, request, on_delta):
        self.asked.append((request.model.id, trio.current_time()))
        outcomes = self.outcomes.get(request.model.id, [answer(Text("ok"))])
        outcome = outcomes.pop(0) if len(outcomes) > 1 else outcomes[0]
        if isinstance(outcome, Exception):
            raise outcome
        return await outcome(on_delta) if callable(outcome) else outcome


def asking(tmp_path, provider, *fallbacks, **defaults):
    model = {"primary": "own/a", "fallbacks": [f"own/{name}" for name in fallbacks]}
    return open_asker(tmp_path, {"agents": {"defaults": {"model": model, **defaults}}}, providers={"own": provider})


async def failure(ask, **options):
    with pytest.raises(ModelError) as caught:
        await ask(**options)
    return caught.value


@pytest.mark.parametrize(
    ("outcome", "asked"),
    [
        (ModelError("x", "rate_limit"), [("a", 0), ("a", 1), ("a", 5), ("b", 5)]),
        (ModelError("x", "rate_limit", retry_after_s=8), [("a", 0), ("a", 8), ("a", 16), ("b", 16)]),
        (ModelError("x", "rate_limit", retry_after_s=30), [("a", 0), ("b", 0)]),
        (ModelError("x", "overloaded"), [("a", 0), ("a", 0.5), ("a", 2.5), ("b", 2.5)]),
        (ModelError("x", "auth"), [("a", 0), ("b", 0)]),
        (ModelError("x", "bad_request"), [("a", 0), ("b", 0)]),
        (ModelError("bad signature", "bad_request"), [("a", 0), ("a", 0), ("b", 0)]),
        (lambda on_delta: trio.sleep_forever(), [("a", 0), ("b", 120)]),
        (KeyError("a bug"), [("a", 0), ("a", 0.5), ("b", 0.5)]),
        (answer(Thinking("Hmm."), Text(" \n")), [("a", 0), ("a", 0.5), ("b", 0.5)]),
        (answer(Thinking("Hmm."), stop="length"), [("a", 0), ("b", 0)]),
    ],
)
async def test_spaced_tries_then_the_fallback(tmp_path, autojump_clock, outcome, asked):
    provider = Scripted(a=[outcome])
    async with asking(tmp_path, provider, "b") as ask:
        assert text_of((await ask()).content) == "ok"
    assert provider.asked == asked


@pytest.mark.parametrize(
    "outcome",
    [ModelError("x", "overflow"), answer(Text("?"), input=600, cache_read=401), answer(stop="length", input=990)],
)
async def test_an_overflow_is_raised_at_once(tmp_path, outcome):
    provider = Scripted(a=[outcome])
    async with asking(tmp_path, provider, "b") as ask:
        assert (await failure(ask)).fault == "overflow"
    assert len(provider.asked) == 1


async def test_an_answer_over_the_configured_cap_is_not_thrown_away(tmp_path):
    async with asking(tmp_path, Scripted(a=[answer(Text("ok"), input=900)]), contextTokens=500) as ask:
        assert (await ask()).usage.total_tokens == 900


async def test_one_error_tells_of_every_model(tmp_path):
    provider = Scripted(a=[ModelError("No money", "billing")], b=[ModelError("No such model", "not_found")])
    async with asking(tmp_path, provider, "b") as ask:
        error = await failure(ask)
    assert (str(error), error.fault) == ("own/a: No money\nown/b: No such model", "billing")


async def test_a_failed_primary_rests_and_is_then_preferred_again(tmp_path, autojump_clock):
    provider = Scripted(a=[ModelError("x", "auth"), ModelError("x", "auth"), answer(Text("ok"))])
    async with asking(tmp_path, provider, "b") as ask:
        for moment in (0, 29, 31, 90, 92, 93):
            await trio.sleep_until(moment)
            await ask()
    assert provider.asked == [("a", 0), ("b", 0), ("b", 29), ("a", 31), ("b", 31), ("b", 90), ("a", 92), ("a", 93)]


async def test_the_only_model_is_left_alone_briefly_after_repeated_refusals(tmp_path, autojump_clock):
    provider = Scripted(a=[ModelError("No money", "billing")])
    async with asking(tmp_path, provider) as ask:
        errors = [await failure(ask) for _ in range(10)]
        assert len(provider.asked) == 3
        assert "No money (It will be asked again in 30 s" in str(errors[-1])
        provider.outcomes.clear()
        await trio.sleep(30)
        assert text_of((await ask()).content) == "ok"


async def test_retry_after_holds_for_later_requests_too(tmp_path, autojump_clock):
    provider = Scripted(a=[ModelError("x", "rate_limit", retry_after_s=100), answer(Text("ok"))])
    async with asking(tmp_path, provider) as ask:
        await failure(ask)
        await failure(ask)
        await trio.sleep(50)
        await ask()
    assert provider.asked == [("a", 0), ("a", 100)]


@pytest.mark.parametrize(("text", "ends_at"), [("word", 1000), ("", 240.5)])
async def test_only_real_deltas_put_off_the_idle_limit(tmp_path, autojump_clock, text, ends_at):
    async def trickle(on_delta):
        for _ in range(10):
            await trio.sleep(100)
            on_delta(Delta(text))
        raise ModelError("x", "bad_request")

    async with asking(tmp_path, Scripted(a=[trickle])) as ask:
        assert (await failure(ask)).fault == ("bad_request" if text else "timeout")
    assert trio.current_time() == ends_at


async def test_keep_alives_on_the_wire_are_not_progress(tmp_path):
    async def stall(call):
        while not call.hung_up.is_set():
            await call.keep_alive()
            await trio.sleep(0.01)

    async with open_model_server(stall) as server:
        config = server.config()
        config["models"]["providers"]["fake"]["timeoutSeconds"] = 0.1
        async with open_asker(tmp_path, config) as ask:
            assert "sent nothing for 0.1 s" in str(await failure(ask))


def store(tmp_path, profiles, *, database=False):
    folder = tmp_path / "agents/main/agent"
    folder.mkdir(parents=True, exist_ok=True)
    text = json.dumps({"version": 1, "profiles": profiles})
    if not database:
        (folder / "auth-profiles.json").write_text(text, encoding="utf-8-sig")
        return
    with closing(sqlite3.connect(folder / "openclaw-agent.sqlite")) as connection, connection:
        connection.execute("CREATE TABLE auth_profile_store (store_key TEXT PRIMARY KEY, store_json TEXT)")
        connection.execute("INSERT INTO auth_profile_store VALUES ('primary', ?)", [text])


def key(secret, provider="fake"):
    return {"type": "api_key", "provider": provider, "key": secret}


PROFILES = {
    "fake:one": key("secret-one"),
    "fake:two": {"type": "api_key", "provider": "fake", "keyRef": {"source": "env", "id": "TWO"}},
    "fake:token": {"type": "token", "provider": "fake", "token": "secret-token", "expires": NOW_MS + 1},
    "fake:expired": {"type": "token", "provider": "fake", "token": "secret-expired", "expires": NOW_MS},
    "fake:oauth": {"type": "oauth", "provider": "fake", "access": "secret-oauth"},
    "fake:damaged": {"type": 7},
    "other:one": key("secret-other", "other"),
}


@pytest.mark.parametrize("database", [False, True])
@pytest.mark.parametrize(
    ("order", "pinned", "status", "keys"),
    [
        (None, None, 401, [API_KEY, "secret-token", "secret-one", "secret-two"]),
        (["fake:two", "fake:gone", "other:one", "fake:one"], None, 401, ["secret-two", "secret-one", API_KEY]),
        (["fake:two"], "fake:one", 402, ["secret-one", "secret-two", API_KEY]),
        (None, None, 429, [API_KEY, "secret-token"]),
        (None, None, 400, [API_KEY]),
    ],
)
async def test_which_keys_are_tried_and_that_none_is_shown(tmp_path, database, order, pinned, status, keys):
    store(tmp_path, PROFILES, database=database)
    async with open_model_server(lambda call: call.fail(status, f"Not {call.key}!")) as server:
        config = server.config(ANTHROPIC) | {"auth": {"order": {"fake": order} if order else {}}}
        async with open_asker(tmp_path, config, {"TWO": "secret-two"}) as ask:
            error = await failure(ask, profile=pinned)
    assert [call.key for call in server.calls] == keys
    assert all(("authorization" in call.headers) == (call.key == "secret-token") for call in server.calls)
    assert "Not [redacted]!" in str(error)


async def test_a_replaced_key_works_at_once(tmp_path):
    store(tmp_path, {"fake:one": key("secret-old")})
    async with open_model_server(lambda call: call.say("ok") if call.key == "secret-new" else call.fail(401)) as server:
        config = server.config()
        del config["models"]["providers"]["fake"]["apiKey"]
        async with open_asker(tmp_path, config) as ask:
            assert {(await failure(ask)).fault for _ in range(5)} == {"auth"}
            store(tmp_path, {"fake:one": key("secret-new")})
            assert text_of((await ask()).content) == "ok"


@pytest.mark.parametrize("name", ["auth-profiles.json", "openclaw-agent.sqlite"])
async def test_damaged_profiles_are_reported_and_the_configs_key_is_used(tmp_path, caplog, name):
    store(tmp_path, {})
    (tmp_path / "agents/main/agent" / name).write_bytes(b"{ damaged" * 100)
    async with open_model_server(lambda call: call.say("ok")) as server, open_asker(tmp_path, server.config()) as ask:
        await ask()
    assert server.calls[0].key == API_KEY
    assert "cannot be read" in caplog.text
