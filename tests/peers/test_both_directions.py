"""State directories go from the real OpenClaw to clawtrio and back."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

RIG = Path(__file__).parents[3] / "shared/rig/run"
CLAWTRIO = str(Path(sys.executable).with_name("clawtrio"))
MAIN, OTHER = "agent:main:main", "agent:main:other"
JOB = {
    "name": "Water the plants",
    "schedule": {"kind": "every", "everyMs": 86_400_000},
    "sessionTarget": "main",
    "wakeMode": "now",
    "payload": {"kind": "systemEvent", "text": "Water them."},
}

pytestmark = [pytest.mark.peers, pytest.mark.timeout(900), pytest.mark.skipif(not RIG.exists(), reason="No rig")]


def peer(version):
    return subprocess.check_output([RIG, "peer", version], text=True).strip()


def drive(command, home, *steps):
    script = Path(__file__).with_name("rig_driver.py")
    return json.loads(subprocess.check_output([RIG, "python", script, command, home, json.dumps(steps)]))


def ask(text, key=MAIN):
    return "ask", key, text


def call(method, **params):
    return "call", method, params


def run(home, *command, stdin=b""):
    variables = ["PATH=/usr/bin:/bin", f"HOME={home}", f"OPENCLAW_STATE_DIR={home}/.openclaw"]
    isolated = [RIG, "python", "-c", "import os, sys; os.execvp('env', sys.argv[1:])", "env", "-i", *variables]
    return subprocess.check_output([*isolated, *command], input=stdin)


def test_a_conversation_goes_there_and_back(tmp_path):
    openclaw, home = peer("2026.7.1"), tmp_path / "home"
    drive(openclaw, home, ask("my word is tulip"), ask("read the notes"), ask("elsewhere", OTHER))

    theirs, ours = (json.loads(run(home, command, "sessions", "--json")) for command in (openclaw, CLAWTRIO))
    for listing in (theirs, ours):
        for row in listing["sessions"]:
            for name in ("ageMs", "acpRuntime", "agentRuntime", "compactionCount"):
                row.pop(name, None)
    assert ours == theirs

    history, first, _, compacted, last = drive(
        CLAWTRIO,
        home,
        call("chat.history", sessionKey=MAIN),
        ask("read the notes again"),
        ask("a longer message, " * 20),
        call("sessions.compact", key=MAIN),
        ask("my next word is walnut"),
    )
    assert [each["role"] for each in history["messages"]][-4:] == ["user", "assistant", "toolResult", "assistant"]
    assert all(words in first["context"] for words in ("tulip", "reply 1 of openclaw", "şimdi 記録"))
    assert compacted["compacted"]

    history, back = drive(openclaw, home, call("chat.history", sessionKey=MAIN), ask("and now?"))
    assert last["reply"] in json.dumps(history)
    assert all(words in back["context"] for words in ("SUMMARY of the earlier talk", "walnut", last["reply"]))
    assert "tulip" not in back["context"]

    [again] = drive(CLAWTRIO, home, ask("once more"))
    assert all(words in again["context"] for words in ("SUMMARY of the earlier talk", "and now?", back["reply"]))


def test_import_from_2026_9(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    drive(
        peer("2026.9.6"),
        old,
        *(ask(text) for text in ("before the reset", "/new", "my word is tulip", "read the notes")),
        ask("to be deleted", OTHER),
        call("sessions.delete", key=OTHER),
        call("cron.add", **JOB),
    )

    def files():
        return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in old.rglob("*")}

    before = files()
    report = json.loads(run(new, CLAWTRIO, "import", old / ".openclaw", new / ".openclaw", "--json"))
    assert (report["sessions"], report["archives"], report["cronJobs"]) == (1, 2, 1)
    assert files() == before
    assert json.loads(run(new, CLAWTRIO, "usage", "--json"))["output"] == 5 * 7
    found = run(new, CLAWTRIO, "sessions", "search", "before", "deleted")
    assert (b"before the reset" in found, b"to be deleted" in found) == (True, False)
    [archive] = new.rglob("*.jsonl.deleted.*")
    assert "to be deleted" in archive.read_text()

    assert b"Water the plants" in run(new, CLAWTRIO, "cron", "list")

    for command in (CLAWTRIO, peer("2026.7.1")):
        [turn] = drive(command, new, ask("and now?"))
        assert all(words in turn["context"] for words in ("tulip", "şimdi 記録", "reply 4 of openclaw"))
        assert "before the reset" not in turn["context"]

    refusal = subprocess.run([CLAWTRIO, "sessions", "--state-dir", old / ".openclaw"], capture_output=True, text=True)
    assert "clawtrio import" in refusal.stderr


@pytest.mark.parametrize("version", ["2026.7.1", "2026.9.6"])
def test_openclaw_accepts_what_setup_writes(tmp_path, version):
    setup = (CLAWTRIO, "setup", "--no-check", "--model")
    run(tmp_path, *setup, "local/m", "--base-url", "http://127.0.0.1:9/v1", "--key-stdin", stdin=b"sk-made-up")
    run(tmp_path, *setup, "ollama/small", "--context-window", "8192")
    assert json.loads(run(tmp_path, peer(version), "config", "validate", "--json"))["valid"]
