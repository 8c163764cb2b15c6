import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from clawtrio.cli import reach
from clawtrio.config.load import load_config
from clawtrio.gateway.port import note_port
from clawtrio.storage.local.guard import lock_state
from tests.support.commands import seed
from tests.support.gateway import MAIN, PROXIED, TOKEN, Device, Refused, open_served

DAY_MS = 86_400_000


def said(cli, key="main"):
    messages = cli("sessions", "export", key, "--json").json["messages"]
    return [each["content"][0]["text"] if type(each["content"]) is list else each["content"] for each in messages]


def test_reading_needs_neither_trio_nor_the_engine_and_writes_only_caches(state):
    seed(state, "main", ["hello", "hi"])
    before = {path: path.read_bytes() for path in state.rglob("*") if path.is_file()}
    script = """if True:
        import sys
        from clawtrio.cli import main
        assert main(["--help"]) == 0 and "click" not in sys.modules
        for line in ("status", "sessions", "sessions show", "sessions search hello", "sessions export main",
                     "usage --by session", "queue", "devices", "doctor"):
            assert main(line.split()) == (line == "doctor"), line
            assert not {"trio", "asyncio", "clawtrio.engine"} & sys.modules.keys(), line
    """
    subprocess.run([sys.executable, "-c", script], check=True)
    after = {path: path.read_bytes() for path in state.rglob("*") if path.is_file() and path.parent.name != "cache"}
    assert after == before


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("sessions show nobody", 2, "no session agent:main:nobody"),
        ("sessions delete nobody", 2, "no session agent:main:nobody"),
        ("sessions show agent:ghost:main", 2, "no agent 'ghost'"),
        ("sessions show main --before x", 2, "not in this transcript"),
        ("sessions branch main e9", 2, "no entry 'e9'"),
        ("sessions append main note --data {", 2, "--data"),
        ("sessions export main -o state/agents/main/sessions/sessions.json", 74, "File exists"),
        ("sessions search zebra", 1, "Nothing found"),
        ("queue show nothing", 2, "No message has the run id"),
        ("queue abort", 2, "Give one of"),
        ("devices approve abc", 2, "No waiting request"),
        ("agent -m -", 2, "empty"),
        ("setup", 2, "--model"),
        ("status --check", 3, ""),
    ],
)
def test_mistakes(cli, state, arguments, code, words):
    seed(state, "main", ["hello", "hi"])
    result = cli(*arguments.split())
    assert result.code == code
    assert words in result.err


def test_list_show_search_and_export(cli, state):
    old = int(time.time() * 1000) - 3 * DAY_MS
    long = [f"message {number}" for number in range(1201)]
    path = seed(state, "main", long, totalTokens=500, contextTokens=1000, label="Home\x1b[2J\x9b")
    seed(state, "old", ["İstanbul'da kahve", "ok"], at=old)

    listing = cli("sessions", "--json")
    assert [row["key"] for row in listing.json["sessions"]] == [MAIN, "agent:main:old"]
    assert listing.json["sessions"][0]["sessionFile"] == str(path)
    assert cli("sessions", "--json", "--active", 60).json["totalCount"] == 1
    assert cli("sessions", "--json", "--limit", 1).json["hasMore"]
    assert "50%" in cli("sessions").out
    assert not {"\x1b", "\x9b"} & set(cli("sessions").out + listing.out)

    page = cli("sessions", "show", "MAIN", "--limit", 2, "--json").json
    earlier = cli("sessions", "show", "--limit", 1, "--before", page["before"], "--json").json
    assert [each["entryId"] for each in earlier["messages"] + page["messages"]] == ["e1198", "e1199", "e1200"]

    [hit] = cli("sessions", "search", "istanbul", "--json").json["hits"]
    assert (hit["key"], hit["entryId"]) == ("agent:main:old", "e0")
    assert cli("sessions", "search", "istanbul", "-s", "main").code == 1

    assert said(cli) == long
    assert cli("sessions", "export", "main", "--format", "jsonl").out == path.read_text()
    assert cli("sessions", "export", "main", "-o", "out.md").code == 0
    assert (state.parent / "out.md").read_text().endswith("message 1200\n")


def test_status_shows_where_each_store_is(cli, state):
    (state / "openclaw.json").write_text('{"agents": {"list": [{"id": "main"}, {"id": "work"}]}}')
    paths = [str(state / f"agents/{agent}/sessions/sessions.json") for agent in ("main", "work")]
    assert cli("status", "--json").json["sessions"]["paths"] == paths
    assert all(path in cli("status").out for path in paths)


async def test_status_shows_the_model_of_the_gateway_that_runs(async_cli, state):
    """Its key may be in another shell's variables, and the config may have changed since it started."""
    (state / "openclaw.json").write_text(json.dumps({"gateway": {"auth": {"token": TOKEN}}}))
    assert (await async_cli("status", "--json")).json["model"] is None
    async with open_served(state):
        assert (await async_cli("status", "--json")).json["model"] == "scripted/model"


@pytest.mark.parametrize("left_behind", [False, True])
def test_no_token_goes_to_a_port_that_the_holder_of_the_directory_has_not_noted(cli, state, monkeypatch, left_behind):
    monkeypatch.setattr(reach, "SILENT_POLLS", 1)
    monkeypatch.setattr("clawtrio.gateway.client.CONNECT_TIMEOUT_S", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as stranger, ExitStack() as stack:
        stranger.setblocking(False)
        (state / "openclaw.json").write_text(json.dumps({"gateway": {"port": stranger.getsockname()[1]}}))
        (config := load_config()).own_dir.mkdir()
        if left_behind:  # In a container, one process after another has the same pid.
            note_port(config, config.gateway.port)
        stack.callback(os.close, lock_state(config))
        result = cli("status", "--check")
        with pytest.raises(BlockingIOError):
            stranger.accept()
    assert (result.code, "serves no port" in result.out) == (3, True)


def test_changes_without_a_gateway(cli, state):
    seed(state, "main", ["one", "two", "three", "four"])
    assert cli("sessions", "fork", "main", "copy", "--at", "e1").code == 0
    assert said(cli, "copy") == ["one", "two"]
    assert cli("sessions", "branch", "main", "e1", "--summary", "").code == 0
    assert cli("sessions", "append", "main", "note", "--text", "-", stdin=b"a note").code == 0
    assert cli("sessions", "append", "main", "mark", "--data", '{"n": 1}').code == 0
    assert said(cli) == ["one", "two", "a note"]
    last = json.loads(cli("sessions", "export", "main", "--format", "jsonl").out.splitlines()[-1])
    assert (last["customType"], last["data"]) == ("mark", {"n": 1})

    assert cli("sessions", "reset", "main").code == 0
    assert said(cli) == []
    assert cli("sessions", "search", "three", "--json").json["hits"][0]["key"] == MAIN
    assert cli("sessions", "delete", "copy", "--json").json["archived"]
    assert [hit["key"] for hit in cli("sessions", "search", "two", "--json").json["hits"]] == [MAIN]
    assert cli("status", "--json").json["sessions"]["count"] == 1


async def test_compact_without_a_gateway(async_cli, state, model):
    seed(state, "main", ["long " * 4000] * 12)
    model.script = lambda call: call.say("The gist.")
    assert (await async_cli("sessions", "compact", "main")).out.startswith("Compacted from")
    assert "The gist." in (await async_cli("sessions", "show")).out


def test_usage_follows_every_change_of_the_files(cli, state):
    now = int(time.time() * 1000)
    main, old = seed(state, "main", "abcd"), seed(state, "old", "ab", at=now - 10 * DAY_MS)
    usage = cli("usage", "--json", "--by", "session", "--by", "day", "--by", "model").json
    assert (usage["input"], usage["cost"], len(usage["byDay"])) == (300, 1.5, 2)
    assert {key: each["calls"] for key, each in usage["bySession"].items()} == {MAIN: 2, "agent:main:old": 1}
    assert usage["byModel"]["p/old"]["output"] == 10
    assert cli("usage", "--json", "--days", 2).json["calls"] == 2
    assert "█" * 8 + "\n" in cli("usage").out

    seed(state, "main", "abcdef")
    old.unlink()
    assert cli("usage", "--json").json["calls"] == 3
    main.rename(f"{main}.reset.2026-07-01T04-00-00.000Z")
    (state / "clawtrio/cache/usage-ledger").write_bytes(b"\xc1 damaged")
    assert list(cli("usage", "--json", "--by", "session").json["bySession"]) == [MAIN]


async def test_the_queue_and_devices_with_and_without_a_gateway(async_cli, state):
    (state / "openclaw.json").write_text(json.dumps({"gateway": {"auth": {"token": TOKEN}}}))
    async with open_served(state, {"messages": {"queue": {"mode": "followup"}}}) as served:
        client, device = await served.connect(), Device()
        first, second, third, fourth = [await client.send(text) for text in ("a", "b", "c", "d")]
        assert (await async_cli("status", "--check", "--json")).json["pendingTurns"] == 4
        assert (await async_cli("queue", "show", third, "--json")).json["behind"] == second
        assert "queued (2)" in (await async_cli("queue")).out
        assert (await async_cli("queue", "abort", second, "--json")).json["runIds"] == [second]
        assert (await async_cli("doctor", "--fix")).code == 75

        with pytest.raises(Refused):
            await served.connect(PROXIED, device=device)
        [request] = (await async_cli("devices", "--json")).json["pending"]
        assert (await async_cli("devices", "approve", request["requestId"][:6])).code == 0
        await served.connect(PROXIED, device=device)

    assert "aborted" in (await async_cli("queue", second)).out
    assert (await async_cli("queue", "abort", third)).code == 0
    assert (await async_cli("sessions", "append", "main", "mark", "--data", "1")).code == 0
    refused = await async_cli("agent", "-m", "hello")
    assert (refused.code, "are waiting (2)" in refused.err) == (69, True)
    assert [turn["runId"] for turn in (await async_cli("queue", "--json")).json["pending"]] == [first, fourth]
    assert set((await async_cli("queue", "abort", "--all", "--json")).json["runIds"]) == {first, fourth}

    [paired] = (await async_cli("devices", "--json")).json["paired"]
    assert (paired["deviceId"], "salt" in paired) == (device.id, False)
    assert (await async_cli("devices", "remove", device.id[:8])).code == 0
    assert (await async_cli("devices")).out == "No device is paired.\n"


def test_doctor_finds_and_mends(cli, state):
    path, orphan = seed(state, "main", "abcdef"), seed(state, "lost", "ab")
    lines, store = path.read_bytes().splitlines(keepends=True), path.with_name("sessions.json")
    damaged = b"".join([*lines[:3], lines[3][:30], b"\n", *lines[4:], b'{"type":"mess'])
    path.write_bytes(damaged)
    store.write_text(json.dumps({MAIN: json.loads(store.read_text())[MAIN]}))
    config = {"browser": {}, "agents": {"defaults": {"model": "ollama/m"}}, "gateway": {"auth": {"mode": "none"}}}
    (state / "openclaw.json").write_text(json.dumps(config))
    (state / "openclaw.json").chmod(0o644)
    state.chmod(0o755)

    found = cli("doctor", "--json")
    assert found.code == 1
    assert {each["kind"] for each in found.json["findings"]} == {
        "unsafe",
        "permissions",
        "damaged",
        "unserved",
        "orphan",
    }
    assert path.read_bytes() == damaged

    cli("doctor", "--fix")
    assert {each["kind"] for each in cli("doctor", "--json").json["findings"]} == {"unsafe", "unserved"}
    assert said(cli) == list("abdef")
    entries = list(map(json.loads, path.read_text().splitlines()[1:]))
    assert [each["parentId"] for each in entries[1:]] == [each["id"] for each in entries[:-1]]
    assert [backup.read_bytes() for backup in path.parent.glob("*.bak.*")] == [damaged]
    assert len(list(path.parent.glob(f"{orphan.name}.deleted.*"))) == 1


def test_doctor_leaves_a_line_that_is_too_long(cli, state, monkeypatch):
    monkeypatch.setattr("clawtrio.transcript.scanner.MAX_LINE_BYTES", 2**19)
    path = seed(state, "main", ["a", "b" * 2**20, "c"])
    whole = path.read_bytes()
    path.write_bytes(whole + b'{"type":"mess')
    found = {each["kind"]: each for each in cli("doctor", "--fix", "--json").json["findings"]}
    assert found["long"]["message"].startswith("Line 3 of")
    assert found["damaged"]["fixed"]
    assert path.read_bytes() == whole
    assert said(cli) == ["a", "c"]


@pytest.mark.parametrize("name", ["agents/main/sessions/sessions.json", "clawtrio/journal.sqlite"])
def test_doctor_mends_a_store_and_takes_no_transcript_for_an_orphan(cli, state, name):
    seed(state, "main", "ab")
    cli("sessions", "append", "main", "mark", "--data", "1")
    (state / name).write_bytes(b"damaged " * 1000)
    assert {each["kind"] for each in cli("doctor", "--json").json["findings"]} == {"store", "model"}
    cli("doctor", "--fix")
    assert {each["kind"] for each in cli("doctor", "--json").json["findings"]} == {"model"}
    assert said(cli) == ["a", "b"]


@pytest.mark.parametrize("arguments", ["usage", "sessions search a", "sessions export main", "queue abort --all"])
def test_old_files_do_not_stand_in_for_a_database(cli, state, monkeypatch, arguments):
    seed(state, "main", "ab")
    monkeypatch.setenv("CLAWTRIO_DATABASE_URL", f"postgresql:///unused?host={state}")
    result = cli(*arguments.split())
    assert (result.code, "The database cannot be used" in result.err) == (74, True)


def test_the_unit_quotes_paths_and_is_not_replaced_unasked(cli, state):
    cli("service", "install", "--state-dir", 'a "b" 100%')
    unit = (state.parent / ".config/systemd/user/clawtrio.service").read_text()
    assert f'Environment="OPENCLAW_STATE_DIR={state.parent}/a \\"b\\" 100%%"\n' in unit
    assert cli("service", "install").code == 2
    assert cli("service", "install", "--force").code == 0


def test_completion_in_bash(state):
    script = 'eval "$(clawtrio completion bash)"; COMP_WORDS=(clawtrio sessions se); COMP_CWORD=2; '
    script += "_clawtrio_completion clawtrio; echo $COMPREPLY"
    environ = {**os.environ, "PATH": f"{sys.exec_prefix}/bin:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], env=environ, text=True) == "search\n"
