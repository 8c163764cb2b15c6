"""`clawtrio` as a process: its first lines, its signals, its errors and its log."""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
from functools import partial

import pytest
import trio

from clawtrio import __version__, cli
from clawtrio.config.load import load_config
from clawtrio.errors import Unavailable
from clawtrio.gateway.process import first_lines
from clawtrio.logs import LineFormatter
from clawtrio.testing import ScriptedModel
from tests.support.gateway import TOKEN, Device, command_line, open_process, open_served, shown
from tests.support.model_servers import open_model_server


async def run(state_dir, *arguments):
    command, options = command_line(state_dir, *arguments)
    done = await trio.run_process(command, capture_stdout=True, capture_stderr=True, check=False, **options)
    return done.returncode, done.stderr.decode()


@pytest.fixture
def on_hang_up():
    """Sets what a new process inherits, whatever this one did."""
    earlier = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield partial(signal.signal, signal.SIGHUP)
    signal.signal(signal.SIGHUP, earlier)


async def test_under_nohup_it_outlasts_its_terminal(tmp_path, on_hang_up):
    on_hang_up(signal.SIG_IGN)
    async with open_process(tmp_path, {}) as running:
        running.process.send_signal(signal.SIGHUP)
        await (await running.connect()).call("health")
        running.process.terminate()
        await running.process.wait()
    assert "Stopping on SIGTERM" in (tmp_path / "gateway.log").read_text()


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
async def test_with_no_config_it_starts_explains_itself_and_stops(tmp_path, on_hang_up, how):
    async with open_process(tmp_path) as running:
        token = (tmp_path / "clawtrio/token").read_text().strip()
        client = await running.connect(auth={"token": token})
        assert "API_KEY" in shown(await client.ask("hello"))
        running.process.send_signal(how)
        await client.event("shutdown")
        assert (await client.close_code(), await running.process.wait()) == (1012, 0)
    assert "API_KEY" in running.first_lines
    log = (tmp_path / "gateway.log").read_text()
    assert token not in running.first_lines + log
    assert "Traceback" not in log


async def test_what_keeps_it_from_starting_is_one_line(serve, tmp_path, tmp_path_factory):
    served, other = await serve(), tmp_path_factory.mktemp("other")
    failures = [await run(tmp_path, "gateway", "run", "--port", 0)]
    failures.append(await run(other, "gateway", "run", "--port", served.port))
    (other / "openclaw.json").write_text("{gateway: {port: 'high'}}")
    failures.append(await run(other, "gateway", "run"))
    assert [code for code, _ in failures] == [75, 69, 78], failures
    assert all(message.startswith("clawtrio: ") and message.count("\n") == 1 for _, message in failures)


async def test_a_taken_port_resumes_no_old_turn(tmp_path):
    async with open_served(tmp_path) as served:
        await (await served.connect()).send("hello")
    model = ScriptedModel(otherwise="ok")
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(Unavailable, match="in use"):
        async with open_served(tmp_path, {"gateway": {"port": taken.getsockname()[1]}}, model):
            pass
    assert not model.requests


async def test_only_a_terminal_is_shown_the_token(serve):
    gateway = (await serve({"canvasHost": {"enabled": True}})).gateway
    on_screen, in_file = ("\n".join(first_lines(gateway, to_terminal=each)) for each in (True, False))
    assert f"{gateway.url}#token={TOKEN}" in on_screen
    assert TOKEN not in in_file
    assert "scripted/model" in in_file
    assert in_file.count("canvasHost") == 1


def test_help_imports_no_command_and_not_click():
    script = "import sys, clawtrio.cli as cli; cli.main(['--help']); print(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert all(name in done.stdout for name in cli.COMMANDS)
    assert not [name for name in done.stderr.split() if name.startswith(("click", "trio", "clawtrio.cli."))]


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_every_command_has_its_help(name, capsys):
    assert cli.main([name, "--help"]) == 0
    assert f"clawtrio {name}" in capsys.readouterr().out


def test_the_version_and_mistakes(capsys):
    assert [cli.main(each) for each in (["--version"], ["nothing"], ["gateway", "run", "--port", "x"])] == [0, 2, 2]
    assert __version__ in capsys.readouterr().out


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [
        (FileNotFoundError(2, "No such file", "a.txt"), 74, "clawtrio: a.txt: No such file\n"),
        (ExceptionGroup("", [Unavailable("Later.")]), 69, "clawtrio: Later.\n"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_errors_become_one_line(monkeypatch, capsys, error, code, message):
    def fail(arguments):
        raise error

    monkeypatch.setattr(cli, "_dispatch", fail)
    assert (cli.main(["gateway"]), capsys.readouterr().err) == (code, message)


def test_a_closed_pipe_is_quiet():
    read_end, write_end = os.pipe()
    os.close(read_end)
    done = subprocess.run([sys.executable, "-m", "clawtrio", "--help"], stdout=write_end, stderr=subprocess.PIPE)
    os.close(write_end)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_a_log_line_holds_no_secret_and_cannot_be_forged(tmp_path, log_format):
    config = load_config(tmp_path, {"gateway": {"auth": {"token": TOKEN}}, "clawtrio": {"logFormat": log_format}}, {})
    record = logging.makeLogRecord({"msg": f"a {TOKEN}\nerror \x1b[2J\ud83d", "fields": {"why": TOKEN, "count": 2}})
    line = LineFormatter(config).format(record)
    assert TOKEN not in line
    assert line.isprintable()
    assert json.loads(line)["count"] == 2 if log_format == "json" else line.endswith("count=2")


async def test_all_that_a_gateway_stores_is_private(tmp_path):
    def script(call):
        return call.use("memory_search", query="tea") if "recall" in call.news else call.say("ok")

    async with open_model_server(script) as server, open_process(tmp_path, server.config()) as running:
        given = {tmp_path / "openclaw.json", tmp_path / "gateway.log"}
        client = await running.connect(device=Device())
        for text in ("hi", "recall", "/compact", "/fork copy", "/new"):
            await client.ask(text)
        await client.call("usage.summary")
        running.process.terminate()
        await running.process.wait()
    modes = {path: path.stat().st_mode & 0o777 for path in set(tmp_path.rglob("*")) - given}
    assert len(modes) > 10
    assert modes == {path: 0o700 if path.is_dir() else 0o600 for path in modes}
