"""Every `clawtrio ...` of the manual parses, and runs against a gateway unless it needs more than that."""

import importlib
import io
import re
import shlex
import shutil
import subprocess
import sys

import click
import pytest
import trio

from clawtrio.cli import COMMANDS, main
from clawtrio.testing import ScriptedModel
from tests.docs.manual import PATHS, ROOT, pages_with, pieces
from tests.support.commands import run_process, seed
from tests.support.gateway import COMPLETIONS, TOKEN, open_served

SHELLS = ("sh", "console")
NEED_MORE = ("gateway", "import", "storage", "pairing", "bench", "doctor --fix", "cron run ")
"""Their own process, OpenClaw's files, a database, a chat service, much time, a stopped gateway or a job's network."""
NUMBERS = dict.fromkeys(("N", "MINUTES", "SECONDS", "TOKENS"), "1")
LINE = re.compile(
    r"""(?:^|[|&;(] *|\$ |\.venv/bin/)clawtrio (?![\d.]+ )((?:'[^']*'|"[^"]*"|\S\|\S|[^#|&;()\n])+)""", re.MULTILINE
)


def command_lines(piece):
    """Each as words. What is in brackets is given, and of `a|b` the first."""
    text = piece.text.replace("\\\n", " ")
    if piece.columns[:1] == ("Subcommand",):
        text = f"clawtrio {piece.heading} {text}"
    for line in LINE.findall(text):
        words = [word for word in shlex.split(re.sub(r" [<>]+ ?\S+", "", line)) if word not in ("...", "…")]
        bare = [word if " " in word else word.strip("[]").partition("|")[0] for word in words]
        yield [NUMBERS.get(word, word) for word in bare]


def command_named(name):
    return importlib.import_module(f"clawtrio.cli.{name}").command


def parse(words):
    """Raises `click.MissingParameter` if the line only names a command."""
    if words[0] in ("--help", "--version", "help"):
        return
    assert words[0] in COMMANDS
    command, rest = command_named(words[0]), words[1:]
    if isinstance(command, click.Group):
        if not rest and "list" not in command.commands:
            raise click.MissingParameter
        rest = command.with_default(rest) if hasattr(command, "with_default") else rest
        command, rest = command.commands[rest[0]], rest[1:]
    command.make_context(words[0], [word for word in rest if word != "--help"])


async def run(words, state, capsys, monkeypatch):
    if words[0] in ("agent", "chat"):  # They take signals, which only a main thread can.
        return await run_process(state, *words, stdin=b"piped")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"piped")))
    return await trio.to_thread.run_sync(main, words), *capsys.readouterr()


def is_whole(piece, words):
    try:
        parse(words)
    except click.MissingParameter:
        assert piece.kind == "span", f"{piece} {words}"
        return False
    except (click.UsageError, KeyError) as error:
        raise AssertionError(f"{piece} {words}: {error}") from None
    return True


@pytest.mark.parametrize(
    "path", [path for path in PATHS if "clawtrio " in path.read_text()], ids=lambda path: path.name
)
async def test_a_pages_commands(path, home, capsys, monkeypatch):
    found = [(piece, words) for piece in pieces("span", *SHELLS, path=path) for words in command_lines(piece)]
    lines = [(piece, words) for piece, words in found if is_whole(piece, words)]
    # In a sentence, a line's names may stand for things that do not exist here.
    lines = [(piece, words) for piece, words in lines if piece.kind != "span" or len(words) == 1 or piece.columns]
    if not (lines := [(piece, words) for piece, words in lines if not " ".join(words).startswith(NEED_MORE)]):
        return
    (state := home / ".openclaw").mkdir(0o700)
    (state / ".env").write_text(f"OPENCLAW_GATEWAY_TOKEN={TOKEN}\n")
    transcript = seed(state, "main", "abcd")
    async with open_served(state, model=ScriptedModel(otherwise="Hello.")) as served:
        client = await served.connect()
        for number, (piece, words) in enumerate(lines):
            key = f"session{number}"
            run_id = (await client.ask("Hi", key))["runId"]
            entry = (await client.call("chat.history", sessionKey=key))["messages"][-1]["__openclaw"]["id"]
            things = {"KEY": key, "RUN_ID": run_id, "ENTRY": entry, "FILE": str(transcript), "NEW": f"new{number}"}
            more = {"setup": ["--no-check"], "append": ["--data", "1"]}
            given = [things.get(word, word) for word in words] + [each for word in words for each in more.get(word, ())]
            if words == ["setup"]:  # It is a dialogue.
                continue
            for channel in re.findall(r"--channel (\w+)", " ".join(words)):
                served.engine.add_channel(channel, lambda outgoing: trio.sleep(0))
            code, _, complaint = await run(given, state, capsys, monkeypatch)
            may_find_nothing = not {"doctor", "search", "abort"}.isdisjoint(words)
            assert code in (0, int(may_find_nothing)), f"{piece} {given}: {complaint}"


def test_command_lines_are_found():
    assert sum(len(list(command_lines(piece))) for piece in pieces("span", *SHELLS)) > 50


def test_the_options_on_the_command_lines_page():
    groups = [command_named(name) for name in COMMANDS]
    commands = [each for group in groups for each in (group, *getattr(group, "commands", {}).values())]
    known = {name for each in commands for param in each.params for name in (*param.opts, *param.secondary_opts)}
    spans = pieces("span", path=ROOT / "docs/cli.md")
    assert {span.text.split()[0] for span in spans if re.match("--?[a-z]", span.text)} - known <= {"--help"}
    assert COMMANDS.keys() <= {span.text.split()[0] for span in spans}


@pytest.mark.parametrize("path", pages_with("sh"), ids=lambda path: path.name)
def test_shell_blocks_are_well_formed(path):
    subprocess.run(
        ["bash", "-n"], input="".join(block.text for block in pieces("sh", path=path)), text=True, check=True
    )


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
@pytest.mark.parametrize("block", [block for block in pieces("sh") if block.text.startswith("curl")], ids=str)
async def test_requests_by_curl(block, home):
    """Each is sent to the test's gateway, whatever address it names."""
    hook_token = TOKEN[::-1]
    config = {**COMPLETIONS, "hooks": {"enabled": True, "token": hook_token}}
    async with open_served(home, config, ScriptedModel(otherwise="Hello.")) as served:
        variables = re.findall(r"\$(\w*TOKEN)", block.text)
        script = "".join(f"{name}={hook_token if 'HOOK' in name else TOKEN}\n" for name in variables)
        script += f'curl() {{ command curl -fsS --connect-to ::127.0.0.1:{served.port} "$@"; }}\n'
        done = await trio.run_process(["bash", "-ec", script + block.text], capture_stdout=True)
    assert done.stdout
