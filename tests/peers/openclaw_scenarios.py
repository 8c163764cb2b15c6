"""OpenClaw's real clients against a gateway process. Run inside the rig: SCENARIO GATEWAY OPENCLAW."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import trio
from client import TOKEN, open_client
from gateway import Gateway
from model import open_model
from tui_check import COMPLAINTS, SPINNER, Terminal

MAIN = "agent:main:main"


class Screen(Terminal):
    def forget(self):
        self.earlier = getattr(self, "earlier", "") + self.text
        self._drawn = b""

    async def expect(self, text, within=20):
        assert await self.shows(text, within), f"{text!r} was not drawn"

    def last_lines(self):
        lines = dict.fromkeys(line.strip(" ─") for line in self.text.splitlines() if not SPINNER.search(line))
        return "\n".join(list(lines)[-40:])

    async def settle(self, seconds=0.7):
        await self.shows("\0", seconds)

    async def type(self, text, then=None):
        await self.settle()
        self.forget()
        await self.submit(text + " ")  # The space closes the completion menu.
        if text.startswith("/") and " " in text:
            await self.submit("")  # The first Enter may only have accepted a completion of the argument.
        if then:
            await self.expect(then)

    async def escape(self):
        await self.settle()
        os.write(self.fd, b"\x1b")


async def commands(gateway, model, openclaw, env):
    async def run(*arguments, code=0):
        done = await trio.run_process(
            [openclaw, *arguments], env=env, cwd=env["HOME"], capture_stdout=True, capture_stderr=True, check=False
        )
        assert done.returncode == code, (arguments, done.stdout, done.stderr)
        return (done.stdout + done.stderr if code else done.stdout).decode()

    async def answer(call):
        await (call.fail(400, "the-provider-said-no") if "break" in call.news else call.say("pong-", "4711"))

    model.script = answer
    url = f"ws://127.0.0.1:{gateway.port}"
    env |= {"OPENCLAW_GATEWAY_URL": url, "OPENCLAW_GATEWAY_TOKEN": TOKEN}
    assert "pong-4711" in await run("agent", "--session-key", "agent:main:x", "--message", "hello")
    result = json.loads(await run("agent", "--agent", "main", "--message", "hello", "--json"))
    assert result["result"]["payloads"][0]["text"] == "pong-4711"
    assert "the-provider-said-no" in await run("agent", "--agent", "main", "--message", "break", code=1)
    called = await run("gateway", "call", "sessions.list", "--params", "{}", "--json", "--url", url, "--token", TOKEN)
    assert {row["key"] for row in json.loads(called)["sessions"]} == {MAIN, "agent:main:x"}
    assert json.loads(await run("health", "--json"))["sessions"]["count"] == 2
    assert "main" in await run("health")
    assert json.loads(await run("devices", "list", "--json", "--url", url, "--token", TOKEN))["pending"] == []

    state = Path(env["OPENCLAW_STATE_DIR"])
    state.mkdir(exist_ok=True)
    remote = {"gateway": {"mode": "remote", "remote": {"url": url, "token": TOKEN}}}
    (state / "openclaw.json").write_text(json.dumps(remote))
    assert json.loads(await run("status", "--json"))["gateway"]["reachable"]
    assert re.search(r"\breachable", await run("status"))
    if "2026.7" in openclaw:  # It reads the store's file, which later versions no longer know.
        listed = json.loads(await run("sessions", "--json", "--store", str(gateway.sessions / "sessions.json")))
        assert {row["key"] for row in listed["sessions"]} == {MAIN, "agent:main:x"}


async def bridge(gateway, model, openclaw, env):
    """`openclaw mcp serve` follows conversations by `session.message`, and reads them with `sessions.get`."""
    command = [openclaw, "mcp", "serve", "--url", f"ws://127.0.0.1:{gateway.port}", "--token", TOKEN]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = await trio.lowlevel.open_process(command, env=env, cwd=env["HOME"], **pipes)

    async def ask(method, **params):
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        await server.stdin.send_all(json.dumps(request).encode() + b"\n")
        line = b""
        with trio.fail_after(90):
            while not line.endswith(b"\n"):
                line += await server.stdout.receive_some()
        return json.loads(line)["result"]

    async def use(name, **arguments):
        return (await ask("tools/call", name=name, arguments=arguments))["structuredContent"]

    try:
        about = {"name": "test", "version": "1"}
        await ask("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=about)
        await use("conversations_list")
        model.script = lambda call: call.say("pong")
        async with open_client(gateway.port) as client:
            await client.call("chat.send", sessionKey=MAIN, message="ping", idempotencyKey="r")
        heard = [(await use("events_wait", after_cursor=cursor, timeout_ms=20_000))["event"] for cursor in (0, 1)]
        assert [event["role"] for event in heard] == ["user", "assistant"]
        assert heard[1]["text"] == "pong"
        rows = (await use("messages_read", session_key=MAIN))["messages"]
        assert [row["__openclaw"]["id"] for row in rows] == [event["messageId"] for event in heard]
    finally:
        await server.stdin.aclose()
        server.terminate()
        await server.wait()


async def conversation(gateway, model, tui):
    await tui.type("/verbose full", "verbose full |")
    (gateway.workspace / "notes.md").write_text("door-code-4711")
    await tui.type("read my notes")
    call = await model.next(20)
    await call.part("Looking-now.")
    await tui.expect("Looking-now.")
    await tui.type("and-be-brief")
    await tui.settle()
    await call.use("read", path="notes.md")
    await tui.expect("door-code-4711")
    call = await model.next(20)
    assert "and-be-brief" in call.news
    await call.say("Steered-answer")
    await tui.expect("Steered-answer")

    model.script = lambda call: call.fail(400, "the-provider-said-no")
    await tui.type("fail at once", "the-provider-said-no")
    model.script = None

    await tui.type("a long job")
    call = await model.next(20)
    await call.part("Working-on-it")
    await tui.expect("Working-on-it")
    await tui.escape()
    await tui.expect("run aborted")
    assert call.hung_up.is_set()

    await tui.type("run something")
    await (await model.next(20)).use("exec", command="echo approved-$((6*7))")
    await tui.expect("Approval needed")
    await tui.type("/approve", "Approved.")
    call = await model.next(20)
    assert "approved-42" in call.news
    await call.say("It-ran")
    await tui.expect("It-ran")

    await tui.type("/queue followup", "followup")
    await tui.type("first question")
    call = await model.next(20)
    await tui.type("second question")
    await tui.settle()
    await call.say("First-answer")
    await (await model.next(20)).say("Second-answer")
    await tui.expect("First-answer")
    await tui.expect("Second-answer")

    await tui.type("survive a restart")
    await model.next(20)
    await trio.to_thread.run_sync(gateway.stop, signal.SIGTERM)
    await tui.expect("disconnected")
    await gateway.start()
    call = await model.next(20)
    await tui.expect("reconnected", 40)
    await tui.settle(1.5)
    await call.say("Back-again")
    await tui.expect("Back-again")


async def slash_commands(gateway, model, tui):
    model.script = lambda call: call.say("side-answer" if "side question" in call.news else "plain-answer")
    await tui.type("my-first-words", "plain-answer")
    for typed, drawn in [
        ("/status", "Compactions: 0"),
        ("/gateway-status", "Version: clawtrio"),
        ("/queue", "steer"),
        ("/think high", "thinking set to high"),
        ("/usage tokens", "tokens"),
        ("with a footer", "Usage: "),
        ("/model rig/m", "model set to"),
        ("/context list", "System prompt"),
        ("/compact", "ompact"),
        ("/whoami", "You are device:"),
        ("/commands", "Summarise the older messages"),
        ("/steer go on", "plain-answer"),
        ("/stop", "no active run"),
        ("/btw what now?", "side-answer"),
    ]:
        await tui.type(typed, drawn)
    await tui.escape()
    for typed, drawn in [("/models", "rig/m"), ("/sessions", "my-first-words"), ("/agents", "default")]:
        await tui.type(typed, drawn)
        await tui.escape()
    async with open_client(gateway.port) as client:
        [before] = (await client.call("sessions.list"))["sessions"]
        assert before["thinkingLevel"] == "high"
        # The TUI reloads the history at the reset's event, which can erase its confirmation before that is drawn.
        await tui.type("/reset", "tokens 0/")
        assert "reset failed" not in tui.text
        await tui.type("/new", "new session")
        await tui.type("hello again", "plain-answer")
        rows = {row["key"]: row for row in (await client.call("sessions.list"))["sessions"]}
    assert len(rows) == 2
    assert rows[MAIN]["sessionId"] != before["sessionId"]


async def main(scenario, command, openclaw, scratch):
    home = scratch / "client"
    home.mkdir()
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "OPENCLAW_STATE_DIR": str(home / ".openclaw")}
    env |= {"OPENCLAW_NO_RESPAWN": "1", "TERM": "xterm-256color"}
    async with open_model() as model:
        gateway = Gateway(command, scratch / "gateway", model.port)
        gateway.configure({"tools": {"exec": {"ask": "always"}}})
        try:
            await gateway.start()
            if without_tui := {"commands": commands, "bridge": bridge}.get(scenario):
                await without_tui(gateway, model, openclaw, env)
            else:
                tui = Screen([openclaw, "tui", "--url", f"ws://127.0.0.1:{gateway.port}", "--token", TOKEN], env)
                try:
                    await tui.expect("gateway connected", 90)
                    await tui.settle(1.5)
                    await {"conversation": conversation, "slash_commands": slash_commands}[scenario](
                        gateway, model, tui
                    )
                    tui.forget()
                    complaints = [each for each in COMPLAINTS.findall(tui.earlier) if "the-provider" not in each]
                    assert not complaints, complaints
                    assert "agent is busy" not in tui.earlier
                finally:
                    await tui.settle(0.2)
                    print("The TUI drew last:", tui.last_lines(), "The log:", gateway.log.read_text(), sep="\n")
                    tui.close()
            assert "Traceback" not in gateway.log.read_text(), gateway.log.read_text()
        finally:
            gateway.stop()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        trio.run(main, *sys.argv[1:], Path(folder))
