"""`claude-cli`, played by a puppet. tests/peers has the real one."""

import pytest

from clawtrio import events
from tests.support.world import MAIN, ended
from tests.tools.harness import until

INIT = {"type": "system", "subtype": "init"}


def said(*blocks, **fields):
    return {"type": "assistant", "message": {"content": blocks, "usage": {"input_tokens": 60}}, **fields}


def text(words):
    return {"type": "text", "text": words}


def result(words, **fields):
    return {"type": "result", "subtype": "success", "result": words, **fields}


async def prompt_of(program):
    return (await program.hear())["message"]["content"][-1]["text"]


@pytest.mark.parametrize("allow", [True, False])
async def test_a_turn_with_a_command_that_the_owner_decides_on(stage, allow):
    engine = await stage.start("claude-cli/opus")
    turn, program = await stage.begin("Tidy up.")
    assert program.option("--model") == "opus"
    assert (await prompt_of(program)).endswith("] Tidy up.")
    delta = {"type": "stream_event", "event": {"type": "content_block_delta", "delta": {"text": "Let"}}}
    use = {"type": "tool_use", "id": "t1", "name": "Bash", "input": {"command": "make clean"}}
    request = {"subtype": "can_use_tool", "tool_name": "Bash", "input": use["input"]}
    await program.write(INIT, delta, said(text("Let me.")), said(use))
    await program.write({"type": "control_request", "request_id": "q", "request": request})
    await until(engine.approvals.pending)
    [asked] = stage.world.seen(events.ApprovalAsked)
    assert "make clean" in asked.action
    engine.approvals.answer(asked.approval_id, allow)
    assert (await program.hear())["response"]["response"]["behavior"] == ("allow" if allow else "deny")
    await program.exit(
        {"type": "user", "message": {"content": [{"type": "tool_result", "tool_use_id": "t1", "content": "gone"}]}},
        said(text("From a subagent."), parent_tool_use_id="t0"),
        said(text("Done.")),
        result("Done.", usage={"input_tokens": 100, "output_tokens": 5}, total_cost_usd=0.25),
    )
    outcome = await ended(turn)
    assert (outcome.text, outcome.output_tokens, outcome.cost_usd) == ("Let me.\n\nDone.", 5, 0.25)
    assert outcome.input_tokens == 100
    assert await stage.stored("toolResult") == [[text("gone")]]
    row = await stage.row()
    assert (row["inputTokens"], row["totalTokens"]) == (100, 60)
    assert row["claudeCliSessionId"] == program.option("--session-id")


async def test_a_session_of_openclaw_is_resumed_and_replaced_when_it_is_gone(stage):
    engine = await stage.start("claude-cli/opus", tools={"deny": ["group:web"]})
    await engine.sessions.patch(MAIN, {"model": "own/m"})
    await stage.world.turn("I am Ada.")
    await engine.sessions.patch(MAIN, {"model": None})
    await engine.sessions.annotate(MAIN, {"claudeCliSessionId": "old"})
    turn, program = await stage.begin("Who am I?")
    assert program.option("--resume") == "old"
    assert program.option("--disallowedTools") == "WebFetch,WebSearch"
    await program.exit({"type": "result", "is_error": True, "errors": ["No conversation found"]}, code=1)
    program = await stage.next_start()
    assert "I am Ada." in await prompt_of(program)
    await program.exit(INIT, result("Ada.", total_cost_usd=1))
    assert (await ended(turn)).text == "Ada."

    (stage.world.workspace / "AGENTS.md").write_text("Speak Turkish.")
    turn, program = await stage.begin("And now?")
    assert "Speak Turkish." in await prompt_of(program)
    await program.exit(INIT, result("Ada.", total_cost_usd=1.5))
    assert (await ended(turn)).cost_usd == 0.5


@pytest.mark.parametrize(
    ("args", "mode"),
    [(["--permission-mode=plan"], "plan"), (["--dangerously-skip-permissions"], "acceptEdits")],
)
async def test_configured_arguments_only_restrict_it(stage, args, mode):
    await stage.start("claude-cli/opus", {"args": args})
    _, program = await stage.begin("hi")
    assert program.option("--permission-mode") == mode
    assert "--dangerously-skip-permissions" not in program.args


async def test_its_error_is_a_failure_and_not_a_reply(stage):
    await stage.start("claude-cli/opus")
    turn, program = await stage.begin("hi")
    await program.exit(INIT, said(text("Log in"), error="authentication_failed"), result("Log in", is_error=True))
    outcome = await ended(turn)
    assert (outcome.status, outcome.text, outcome.reason) == ("failed", "", "claude-cli: Log in")


def model_call(stop_reason, tokens=100_000):
    start = {"type": "message_start", "message": {"model": "claude-sonnet-5", "usage": {"input_tokens": tokens}}}
    end = {"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": {"input_tokens": None}}
    return [{"type": "stream_event", "event": event} for event in (start, end)]


@pytest.mark.parametrize(
    ("limits", "name"),
    [
        ({"maxSteps": 2}, "maxSteps"),
        ({"spend": {"perRunUsd": 0.3}}, "perRunUsd"),
        ({"spend": {"perDayUsd": 0.3}}, "perDayUsd"),
    ],
)
async def test_it_is_ended_at_a_limit_and_no_fallback_goes_on(stage, limits, name):
    await stage.start("claude-cli/sonnet", fallbacks=["own/m"], clawtrio=limits)
    turn, program = await stage.begin("hi")
    await program.write(INIT, *model_call("tool_use") * 2, model_call("tool_use")[0])
    assert name in (await ended(turn, 10)).reason
    assert program.is_gone
    assert not stage.world.model.requests


@pytest.mark.parametrize(("stop_reason", "status"), [("end_turn", "answered"), ("tool_use", "failed")])
async def test_it_is_told_its_budget_and_an_answer_that_crosses_it_stands(stage, stop_reason, status):
    await stage.start("claude-cli/opus", fallbacks=["own/m"], clawtrio={"spend": {"perRunUsd": 0.5}})
    turn, program = await stage.begin("hi")
    assert float(program.option("--max-budget-usd")) == 0.5
    start, end = model_call(stop_reason)
    spent = result(None, subtype="error_max_budget_usd", is_error=True, total_cost_usd=0.6)
    await program.exit(INIT, start, said(text("Dear.")), end, spent)
    outcome = await ended(turn, 10)
    assert outcome.status == status
    assert outcome.cost_usd == 0.6 if status == "answered" else "perRunUsd" in outcome.reason


async def test_a_failed_turn_counts_towards_the_day_once(stage):
    await stage.start("claude-cli/opus", clawtrio={"spend": {"perDayUsd": 10}})
    for total_usd, is_error, left_usd in ((1, False, 10), (3, True, 9), (3, False, 7), (4, False, 7)):
        turn, program = await stage.begin("hi")
        assert float(program.option("--max-budget-usd")) == left_usd
        await program.exit(INIT, result("Words.", is_error=is_error, total_cost_usd=total_usd))
        await ended(turn)


@pytest.mark.parametrize(("status", "is_resumed"), [(400, False), (429, True)])
async def test_a_session_that_the_model_refuses_is_given_up(stage, status, is_resumed):
    await stage.start("claude-cli/opus")
    for ending in (result("One."), result("No.", is_error=True, api_error_status=status), result("Three.")):
        turn, program = await stage.begin("hi")
        await program.exit(INIT, ending)
        await ended(turn)
    assert ("--resume" in program.args) == is_resumed


async def test_a_question_that_it_withdraws_is_not_left_with_the_owner(stage):
    engine = await stage.start("claude-cli/opus")
    _, program = await stage.begin("hi")
    request = {"subtype": "can_use_tool", "tool_name": "Bash", "input": {"command": "ls"}}
    await program.write(INIT, {"type": "control_request", "request_id": "q", "request": request})
    await until(engine.approvals.pending)
    await program.write({"type": "control_cancel_request", "request_id": "q"})
    await until(lambda: not engine.approvals.pending())
