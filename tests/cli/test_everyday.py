"""What people do at a shell without reading the manual: typos, pipes, small windows, several commands at once."""

import json
import os
import signal
import subprocess

import pytest
import trio

from clawtrio.cli import COMMANDS
from tests.support.commands import open_terminal, run_process, seed
from tests.support.gateway import TOKEN, command_line, open_process, open_served


@pytest.mark.parametrize("name", COMMANDS)
def test_no_help_is_cut_short(cli, name):
    first, *rest = cli("help", name).out.splitlines()
    assert first.startswith(f"Usage: clawtrio {name}")
    assert not [line for line in rest if line.endswith("...")]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["stauts"], "Did you mean 'status'?"),
        (["sessions", "lsit"], "Did you mean 'list'?"),
        (["sessions", "reset", ""], "session key is empty"),
        (["agent", "-m", "hi", "-s", " "], "session key is empty"),
        (["queue", "-s", ""], "session key is empty"),
    ],
)
def test_slips(cli, state, arguments, words):
    seed(state, "main", "ab")
    result = cli(*arguments)
    assert (result.code, words in result.err) == (2, True)


@pytest.mark.parametrize(
    "line", ["--json --state-dir other sessions show", "sessions --state-dir=other --json show main"]
)
def test_the_shared_options_may_stand_before_a_command(cli, state, line):
    (other := state.with_name("other")).mkdir()
    seed(other, "main", "ab")
    assert len(cli(*line.split()).json["messages"]) == 2


def test_a_dash_is_standard_output(cli, state):
    seed(state, "main", "ab")
    assert cli("sessions", "export", "main", "-o", "-").out.startswith("# agent:main:main")


@pytest.mark.parametrize(
    ("script", "code"),
    [
        ('"$@" sessions export main | head -c1; exit ${PIPESTATUS[0]}', 141),
        ('"$@" status >&-', 0),
        ('"$@" chat <&- 2>/dev/null', 2),
        ('PYTHONIOENCODING=latin-1 "$@" usage', 0),
    ],
)
def test_odd_streams(state, script, code):
    seed(state, "main", ["long " * 50_000, "ok"])
    command, options = command_line(state)
    done = subprocess.run(["bash", "-c", script, "bash", *command], capture_output=True, **options)
    assert (done.returncode, done.stderr) == (code, b"")


@pytest.mark.parametrize(("columns", "line"), [(70, "agent:main:main  0 s ago  "), (30, "Session  agent:main:main")])
async def test_a_table_fits_its_window(state, columns, line):
    seed(state, "main", "ab", label="word " * 4 + "x" * 80, updatedAt=2**42)
    async with open_terminal(state, "sessions", columns=columns) as terminal:
        await terminal.shows("…")
        assert any(each.startswith(line) for each in terminal.text.splitlines())
        assert (
            max(map(len, terminal.received.decode().replace("\x1b[1m", "").replace("\x1b[0m", "").splitlines()))
            <= columns
        )


async def test_a_servers_words_cannot_drive_the_terminal_through_the_log(state, model):
    model.script = lambda call: call.fail(401, "No \x1b[2J")
    result = await run_process(state, "agent", "-m", "hi")
    assert (result.code, "\x1b" in result.err, "Turn failed" in result.err) == (1, False, False)


async def test_commands_without_a_gateway_take_turns(state, model):
    results = []

    async def send(key):
        results.append(await run_process(state, "agent", "-m", key, "-s", key))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(send, "first")
        first = await model.next_call()
        nursery.start_soon(send, "second")
        assert not (await run_process(state, "status", "--json")).json["gateway"]["running"]
        await first.say("one")
        await (await model.next_call()).say("two")
    assert sorted((each.code, each.out) for each in results) == [(0, "one\n"), (0, "two\n")]


async def test_a_wrong_token_and_a_second_gateway_are_explained(async_cli, state, monkeypatch):
    async with open_served(state) as served:
        monkeypatch.setenv("OPENCLAW_GATEWAY_TOKEN", TOKEN[::-1])
        refused = await async_cli("queue")
        assert (refused.code, "OPENCLAW_GATEWAY_TOKEN" in refused.err) == (69, True)
        second = await run_process(state, "gateway", "run", "--port", served.port)
        assert (second.code, f"pid {os.getpid()}" in second.err) == (75, True)


async def test_a_second_ctrl_c_leaves_a_gateway_that_hangs(state, model):

    async with open_process(state) as gateway, open_terminal(state, "agent", "-m", "hi") as terminal:
        await model.next_call()
        gateway.process.send_signal(signal.SIGSTOP)
        with trio.fail_after(10):
            while terminal.process.poll() is None:
                terminal.process.send_signal(signal.SIGINT)
                await trio.sleep(0.3)
        assert terminal.process.returncode in (130, -signal.SIGINT)


def test_doctor_reports_a_broken_config_and_a_missing_key(cli, state):
    (state / "openclaw.json").write_text("{gateway: ,}")
    broken = cli("doctor", "--json")
    assert (broken.code, "line 1" in broken.json["findings"][0]["message"]) == (78, True)
    (state / "openclaw.json").write_text(json.dumps({"agents": {"defaults": {"model": "openai/gpt-6-sol"}}}))
    assert "OPENAI_API_KEY" in cli("doctor").out
    (state / ".env").write_text("OPENAI_API_KEY=sk-0123456789")
    assert cli("doctor").code == 0
