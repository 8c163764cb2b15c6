"""Any command as a runtime, and what all runtimes of other programs share."""

import subprocess
import sys
from pathlib import Path

import pytest
import trio

from clawtrio import events
from clawtrio.clock import system_clock
from clawtrio.envelope import Attachment, TurnOptions
from clawtrio.errors import InvalidRequest
from tests.support.world import GUEST, MAIN, ended
from tests.tools.harness import until

SUPERVISED = {"options": TurnOptions(supervised=True)}

SESSIONS = {"sessionArg": "--session", "resumeArgs": ["resume", "{sessionId}"]}
DAY_MS = 86_400_000


async def exchange(stage, text, *printed):
    turn, program = await stage.begin(text)
    await program.exit(*printed or ["ok"])
    assert (await ended(turn)).status == "answered"
    return program


async def test_the_prompt_stays_text_and_the_answer_is_streamed_and_stored(stage, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-of-the-gateway")
    backend = {"args": ["-q"], "modelArg": "-m", "modelAliases": {"big": "b1"}, "systemPromptArg": "--system"}
    await stage.start("mine/big", backend | {"env": {"MY_API_KEY": "sk-of-the-backend"}})
    turn, program = await stage.begin("--help; $(touch x) {sessionId} ç")
    assert program.args[:4] == ["-q", "-m", "b1", "--system"]
    assert "personal assistant" in program.args[4]
    assert program.args[5:] == [f"{program.args[5].partition(']')[0]}] --help; $(touch x) {{sessionId}} ç"]
    assert [value for value in program.env.values() if value.startswith("sk-of")] == ["sk-of-the-backend"]
    await program.write("\ufeff\nHello ")
    await until(lambda: stage.world.seen(events.TextDelta))
    await program.exit("there.\r\n")
    assert (await ended(turn)).text == "Hello there."
    assert await stage.stored("assistant") == [[{"type": "text", "text": "Hello there."}]]
    assert program.is_gone


async def test_a_program_does_not_inherit_the_token_that_the_gateway_made_up(stage, monkeypatch):
    monkeypatch.setenv("COPIED", token := "made-up-0123456789abcdef")
    engine = await stage.start("mine/m", {})
    (engine.config.own_dir / "token").write_text(token)
    assert "COPIED" not in (await exchange(stage, "hello")).env


@pytest.mark.parametrize(
    ("output", "printed", "status", "text", "tokens"),
    [
        ("text", ["NO_", "REPLY\n"], "silent", "", 0),
        ("text", [" \n"], "failed", "", 0),
        ("json", ["Loaded.\n", {"response": "Hi", "usage": {"input_tokens": 9}}], "answered", "Hi", 9),
        ("json", ["nonsense"], "failed", "", 0),
        ("json", [{"error": {"message": "no"}}], "failed", "", 0),
        ("jsonl", ["log\n", {"role": "user", "content": "x"}, {"text": "Hi"}, '{"result": "Hi"}'], "answered", "Hi", 0),
        ("jsonl", [{"content": "H", "delta": True}, {"content": "i", "delta": True}], "answered", "Hi", 0),
        ("jsonl", [{"item": {"type": "reasoning", "text": "x"}}, {"item": {"text": "Hi"}}], "answered", "Hi", 0),
    ],
)
async def test_kinds_of_output(stage, output, printed, status, text, tokens):
    await stage.start("mine/m", {"output": output})
    turn, program = await stage.begin("hi")
    await program.exit(*printed)
    outcome = await ended(turn)
    assert (outcome.status, outcome.text, outcome.input_tokens) == (status, text, tokens)
    assert "".join(event.text for event in stage.world.seen(events.TextDelta)) == text


async def test_a_long_prompt_goes_to_standard_input_and_images_to_files(stage):
    await stage.start("mine/m", {"imageArg": "--image"})
    turn, program = await stage.begin("x" * 200_000, images=[Attachment(data=b"png", mime_type="image/png")])
    image = trio.Path(program.option("--image"))
    assert (len(program.args), image.suffix, await image.read_bytes()) == (2, ".png", b"png")
    assert (await program.whole_input()).endswith("] " + "x" * 200_000)
    await program.exit("ok")
    await ended(turn)
    assert not await image.exists()


async def test_its_session_is_resumed_outlasts_the_night_and_ends_at_a_reset(stage):
    await stage.start("mine/m", SESSIONS)
    session_id = (await exchange(stage, "first")).option("--session")
    row = await stage.row()
    assert row["cliSessionIds"] == {"mine": session_id}
    assert row["cliSessionBindings"]["mine"]["sessionId"] == session_id
    await stage.world.restart()
    stage.world.skipped_ms += DAY_MS
    second = await exchange(stage, "second")
    assert second.args[:2] == ["resume", session_id]
    assert "first" not in second.args[-1]
    await stage.world.ask("/new")
    assert "cliSessionIds" not in await stage.row()
    third = await exchange(stage, "third")
    assert third.option("--session") != session_id
    assert "second" not in third.args[-1]


async def test_a_configured_reset_policy_holds(stage):
    await stage.start("mine/m", SESSIONS, session={"reset": {"mode": "daily"}})
    await exchange(stage, "first")
    stage.world.skipped_ms += DAY_MS
    assert "resume" not in (await exchange(stage, "second")).args


async def test_a_lost_session_is_replaced_by_one_that_is_told_everything(stage):
    await stage.start("mine/m", SESSIONS)
    await exchange(stage, "My name is Ada.", "Hello, Ada.")
    turn, program = await stage.begin("Who am I?")
    await program.exit(code=1, stderr="Session not found")
    program = await stage.next_start()
    assert all(words in program.args[-1] for words in ("My name is Ada.", "Hello, Ada.", "Who am I?"))
    await program.exit("Ada.")
    assert (await ended(turn)).text == "Ada."
    assert (await stage.row())["cliSessionIds"] == {"mine": program.option("--session")}


async def test_it_is_told_what_was_said_on_another_runtime_and_the_other_way_round(stage):
    engine = await stage.start("mine/m", SESSIONS)
    await exchange(stage, "one", "uno")
    await engine.sessions.patch(MAIN, {"model": "own/m"})
    call = await stage.world.turn("two", "dos")
    assert "uno" in repr(call.request.messages)
    await engine.sessions.patch(MAIN, {"model": None})
    program = await exchange(stage, "three")
    assert program.args[0] == "resume"
    assert [words in program.args[-1] for words in ("uno", "two", "dos", "three")] == [False, True, True, True]


async def test_steering_becomes_followups_in_order(stage):
    await stage.start("mine/m", SESSIONS)
    first, program = await stage.begin("first")
    later = await stage.world.send_all("second", "third")
    assert [event.position for event in stage.world.seen(events.Queued)] == [1, 2]
    assert not stage.world.seen(events.Steered)
    for turn in (first, *later):
        program = program or await stage.next_start()
        assert program.args[-1].endswith(turn.message.text)
        await program.exit(f"to {turn.message.text}")
        assert (await ended(turn)).text == f"to {turn.message.text}"
        program = None
    assert await stage.stored("user") == ["first", "second", "third"]


@pytest.mark.parametrize("reason", ["user", "timeout"])
async def test_a_stop_ends_the_whole_family(stage, reason):
    engine = await stage.start("mine/m", defaults={"timeoutSeconds": 1.5 if reason == "timeout" else 60})
    turn, program = await stage.begin("hi")
    if reason == "user":
        await engine.abort(MAIN)
    assert (await ended(turn)).reason == reason
    assert program.is_gone


CRASHING = """
import sys, trio, clawtrio
async def main():
    config = {"agents": {"defaults": {"cliBackends": {"mine": {"command": sys.argv[2]}}}}}
    async with clawtrio.open_engine(sys.argv[1], model="mine/m", config=config) as engine:
        await engine.submit("agent:main:main", "Pay the bill.", run_id="r1")
        await trio.sleep_forever()
trio.run(main)
"""


async def test_after_a_crash_its_processes_are_ended_and_its_turn_is_not_done_again(stage):
    gateway = await trio.lowlevel.open_process([sys.executable, "-c", CRASHING, stage.world.state, stage.command])
    try:
        program = await stage.next_start()
    finally:
        gateway.kill()
        await gateway.wait()
    assert not program.is_gone
    stage.world.skipped_ms = system_clock() - stage.world.clock()
    engine = await stage.start("mine/m")
    assert program.is_gone
    outcome = await ended(await engine.submit(MAIN, "Pay the bill.", run_id="r1"))
    assert outcome.status == "failed"
    assert "not run again" in outcome.reason
    assert "Pay the bill." in (await exchange(stage, "Did it work?")).args[-1]


@pytest.mark.parametrize(
    ("model", "config", "options"),
    [
        *((model, {}, {"sender": GUEST}) for model in ("mine/m", "claude-cli/m", "codex/m")),
        *((model, {}, SUPERVISED) for model in ("mine/m", "claude-cli/m", "codex/m")),
        ("mine/m", {"tools": {"deny": ["write"]}}, {}),
        ("mine/m", {"tools": {"deny": ["group:web"]}}, {}),
        ("mine/m", {"tools": {"exec": {"ask": "always"}}}, {}),
        ("claude-cli/m", {"tools": {"profile": "messaging"}}, {}),
        ("claude-cli/m", {"tools": {"exec": {"security": "allowlist"}}}, {}),
        ("codex/m", {"defaults": {"sandbox": {"mode": "all"}}}, {}),
        ("codex/m", {"tools": {"exec": {"security": "deny"}}}, {}),
    ],
)
async def test_rights_that_it_cannot_be_held_to_fail_closed(stage, model, config, options):
    await stage.start(model, **config)
    outcome = await ended(await stage.world.send("hi", **options), 10)
    assert outcome.status == "failed"
    assert "tools of its own" in outcome.reason


async def test_failures_say_why(stage):
    await stage.start("mine/m", {"env": {"MY_API_KEY": "sk-of-the-backend"}})
    turn, program = await stage.begin("hi")
    await program.exit(code=3, stderr="noise\n" * 5000 + "Bad key sk-of-the-backend\n")
    assert (await ended(turn)).reason == "mine: It exited with code 3. noise noise Bad key [redacted]"
    stage.command.unlink()
    reason = (await stage.world.ask("hi")).reason
    assert "could not be started" in reason
    assert str(stage.command) in reason


async def test_fallbacks_cross_runtimes_unless_work_could_be_repeated(stage):
    await stage.start("mine/m", fallbacks=["own/m"])
    turn, program = await stage.begin("hi")
    await program.exit(code=1)
    (await stage.world.next_call()).answer("Covered.")
    assert (await ended(turn)).text == "Covered."
    turn, program = await stage.begin("again")
    await program.exit("I have paid.", code=1)
    assert (await ended(turn, 10)).status == "failed"
    assert await stage.stored("user") == ["hi", "again"]


async def test_no_flush_and_no_compaction_of_ours(stage):
    await stage.start("mine/m", {"output": "json"}, fallbacks=["own/m"])
    for _ in range(2):
        await exchange(stage, "word " * 20_000, {"result": "ok", "usage": {"input_tokens": 199_000}})
    assert not await stage.world.maybe_call(0.2)
    assert not stage.world.seen(events.CompactionStarted)


async def test_which_runtime_a_model_gets(stage):
    listed = {"openai/a": {}, "openai/b": {"agentRuntime": {"id": "Codex"}}, "mine/*": {}}
    listed |= {"anthropic/*": {"agentRuntime": {"id": "claude-cli"}}, "anthropic/c": {"agentRuntime": {"id": "pi"}}}
    engine = await stage.start("anthropic/d", defaults={"models": listed})
    wanted = {"openai/a": None, "openai/b": "codex", "anthropic/c": None, "anthropic/d": "claude-cli", "mine/x": "mine"}
    for ref, runtime in wanted.items():
        assert engine.sessions.model(MAIN, await engine.sessions.patch(MAIN, {"model": ref})).runtime == runtime
    with pytest.raises(InvalidRequest):
        await engine.sessions.patch(MAIN, {"model": "mine/--yolo"})


def test_they_are_not_imported_until_they_are_used():
    script = "import sys, clawtrio.engine.opening; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    loaded = {Path(name).suffix for name in modules if name.startswith("clawtrio.runtimes.")}
    assert loaded == {".api", ".choice", ".embedded", ".meter"}


async def test_a_supervised_turn_goes_to_the_fallback(stage):
    await stage.start("mine/m", fallbacks=["own/m"])
    call = await stage.world.turn("hi", **SUPERVISED)
    assert "hi" in str(call.request.messages)
