"""Times the command line on a crowded state directory, beside `openclaw sessions --json`.

    python bench/commands.py --rig ../shared/rig/run

Each figure is the median wall time of a whole process. The data is made in a temporary directory, and deleted.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

CLAWTRIO = str(Path(sys.executable).with_name("clawtrio"))
INPUT_TOKENS = 1000
DAY_MS = 86_400_000


def write_state(state, sessions, megabytes):
    """Returns the number of model calls in it."""
    folder, now, store = state / "agents/main/sessions", int(time.time() * 1000), {}
    folder.mkdir(parents=True)
    turns = max(megabytes * 10**6 // sessions // 5000, 1)
    text = [{"type": "text", "text": "The lane holds the queue of a session. " * 58}]
    usage = {"input": INPUT_TOKENS, "output": 50, "cacheRead": 0, "cacheWrite": 0, "cost": {"total": 0.001}}
    for number in range(sessions):
        session_id, at = str(uuid.uuid4()), now - number * 25 * DAY_MS // sessions
        stamp = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(at / 1000))
        reply = {"role": "assistant", "provider": "rig", "model": f"m{number % 3}", "usage": usage}
        lines = [{"type": "session", "version": 3, "id": session_id, "timestamp": stamp, "cwd": "."}]
        for step in range(2 * turns):
            message = {**(reply if step % 2 else {"role": "user"}), "content": text, "timestamp": at}
            place = {"id": f"e{step}", "parentId": f"e{step - 1}" if step else None, "timestamp": stamp}
            lines.append({"type": "message", **place, "message": message})
        path = folder / f"{session_id}.jsonl"
        path.write_text("".join(json.dumps(line) + "\n" for line in lines))
        row = {"sessionId": session_id, "updatedAt": at, "sessionFile": str(path), "chatType": "direct"}
        store[f"agent:main:direct:{number}"] = {**row, "totalTokens": INPUT_TOKENS, "model": reply["model"]}
    (folder / "sessions.json").write_text(json.dumps(store, indent=2))
    (state / "openclaw.json").write_text(
        json.dumps({"gateway": {"mode": "local"}, "plugins": {"allow": ["memory-core"]}})
    )
    return sessions * turns


def timed(command, environ, runs):
    """The median in ms, and the output."""
    times = []
    for _ in range(runs):
        began = time.perf_counter()
        output = subprocess.run(command, env=environ, cwd=environ["HOME"], capture_output=True, check=True).stdout
        times.append((time.perf_counter() - began) * 1000)
    return statistics.median(times), output


def measure(options, home):
    state = home / ".openclaw"
    calls = write_state(state, options.sessions, options.megabytes)
    os.sync()
    environ = {"PATH": os.environ["PATH"], "HOME": str(home), "OPENCLAW_STATE_DIR": str(state)}
    environ |= {"OPENCLAW_NO_RESPAWN": "1", "NODE_COMPILE_CACHE": str(home / "node-cache")}

    def run(*command):
        timed(command, environ, 1)  # Fills the caches of bytecode.
        return timed(command, environ, options.runs)

    empty, usage = run(sys.executable, "-c", "")[0], run(CLAWTRIO, "--help")[0]
    print(f"--help: {usage:.0f} ms, {usage / empty:.1f} times an empty Python ({empty:.0f} ms)")
    print(f"The first usage: {timed([CLAWTRIO, 'usage'], environ, 1)[0]:.0f} ms")
    theirs, listed = run(options.openclaw, "sessions", "--json") if options.openclaw else (None, None)
    if theirs:
        print(f"openclaw sessions --json: {theirs:.0f} ms")
    for title in ("As OpenClaw left it", "After clawtrio has run on it"):
        print(title)
        results = {name: run(CLAWTRIO, name, "--json") for name in ("status", "sessions", "usage")}
        for name, (ms, _) in results.items():
            print(f"  {name:9}{ms:6.0f} ms" + (f"{theirs / ms:6.1f}x" if theirs else ""))
        answers = {name: json.loads(output) for name, (_, output) in results.items()}
        assert answers["status"]["sessions"]["count"] == answers["sessions"]["totalCount"] == options.sessions
        assert answers["usage"]["input"] == calls * INPUT_TOKENS
        if listed and title.startswith("As"):
            assert keys_of(json.loads(listed)) == keys_of(answers["sessions"])
        timed([CLAWTRIO, "sessions", "append", "direct:0", "bench", "--data", "1"], environ, 1)


def keys_of(listing):
    return [row["key"] for row in listing["sessions"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=10_000)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--rig", help="Runs all of this without a network, and provides OpenClaw 2026.7.1.")
    parser.add_argument("--openclaw", help="The command to compare with.")
    options = parser.parse_args()
    if options.rig:
        peer = subprocess.check_output([options.rig, "peer", "2026.7.1"], text=True).strip()
        sizes = [f"--{name}={getattr(options, name)}" for name in ("sessions", "megabytes", "runs")]
        again = [sys.executable, __file__, *sizes, "--openclaw", peer]
        os.execv(
            options.rig, [options.rig, "python", "-c", "import os, sys; os.execv(sys.argv[1], sys.argv[1:])", *again]
        )
    with tempfile.TemporaryDirectory() as home:
        measure(options, Path(home))


if __name__ == "__main__":
    main()
