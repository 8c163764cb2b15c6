"""The engine as an embedding program meets it."""

import base64
import re
import subprocess
import sys
from pathlib import Path

import pytest
import trio

import clawtrio
from clawtrio import Attachment, TurnOptions, events
from clawtrio.errors import ConfigError, InvalidRequest, ModelError, StateLocked, Unavailable
from clawtrio.messages import AssistantMessage, Text, Thinking, Usage
from clawtrio.testing import ScriptedModel
from clawtrio.testing import call as tool_call
from tests.support.histories import PNG
from tests.support.world import GUEST, MAIN, defaults, ended

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example_prints_what_its_docstring_says(example, tmp_path):
    done = subprocess.run([sys.executable, example], capture_output=True, text=True, env={"HOME": str(tmp_path)})
    promised = example.read_text().split("It prints:\n\n")[1].split('"""')[0]
    assert (done.stderr, done.stdout.split()) == ("", promised.split())


def test_every_public_name_exists():
    assert all(getattr(clawtrio, name) for name in clawtrio.__all__)
    assert not hasattr(clawtrio, "no_such_name")


async def test_the_events_of_a_turn_can_be_read_at_any_time(world):
    def look_up(number: int) -> dict:
        """Find an order."""
        return {"order": number}

    world.model.steps += [tool_call("look_up", number=7), ["It ", "ships."]]
    await world.start(tools=[look_up])
    turn = await world.send("Where is it?")
    live = [event async for event in turn.events()]
    assert [type(event).__name__ for event in live if not isinstance(event, events.TextDelta)] == [
        *("Accepted", "Started", "MessageAdded", "ToolStarted", "ToolEnded", "Ended")
    ]
    assert "".join(event.text for event in live if isinstance(event, events.TextDelta)) == "It ships."
    assert [event async for event in turn.events()] == live


async def test_errors_are_plain_exceptions(tmp_path):
    with pytest.raises(ConfigError, match="maxConcurrent"):
        async with clawtrio.open_engine(tmp_path, config=defaults(maxConcurrent="many")):
            pass
    with pytest.raises(ZeroDivisionError):  # noqa: PT012  The error must come from inside the block.
        async with clawtrio.open_engine(tmp_path, model=ScriptedModel()) as engine:
            await engine.submit(MAIN, "still running")
            _ = 1 / 0
    with pytest.raises(Unavailable, match="closed"):
        await engine.submit(MAIN, "too late")
    with pytest.raises(Unavailable, match="closed"):
        await engine.abort(MAIN)


async def test_two_engines_share_a_process_but_not_a_directory(tmp_path):
    async with (
        clawtrio.open_engine(tmp_path / "a", model=ScriptedModel("from a")) as one,
        clawtrio.open_engine(tmp_path / "b", model=ScriptedModel("from b")) as other,
    ):
        turns = [await engine.submit(MAIN, "hi", run_id="same") for engine in (one, other)]
        assert [(await turn.outcome()).text for turn in turns] == ["from a", "from b"]
        with pytest.raises(StateLocked):
            async with clawtrio.open_engine(tmp_path / "a"):
                pass


@pytest.mark.parametrize(
    ("text", "options", "complaint"),
    [
        (" \n", {}, "empty"),
        ("x" * 4_000_001, {}, "4,000,000"),
        ("hi", {"run_id": ""}, "run id"),
        ("hi", {"key": "agent::x"}, "agent:<agentId>"),
        ("hi", {"options": TurnOptions(model="nowhere/none")}, "nowhere/none"),
        ("hi", {"options": TurnOptions(thinking="deeply")}, "minimal"),
        ("hi", {"options": TurnOptions(timeout_s=0)}, "timeout"),
    ],
    ids=range(7),
)
async def test_a_bad_message_is_refused(world, text, options, complaint):
    await world.start()
    with pytest.raises(InvalidRequest, match=complaint):
        await world.send(text, **options)


async def test_without_a_model_the_answer_says_how_to_set_one(world, monkeypatch):
    monkeypatch.setattr("os.environ", {})
    await world.start(model=None)
    assert "ANTHROPIC_API_KEY" in (await world.ask("hello")).reason
    assert "Model: none" in (await world.ask("/status")).text


async def test_images_odd_text_and_literal_commands_reach_the_model(world):
    await world.start()
    call = await world.turn(
        "/new \ud83d\u2028", images=[Attachment(data=base64.b64decode(PNG), mime_type="image/png")], commands=False
    )
    text, image = call.request.messages[0].content
    assert text.text.endswith("/new \ufffd\u2028")
    assert image.data == PNG


@pytest.mark.parametrize(
    ("parts", "shown"),
    [
        (["NO", "_RE", "PLY"], ""),
        (["NO_REPLY", " saved 3 notes"], ""),
        (["NO"], "NO"),
        (["Done.\n\nNO_", "REPLY"], "Done."),
        (["Say ", "NO_REPLY", " to stay silent."], "Say NO_REPLY to stay silent."),
    ],
)
async def test_silence(world, parts, shown):
    world.model.steps.append(parts)
    await world.start()
    outcome = await world.ask("chore")
    assert (outcome.status, outcome.text) == ("answered" if shown else "silent", shown)
    assert "".join(event.text for event in world.seen(events.TextDelta)) == shown


async def test_a_fallback_takes_back_a_broken_reply_and_repeats_no_tool(world):
    runs = []

    def send_mail() -> str:
        """Send it."""
        runs.append(1)
        return "sent"

    spare = ScriptedModel("All done.")
    config = defaults(model={"fallbacks": ["spare/m"]})
    await world.start(config, providers={"spare": spare}, tools=[send_mail])
    turn, call = await world.begin("mail them")
    call.answer(["Sending.", tool_call("send_mail")])
    call = await world.next_call()
    call.stream("All d")
    world.model.otherwise = ModelError("reset by peer", "network")
    call.answer(world.model.otherwise)
    assert ((await ended(turn)).text, runs) == ("Sending.\n\nAll done.", [1])
    assert [event.text for event in world.seen(events.TextReset)] == ["Sending."]


class Ponderer:
    async def complete(self, request, on_delta):
        on_delta(clawtrio.Delta("hmm", "thinking"))
        content = (Thinking("hmm"), Text("not streamed"))
        return AssistantMessage(content=content, api="x", provider="x", model="x", usage=Usage(), stop_reason="stop")


@pytest.mark.parametrize(("level", "kinds"), [("off", []), ("on", [events.Notice]), ("stream", [events.ThinkingDelta])])
async def test_reasoning_is_shown_only_when_asked_for(world, level, kinds):
    await world.start(model=Ponderer())
    await world.ask(f"/reasoning {level}")
    assert (await world.ask("think")).text == "not streamed"
    assert [type(event) for event in world.seen(events.Notice | events.ThinkingDelta)] == kinds


async def test_a_failing_listener_disturbs_nothing(world, caplog):
    engine = await world.start()
    with engine.listen(lambda _: 1 / 0):
        await world.turn("hello")
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize(
    ("answer", "runs"), [("/approve", True), ("/approve {} allow", True), ("/approve {} deny", False)]
)
async def test_a_command_waits_for_approval_and_gives_its_lane_back_meanwhile(real_time_world, answer, runs):
    world = real_time_world
    engine = await world.start(defaults(maxConcurrent=1))
    turn, call = await world.begin("work")
    call.answer(tool_call("exec", command="touch done"))
    async for asked in turn.events():
        if isinstance(asked, events.ApprovalAsked):
            break
    assert "touch done" in asked.action
    await world.turn("the lane is free", key="other")
    assert (await world.ask(f"/approve {asked.approval_id}", sender=GUEST)).status == "failed"
    assert engine.approvals.pending() == [asked]
    await world.ask(answer.format(asked.approval_id))
    await world.next_call()
    assert (world.workspace / "done").exists() == runs


async def test_an_approval_that_nobody_gives_is_a_refusal(world):
    world.model.steps += [tool_call("exec", command="touch done"), "ok"]
    engine = await world.start()
    await world.ask("work")
    assert trio.current_time() == 300
    assert not (world.workspace / "done").exists()
    assert not engine.approvals.pending()


@pytest.mark.parametrize(
    "wrong",
    [
        {"sender": clawtrio.Sender(id=42)},
        {"route": clawtrio.Route(channel="sms", to=5550100)},
        {"queue": clawtrio.QueueOptions(mode="folowup")},
        {"options": TurnOptions(tools="read")},
        {"options": {"timeout_s": 5}},
        {"sender": "shop:42"},
        {"images": [b"GIF89a"]},
    ],
    ids=str,
)
async def test_a_value_that_could_not_be_read_after_a_restart_is_refused(world, wrong):
    await world.start()
    with pytest.raises(InvalidRequest, match=next(iter(wrong))):
        await world.send("hi", **wrong)


async def test_mistakes_that_would_otherwise_pass_in_silence(world, caplog):
    async def listener(event): ...

    engine = await world.start(defaults(persona="clerk"))
    assert "agents.defaults.persona" in caplog.text
    with pytest.raises(InvalidRequest, match="async"):
        engine.listen(listener)
    with pytest.raises(InvalidRequest, match="thinkingLevel"):
        await engine.sessions.patch(MAIN, {"thinking": "high"})
    with pytest.raises(ConfigError, match="complete"):
        async with clawtrio.open_engine(world.state / "other", model=object()):
            pass


async def test_a_fork_that_fails_leaves_no_session_in_the_way_of_the_next(world):
    engine = await world.start()
    await world.turn("my cat is Pamuk")
    with pytest.raises(InvalidRequest, match="no-such-entry"):
        await engine.sessions.fork(MAIN, "copy", "no-such-entry")
    await engine.sessions.fork(MAIN, "copy")
    assert "Pamuk" in (await world.turn("who?", key="copy")).text


async def test_the_programs_of_the_manual_run_with_public_names_alone(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/embedding.md").read_text()
    names = {}
    for snippet in re.findall(r"```python\n(.*?)```", manual, re.DOTALL):
        exec(snippet.replace("trio.run(main)", ""), names)
    assert set(re.findall(r"clawtrio\.(\w+)", manual)) <= {*clawtrio.__all__, "testing"}
    await names["test_the_order_desk"](tmp_path)
    async with clawtrio.open_engine(tmp_path, model=ScriptedModel("One.", "Two.")) as engine:
        answers = [await names["answer"](engine, customer, "Hello") for customer in ("Ab", "aB")]
        assert (answers, (await engine.sessions.page(search="shop")).total) == (["One.", "Two."], 2)
    opened = clawtrio.open_engine
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        clawtrio, "open_engine", lambda state, model, tools: opened(state, model=ScriptedModel("Izmir"), tools=tools)
    )
    await names["main"]()
    assert "Izmir" in next(tmp_path.glob("state/agents/main/sessions/*.jsonl")).read_text()


@pytest.mark.parametrize(("key", "text", "complaint"), [(5, "hi", "session key"), ("a", None, "text")])
async def test_a_key_or_a_text_that_is_no_string_is_refused(world, key, text, complaint):
    engine = await world.start()
    with pytest.raises(InvalidRequest, match=complaint):
        await engine.submit(key, text)


@pytest.mark.parametrize("config", ["openclaw.json", {"agents": ["main"]}, {"agents": {"defaults": 5}}])
async def test_a_config_of_the_wrong_shape_is_refused(tmp_path, config):
    with pytest.raises(ConfigError, match="mapping"):
        async with clawtrio.open_engine(tmp_path, model="ollama/small", config=config):
            pass
