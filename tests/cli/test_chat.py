import json
import signal
from types import SimpleNamespace

import pytest
import trio

from clawtrio.cli.chatting.conversation import Conversation
from tests.support.commands import open_terminal, run_process
from tests.support.gateway import MAIN, open_process, open_served

ESCAPE, CTRL_D, READY = "\x1b", "\x04", "fake/m"


async def test_a_conversation_with_no_gateway_running(state, model):
    async with open_terminal(state, "chat") as terminal:
        await terminal.shows(READY)
        await terminal.type("\x1b[200~first line\rsecond line\x1b[201~\r")
        call = await model.next_call()
        assert call.news.endswith("first line\nsecond line")
        await call.part("Some **bold** Vec<u8> \x1b]0;title\x07 \x9b2J <http://a.test/%1Bc>\n\n- an item")
        await terminal.shows("• an item")  # While the reply is still open.
        assert "Some bold Vec<u8>" in terminal.text
        assert not any(code in terminal.received for code in (b"\x1b]0", b"\x07", "\x9b".encode(), b"\x1bc"))

        await terminal.type("go \x1aleft\r")  # Ctrl-Z is no letter.
        await terminal.shows("The running turn has been told.")
        await call.use("exec", command="echo from-$((6*7))")
        await terminal.shows("Answer y or n")
        await terminal.type("y\r")
        call = await model.next_call()
        assert "from-42" in call.news
        assert "go left" in call.news
        await terminal.shows("└ from-42")

        await call.part("half a thought")
        await terminal.shows("half a thought")
        await terminal.type(ESCAPE)
        await call.hung_up.wait()
        await terminal.shows("Stopped.")
        assert terminal.text.count("an item") == terminal.text.count("go left") == 1

        await terminal.type("/whoa")
        await terminal.shows("Show your id and rights")
        await terminal.type("\t")
        await terminal.shows("> /whoami")
        await terminal.type("\r")
        await terminal.shows("connection:")
        assert terminal.text.count("Stopped.") == 1
        await terminal.type(CTRL_D)
        assert await terminal.exit_code() == 0


async def test_history_the_queue_and_a_gateway_that_restarts(state, model, nursery):
    async with open_process(state, {**model.config(), "messages": {"queue": {"mode": "followup"}}}) as first:
        client = await first.connect()
        await client.send("an old question")
        await (await model.next_call()).say("an old answer")
        async with open_terminal(state, "chat") as terminal:
            await terminal.shows("an old answer")
            await client.send("from elsewhere")
            await terminal.shows("> from elsewhere")
            await (await model.next_call()).part("cut sho")
            await terminal.type("the next one\r")
            await terminal.shows("Queued, at place 1.")

            first.process.kill()
            await terminal.shows("Reconnecting")
            await terminal.type("typed meanwhile\r")
            model.script = lambda call: call.say(f"Heard {call.news.split()[-1]}.")
            async with open_process(state, port=first.port):
                await terminal.shows("Heard one.")
                await terminal.shows("Heard meanwhile.")
                await terminal.shows("Enter sends")
                assert terminal.text.count("Heard") == 3
                terminal.process.send_signal(signal.SIGTERM)
                assert await terminal.exit_code() == 0
                assert "Traceback" not in terminal.text


@pytest.mark.parametrize("is_first_connection", [True, False])
async def test_a_turn_that_ends_while_a_connection_catches_up_is_shown_once(state, is_first_connection):
    async with open_served(state) as served:
        served.model.otherwise, client = "the answer", await served.connect()
        await client.call("sessions.subscribe")
        await client.ask("the question", idempotencyKey="run")
        history = await client.call("chat.history", sessionKey=MAIN)
        turn = (await client.call("turns.get", runId="run"))["turn"]
    shown = []
    conversation = Conversation(
        SimpleNamespace(line=lambda text, *_: shown.append(text), stream=shown.append, end_reply=list)
    )
    conversation.key = MAIN
    if is_first_connection:
        conversation.show_history(history)
    else:
        conversation.sent("run", "the question")
    for run_id in conversation.catch_up(history):
        conversation.ended(run_id, turn["outcome"])
    for frame in client.frames:
        if "event" in frame:
            conversation.take(frame["event"], frame["payload"])
    assert (shown, conversation.runs) == (["> the question", "the answer"], {})


async def test_escape_stops_a_queued_turn_too(state, model):
    (state / "openclaw.json").write_text(json.dumps({**model.config(), "messages": {"queue": {"mode": "followup"}}}))
    async with open_terminal(state, "chat") as terminal:
        await terminal.shows(READY)
        await terminal.type("the first\r")
        running = await model.next_call()
        await terminal.type("the second\r")
        await terminal.shows("Queued, at place 1.")
        await terminal.type(ESCAPE)
        await running.hung_up.wait()
        await terminal.type("the third\r")
        call = await model.next_call()
        assert (call.news.endswith("the third"), "the second" in call.news) == (True, False)
        await call.say("Heard it.")
        await terminal.shows("Heard it.")
        assert (terminal.text.count("Stopped."), len(model.calls)) == (2, 2)


async def test_piped_input_is_one_message_and_nobody_can_approve(state, model):
    async def answer(call):
        await (call.use("exec", command="touch made") if len(model.calls) == 1 else call.say("Done \x1b[2J"))

    model.script = answer
    result = await run_process(state, "chat", stdin=b"\xef\xbb\xbfone\r\n/new\r\n")
    assert (result.code, result.out) == (0, "Done \ufffd[2J\n")
    assert model.calls[0].news.endswith("one\n/new\n")
    assert "no terminal to ask on" in result.err
    assert not (state / "workspace/made").exists()


async def test_ctrl_c_stops_the_turn_of_agent(state, model, async_cli):
    async with open_terminal(state, "agent", "-m", "hello") as terminal:
        await (call := await model.next_call()).add_tool_call("exec", {"command": "echo yes"})
        await call.use("exec", command="echo yes")
        for times in (1, 2):
            await terminal.shows("Allow it?", times)
            await terminal.type("y\r")
        call = await model.next_call()
        assert call.news.split() == ["yes", "yes"]
        terminal.process.send_signal(signal.SIGINT)
        assert await terminal.exit_code() == 130
        with trio.fail_after(20):
            await call.hung_up.wait()
    listing = (await async_cli("queue", "--json")).json
    assert listing["pending"] == []
    assert listing["ended"][0]["outcome"]["status"] == "aborted"


async def test_a_failed_turn_exits_with_1(state, model):
    model.script = lambda call: call.fail(401, "Incorrect key")
    result = await run_process(state, "agent", "-m", "hello", "--json")
    assert (result.code, result.json["status"]) == (1, "failed")
    assert "Incorrect key" in result.json["reason"]
    assert f"Failed: {result.json['reason']}" in (await run_process(state, "sessions", "show")).out
    async with open_terminal(state, "chat") as terminal:
        await terminal.shows("Incorrect key")
