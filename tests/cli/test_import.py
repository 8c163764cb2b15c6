import hashlib
import json
import sqlite3
from contextlib import closing

import pytest

from clawtrio.config.load import load_config
from clawtrio.storage.importing.database import zstd

TABLES = """
PRAGMA journal_mode = WAL;
PRAGMA user_version = 23;
CREATE TABLE session_nodes (session_key, current_session_id, entry_json, entry_valid, updated_at);
CREATE TABLE session_windows (session_id, session_key, updated_at);
CREATE TABLE transcript_events (session_id, seq, event_json, event_zstd);
CREATE TABLE session_transcript_archives (archive_name, encoding, archive_blob);
CREATE TABLE session_transcript_cold_archives (session_id, archive_name, archive_sha256, archive_blob);
CREATE TABLE auth_profile_store (store_key, store_json);
"""
USAGE = {"input": 10, "output": 1, "cacheRead": 0, "cacheWrite": 0}


def user(text, **more):
    return {"type": "message", "id": text, "message": {"role": "user", "content": text, **more}}


def reply(text):
    message = {"role": "assistant", "content": [{"type": "text", "text": text}], "usage": USAGE}
    return {"type": "message", "id": text, "message": {**message, "provider": "p", "model": "m", "stopReason": "stop"}}


def lines(session_id, entries):
    yield json.dumps({"type": "session", "version": 4, "id": session_id, "cwd": "."})
    for before, entry in zip([{"id": None}, *entries], entries, strict=False):
        yield json.dumps({"parentId": before["id"], "timestamp": "2026-09-06T10:00:00.000Z", **entry})


@pytest.fixture
def old(tmp_path):
    """A database that is still open, so that its rows are in the write-ahead log."""
    folder = tmp_path / "old/agents/main/agent"
    folder.mkdir(parents=True)
    with closing(sqlite3.connect(folder / "openclaw-agent.sqlite", isolation_level=None)) as db:
        db.executescript(TABLES)
        yield db


def add(db, name, entries, row=None):
    db.execute(
        "INSERT INTO session_nodes VALUES (?, ?, ?, 1, 5)", (f"agent:main:{name}", name, json.dumps(row or {"a": 1}))
    )
    for seq, line in enumerate(lines(name, entries)):
        forms = (None, zstd.compress(line.encode())) if seq % 2 else (line, None)
        db.execute("INSERT INTO transcript_events VALUES (?, ?, ?, ?)", (name, seq, *forms))


def context(cli, state, name):
    messages = cli("transcript", "context", state / f"agents/main/sessions/{name}.jsonl", "--json").json["messages"]
    return [each["content"] if type(each["content"]) is str else each["content"][0]["text"] for each in messages]


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ([user("a"), reply("b"), user("reset")], ["a", "b", "reset"]),
        ([user("a"), reply("b"), {"type": "reset", "id": "r"}], []),
        ([user("a"), {"type": "reset", "id": "r"}, reply("b"), {"type": "reset", "id": "s"}, user("c")], ["c"]),
        (
            [user("a"), user("k"), reply("b"), {"type": "reset", "id": "r", "firstKeptEntryId": "k"}, user("c")],
            list("kbc"),
        ),
        ([user("a"), reply("b"), {"type": "reset", "id": "r"}, user("c"), {**user("d"), "parentId": "b"}], list("abd")),
        ([user("a"), user("secret", excludeFromContext=True), reply("b \ud83d")], ["a", "b \ufffd"]),
    ],
)
def test_the_model_is_shown_what_openclaw_would_show(cli, state, old, entries, expected):
    add(old, "main", entries)
    assert cli("import", "old", state).code == 0
    assert context(cli, state, "main") == expected
    assert cli("usage", "--json").json["input"] == 10


def test_archives_routes_keys_and_config(cli, state, old, tmp_path):
    source = tmp_path / "old"
    add(old, "main", [user("a")], {"delivery": {"context": {"channel": "telegram", "to": "Ab7"}}})
    records = [
        {"kind": "event", "row": {"seq": n, "event_json": x}} for n, x in enumerate(lines("cold", [user("ice")]))
    ]
    packed = zstd.compress("\n".join(map(json.dumps, records[::-1])).encode())
    (source / "agents/main/sessions/cold").mkdir(parents=True)
    (source / "agents/main/sessions/cold/x.zst").write_bytes(packed)
    old.execute("INSERT INTO session_nodes VALUES ('agent:main:cold', 'cold', '{\"a\":1}', 1, 5)")
    old.execute("INSERT INTO session_nodes VALUES ('agent:main:bad', '../../x', '{\"a\":1}', 1, 5)")
    old.execute("INSERT INTO session_nodes VALUES ('agent:main:gone', 'gone', '{}', -1, 5)")
    cold = ("cold", "x.zst", hashlib.sha256(packed).hexdigest(), None)
    old.execute("INSERT INTO session_transcript_cold_archives VALUES (?, ?, ?, ?)", cold)
    name = f"d.jsonl.deleted.2026-09-06T10-00-00.000Z.{'a' * 32}.zst"
    archive = zstd.compress("\n".join(lines("d", [reply("x")])).encode())
    old.execute("INSERT INTO session_transcript_archives VALUES (?, 'zstd', ?)", (name, archive))
    (source / "agents/main/sessions" / name).write_bytes(archive)
    old.execute('INSERT INTO auth_profile_store VALUES (\'primary\', \'{"profiles": {"p": {"key": "k"}}}\')')
    entries = {"helper": {"tools": {"deny": ["exec"]}}, "main": {"workspace": str(source / "workspace")}}
    (source / "openclaw.json").write_text(json.dumps({"agents": {"entries": entries}}))
    (source / "workspace").mkdir()
    (source / "workspace/MEMORY.md").write_text("remember")
    before = snapshot(source)

    report = cli("import", source, state, "--json").json
    assert (report["sessions"], report["archives"]) == (2, 1)
    assert "agent:main:bad" in report["notes"][0]
    assert snapshot(source) == before
    assert context(cli, state, "cold") == ["ice"]
    assert cli("usage", "--json").json["calls"] == 1
    assert json.loads((state / "agents/main/sessions/sessions.json").read_text())["agent:main:main"]["lastTo"] == "Ab7"
    assert (state / "agents/main/agent/auth-profiles.json").stat().st_mode & 0o777 == 0o600
    config = load_config(state)
    assert (config.default_agent, config.agent("main").workspace) == ("main", state / "workspace")
    assert (state / "workspace/MEMORY.md").read_text() == "remember"
    assert not config.agent("helper").tools.permits("exec")


@pytest.mark.parametrize(
    ("statement", "target", "code", "words"),
    [
        ("UPDATE transcript_events SET event_zstd = x'00'", "new", 65, "damaged"),
        ("PRAGMA user_version = 24", "new", 2, "schema 24"),
        ("DROP TABLE session_nodes", "new", 2, "used as it is"),
        ("SELECT 1", "old/inside", 2, "outside"),
        ("SELECT 1", ".", 2, "not empty"),
    ],
)
def test_a_refusal_leaves_nothing_behind(cli, old, tmp_path, statement, target, code, words):
    add(old, "main", [user("a")])
    old.execute(statement)
    before = snapshot(tmp_path)
    result = cli("import", "old", target)
    assert (result.code, words in result.err) == (code, True)
    assert snapshot(tmp_path) == before
