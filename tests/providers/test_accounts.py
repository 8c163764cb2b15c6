"""What an account's tier means for whole turns: its token rate, and fast mode."""

import pytest
import trio

from clawtrio.context.estimate import estimate, estimate_text
from clawtrio.errors import ModelError
from clawtrio.messages import UserMessage
from clawtrio.nursery import open_plain_nursery
from clawtrio.providers.api import Request
from clawtrio.providers.faults import outgrown_rate
from clawtrio.testing import call as tool_call
from tests.support.model_servers import open_model_server
from tests.support.world import MAIN, World, defaults, ended

RATE = 6000


@pytest.fixture
async def server():
    """The model `m` refuses a request that is over the rate with its room for an answer, in Groq's words."""

    async def answer(call):
        if call.model == "m" and (size := call.tokens + call.body["max_tokens"]) > RATE:
            words = f"Request too large for model `m` on tokens per minute (TPM): Limit {RATE}, Requested {size}"
            await call.fail(413, words, "rate_limit_exceeded")
        elif call.model == "down" and call.tokens > RATE:
            await call.fail(400, "Something went wrong on our side.")
        elif call.model == "unpaid":
            await call.fail(402, "No credit.")
        else:
            await call.say(f"From {call.model}.")

    async with open_model_server(answer) as server:
        yield server


@pytest.fixture
async def talk(server, tmp_path):
    async with open_plain_nursery() as nursery:
        world = World(tmp_path, nursery)

        async def talk(*texts, models=("m",)):
            await world.start(server.config(models=models, maxTokens=8192) | {"tools": {"allow": ["read"]}}, model=None)
            outcomes = [await world.ask(text) for text in texts]
            row = await world.engine.sessions.get(MAIN)
            await world.stop()
            return outcomes, row.compaction_count

        yield talk


async def test_a_conversation_that_outgrows_the_rate_is_compacted(talk):
    outcomes, compactions = await talk(*["word " * 1000] * 8)
    assert [outcome.text for outcome in outcomes] == ["From m."] * 8
    assert compactions >= 2


async def test_a_fallback_comes_before_a_summary(talk):
    outcomes, compactions = await talk(*["word " * 2000] * 2, models=("m", "spare"))
    assert ([outcome.text for outcome in outcomes], compactions) == (["From m.", "From spare."], 0)


async def test_a_small_fallback_does_not_shrink_the_conversation_of_a_model_that_is_down(talk):
    outcomes, compactions = await talk(*["word " * 2000] * 3, models=("down", "m"))
    assert (outcomes[-1].status, compactions) == ("failed", 0)


async def test_a_small_fallback_serves_on_when_the_first_model_is_out_for_good(talk):
    outcomes, _ = await talk(*["word " * 1000] * 6, models=("unpaid", "m"))
    assert [outcome.text for outcome in outcomes] == ["From m."] * 6


async def test_a_request_that_may_fit_googles_rate_waits_before_anything_is_summarised(world):
    await world.start()
    for text in ("word " * 3000, "word " * 3000):
        turn, call = await world.begin(text)
        call.answer("ok")
        await ended(turn)
    turn, call = await world.begin("Go on")
    limit = (estimate_text(call.request.system) + sum(map(estimate, call.request.messages))) * 5 // 4
    refusal = ModelError(f"Quota exceeded: input_token_count, limit: {limit}", "rate_limit", retry_after_s=40)
    open_from_s = trio.current_time() + 40
    world.model.otherwise = lambda request: refusal if trio.current_time() < open_from_s else "Done."
    call.answer(refusal)
    assert (await ended(turn)).text == "Done."
    assert len(world.model.requests) == 4


async def test_a_message_that_can_never_fit_says_why_and_the_next_is_answered(talk):
    (large, small), _ = await talk("word " * 6000, "hi")
    assert f"Limit {RATE}" in large.reason
    assert small.text == "From m."


@pytest.mark.parametrize(
    ("words", "rate"),
    [
        ("Request too large for gpt on tokens per min (TPM): Limit 30000, Requested 30601.", 30_000),
        ("Rate limit reached on tokens per minute (TPM): Limit 6000, Used 5034, Requested 1443.", None),
        ("Request too large on requests per min (RPM): Limit 0, Requested 1.", None),
        ("Quota exceeded for metric: generate_content_free_tier_input_token_count, limit: 9000", 9000),
        ("Quota exceeded for metric: generate_content_free_tier_input_token_count, limit: 250000", None),
        ("Quota exceeded for metric: generate_content_free_tier_input_token_count, limit: 0", None),
    ],
)
def test_which_rate_limits_no_wait_will_lift(words, rate):
    request = Request(model=None, system="", messages=[UserMessage("word" * 10_000)])
    assert outgrown_rate(ModelError(words, "rate_limit"), request, has_waited=True) == rate


@pytest.mark.parametrize(
    ("of_session", "of_model", "fast"),
    [(None, None, [None] * 2), (None, True, [True] * 2), (False, True, [False] * 2), ("auto", None, [True, False])],
)
async def test_fast_mode_is_the_sessions_or_else_the_models(world, of_session, of_model, fast):
    engine = await world.start(defaults(params={"fastMode": of_model}))
    await engine.sessions.patch(MAIN, {"fastMode": of_session})
    turn, call = await world.begin("go")
    await trio.sleep(61)
    call.answer(tool_call("missing"))
    (await world.next_call()).answer("Done.")
    await ended(turn)
    assert [request.fast for request in world.model.requests] == fast
