"""Turns that make more than fits one line of a transcript."""

import pytest

from clawtrio.messages import Image
from clawtrio.testing import call as tool_call
from tests.support.world import MAIN, ended

TOO_LONG = "x" * 2**20


@pytest.fixture(autouse=True)
def low_limit(monkeypatch):
    monkeypatch.setattr("clawtrio.transcript.branch.MAX_LINE_BYTES", len(TOO_LONG))


async def photo() -> Image:
    """Take a picture."""
    return Image(TOO_LONG, "image/png")


async def test_a_reply_fails_its_turn_by_name_and_the_question_is_kept(world):
    await world.start()
    turn, call = await world.begin("the question")
    call.answer(TOO_LONG)
    outcome = await ended(turn)
    assert (outcome.status, outcome.reason) == ("failed", "An entry of a transcript may take 1 MiB at most.")
    assert "the question" in (await world.turn("again")).text


async def test_an_abort_in_the_middle_of_such_a_reply_is_an_abort(world):
    engine = await world.start()
    turn, call = await world.begin("the question")
    call.stream(TOO_LONG)
    await engine.abort(MAIN)
    assert (await ended(turn)).status == "aborted"


async def test_a_result_fails_its_call_and_the_turn_goes_on(world):
    await world.start(tools=[photo])
    turn, call = await world.begin("smile")
    call.answer([tool_call("photo"), tool_call("photo")])
    call = await world.next_call()
    assert call.news.count("1 MiB at most") == 2
    assert [result.is_error for result in call.request.messages[-2:]] == [True, True]
    call.answer("Sorry.")
    assert (await ended(turn)).status == "answered"
