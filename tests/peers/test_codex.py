"""The real Codex and the real Claude Code on a scripted model, with loopback as their only network.

Each test runs this file again as a script inside that isolation.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import trio

from clawtrio import events
from clawtrio.nursery import open_plain_nursery
from tests.support import model_servers
from tests.support.world import MAIN, World, ended
from tests.tools.harness import running, until

pytestmark = [pytest.mark.peers, pytest.mark.timeout(600)]

CHECKOUT = Path(__file__).parents[2]
RIG = CHECKOUT.parent / "shared" / "rig" / "run"
PACKAGES = {"codex": "@openai/codex@0.177.4", "claude": "@anthropic-ai/claude-code@2.1.358"}
SCENARIOS = ("resuming", "commands", "stopping", "stepping", "spending", "refused")


def installed(name):
    cache = Path(tempfile.gettempdir()) / "clawtrio-peers" / PACKAGES[name].rpartition("/")[2]
    if not (cache / "ready").exists():
        subprocess.run(["npm", "install", "--prefix", cache, "--ignore-scripts", PACKAGES[name]], check=True)
        (cache / "ready").touch()
    return next(cache.glob("node_modules/" + {"codex": ".bin/codex", "claude": "*/claude-code-*/claude"}[name]))


@pytest.mark.parametrize(
    ("name", "scenario"),
    [*((name, each) for name in PACKAGES for each in SCENARIOS), ("codex", "steering")],
)
def test_the_real_program(name, scenario, tmp_path):
    if not RIG.exists():
        pytest.skip(f"{RIG} is not there")
    inner = ["env", "-i", f"PATH={os.environ['PATH']}", f"HOME={tmp_path}", sys.executable]
    inner += ["-m", "tests.peers.test_codex", name, installed(name), scenario]
    launch = "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])"
    subprocess.run([RIG, "python", "-c", launch, *inner], cwd=CHECKOUT, check=True, timeout=120)


def accept_their_requests():
    """They use more of the APIs than the strict fakes know, and it is not their requests that are on trial."""
    receive = model_servers._receive_request

    async def without_query(stream, http):
        if request := await receive(stream, http):
            head, body = request
            return SimpleNamespace(target=head.target.partition(b"?")[0], headers=head.headers), body
        return None

    model_servers._receive_request = without_query
    model_servers.validate = lambda _, body, **__: SimpleNamespace(
        tokens=100, shown=str(body.get("input") or body["messages"])
    )


@asynccontextmanager
async def open_world(name, command):
    home = Path.home()
    async with model_servers.open_model_server() as server, open_plain_nursery() as nursery:
        (home / ".codex").mkdir()
        provider = f'name = "local"\nbase_url = "{server.url}/v1"\nwire_api = "responses"'
        (home / ".codex/config.toml").write_text(f'model_provider = "local"\n[model_providers.local]\n{provider}')
        env = {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_API_KEY": model_servers.API_KEY}
        env["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"] = "1"
        config = {
            "agents": {"defaults": {"cliBackends": {"claude-cli": {"command": command, "env": env}}}},
            "plugins": {"entries": {"codex": {"config": {"appServer": {"command": command}}}}},
        }
        config["clawtrio"] = {"maxSteps": 3, "spend": {"perRunUsd": 0.1}}
        world = World(home / "state", nursery)
        await world.start(config, model={"codex": "codex/gpt-5.4", "claude": "claude-cli/claude-sonnet-4-6"}[name])
        yield world, server
        await world.stop()


async def exchange(world, server, text, reply):
    turn, call = await world.send(text), await server.next_call()
    await call.say(reply[:2], reply[2:], cached_tokens=40)
    outcome = await ended(turn, 30)
    assert (outcome.text, outcome.input_tokens, outcome.output_tokens) == (reply, 100, 7), outcome
    assert (await world.engine.sessions.get(MAIN)).input_tokens == 60
    return call


async def run_command(world, call, command, allow=True):
    if call.api == model_servers.ANTHROPIC:
        await call.use("Bash", command=command)
    else:
        await call.use("exec_command", cmd=command)
    await until(world.engine.approvals.pending)
    world.engine.approvals.answer(world.engine.approvals.pending()[0].approval_id, allow)


async def resuming(world, server):
    call = await exchange(world, server, "I am Ada.", "Hello, Ada.")
    assert "personal assistant" in str(call.body)
    await world.restart()
    call = await exchange(world, server, "Who am I?", "Ada.")
    assert "Hello, Ada." in call.shown
    assert "<conversation>" not in call.shown

    bindings = (await world.engine.sessions.get(MAIN)).stored["cliSessionBindings"]
    lost = {name: each | {"sessionId": "11111111-1111-4111-8111-111111111111"} for name, each in bindings.items()}
    await world.engine.sessions.annotate(MAIN, {"cliSessionBindings": lost})
    call = await exchange(world, server, "Still?", "Yes, Ada.")
    assert "<conversation>" in call.shown
    assert "Hello, Ada." in call.shown


async def commands(world, server):
    turn = await world.send("Make files.")
    await run_command(world, await server.next_call(), "touch allowed")
    await run_command(world, await server.next_call(), "touch denied", allow=False)
    await (await server.next_call()).say("Done.")
    assert (await ended(turn, 30)).text == "Done."
    assert [(world.workspace / name).exists() for name in ("allowed", "denied")] == [True, False]
    assert [event.result.is_error for event in world.seen(events.ToolEnded)] == [False, True]


async def stopping(world, server):
    turn, call = await world.send("Talk."), await server.next_call()
    await call.part("Once upon")
    await until(lambda: world.seen(events.TextDelta))
    await world.engine.abort(MAIN)
    assert (await ended(turn, 30)).status == "aborted"
    await until(call.hung_up.is_set)

    def sleepers():
        found = subprocess.run(["pgrep", "-f", f"^sleep {os.getpid()}"], capture_output=True)
        return [pid for pid in map(int, found.stdout.split()) if running(pid)]

    await world.send("Wait.")
    await run_command(world, await server.next_call(), f"sleep {os.getpid()}")
    await until(sleepers)
    await world.engine.abort(MAIN)
    assert not sleepers()
    assert "Talk." in (await exchange(world, server, "Are you there?", "Yes.")).shown


async def keep_calling(world, server, **usage):
    def look() -> str:
        """Look round."""
        return "Nothing."

    async def look_again(call):
        tool = ("Glob", {"pattern": "*"}) if call.api == model_servers.ANTHROPIC else ("look", {})
        await trio.sleep(0.5)  # No real model answers before the gateway has heard of the call before.
        await call.add_tool_call(*tool)
        await call.finish(**usage)

    world.engine.add_tool(look)
    server.script = look_again
    return await ended(await world.send("Go round."), 60)


async def stepping(world, server):
    assert "maxSteps" in (await keep_calling(world, server)).reason
    assert len(world.seen(events.ToolStarted)) == 3


async def spending(world, server):
    assert "perRunUsd" in (await keep_calling(world, server, prompt_tokens=25_000)).reason
    assert len(world.seen(events.ToolStarted)) == 2


async def refused(world, server):
    await exchange(world, server, "I am Ada.", "Hello, Ada.")
    server.script = lambda call: call.fail(400, "The history is malformed.")
    assert "malformed" in (await ended(await world.send("Hello?"), 60)).reason
    server.script = None
    assert "<conversation>" in (await exchange(world, server, "Who am I?", "Ada.")).shown


async def steering(world, server):
    async def look_up() -> str:
        """Find the order."""
        await until(lambda: len(world.seen(events.MessageAdded)) == 3)
        return "It has left."

    world.engine.add_tool(look_up)
    first = await world.send("Where is my order?")
    await (await server.next_call()).use("look_up")
    await until(lambda: world.seen(events.ToolStarted))
    later = await world.send_all("In red.", "And large.")
    call = await server.next_call()
    assert "It has left." in call.shown
    assert [part["text"].partition("] ")[2] for part in call.body["input"][-1]["content"]] == ["In red.", "And large."]
    await call.say("Noted.")
    assert (await ended(first, 30)).text == "Noted."
    assert [(await ended(turn)).answered_by for turn in later] == [first.run_id] * 2


async def main(name, command, scenario):
    accept_their_requests()
    async with open_world(name, command) as (world, server):
        await globals()[scenario](world, server)


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
