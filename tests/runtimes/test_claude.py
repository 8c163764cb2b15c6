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
