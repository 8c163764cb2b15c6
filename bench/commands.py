"""Times every command, on a small state directory and on a large one, with a gateway running and without.

    python bench/commands.py                             the table, in CPU time
    python bench/commands.py --rig ../shared/rig/run     also `openclaw sessions --json`, in wall time

Each figure is of a whole process: the best of three runs, or of one where that is slow or cannot be repeated. With a
gateway, what the gateway spends meanwhile is included. The data is made in a temporary directory, and deleted.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import trio

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.model_servers import open_model_server

CLAWTRIO = str(Path(sys.executable).with_name("clawtrio"))
INPUT_TOKENS = 1000
DAY_MS = 86_400_000
TURN_BYTES = 5000
REPEATED_BELOW_MS = 150
FIRST = "(first)"
LINES = (
    *("status", "sessions", "sessions --limit 0", "sessions --match 77", "sessions show main"),
    *(f"usage {FIRST}", "usage", "usage --by session", f"sessions search needle {FIRST}", "sessions search needle"),
    *("sessions export main", "sessions export main --format jsonl", "doctor", "agent -m Hello", "chat"),
    *("queue", "queue show {run}", "queue abort --all", "devices", "pairing", "tasks"),
    *("cron add --every 1d -m Hello --no-deliver", "cron", "sessions append main note --data 1"),
    *("sessions fork main {new}", "sessions branch {new} {entry} --summary Earlier", "sessions compact main"),
    *("sessions reset {new}", "sessions delete {new}", "transcript usage {file}", "transcript context {file}"),
    *("setup --model fake/m", "service show", "completion bash", "--help"),
)
ONCE = ("sessions fork", "sessions branch", "sessions compact", "sessions delete")
MAY_FIND_NOTHING = ("queue abort", "doctor")


def write_transcript(path, turns, at, model, last_words):
    """As compactions leave it: only the last turns are in the context."""
    stamp = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(at / 1000))
    usage = {"input": INPUT_TOKENS, "output": 50, "cacheRead": 0, "cacheWrite": 0, "cost": {"total": 0.001}}
    reply = {"role": "assistant", "provider": "fake", "model": model, "usage": usage, "stopReason": "stop"}
    words = "The lane holds the queue of a session. " * 58
    said = [
        {**each, "content": [{"type": "text", "text": words}], "timestamp": at} for each in ({"role": "user"}, reply)
    ]
    bodies, parent = [f'"type":"message","message":{json.dumps(each)}' for each in said], "null"
    with path.open("w") as file:
        file.write(
            json.dumps({"type": "session", "version": 3, "id": path.stem, "timestamp": stamp, "cwd": "."}) + "\n"
        )
        for step in range(2 * turns):
            body = bodies[step % 2] if step < 2 * turns - 1 else bodies[1].replace("lane", last_words, 1)
            entries = [(f'"e{step}"', body)]
            if step % 200 == 99:
                kept = f'"firstKeptEntryId":"e{step - 19}","tokensBefore":150000'
                entries.append((f'"c{step}"', f'"type":"compaction","summary":"So far.",{kept}'))
            for entry_id, fields in entries:
                file.write(f'{{"id":{entry_id},"parentId":{parent},"timestamp":"{stamp}",{fields}}}\n')
                parent = entry_id


def write_state(state, config, sessions, main_mb):
    """The main session is the long one, and each other has 20 KB. Returns its file, and the count of model calls."""
    folder, now, store = state / "agents/main/sessions", int(time.time() * 1000), {}
    folder.mkdir(parents=True)
    turns = [int(main_mb * 10**6 // TURN_BYTES), *[4] * (sessions - 1)]
    for number, count in enumerate(turns):
        path, at = folder / f"{uuid.uuid4()}.jsonl", now - number * 25 * DAY_MS // sessions
        write_transcript(path, count, at, f"m{number % 3}", "needle" if number == 1 else "lane")
        row = {"sessionId": path.stem, "updatedAt": at, "sessionFile": str(path), "chatType": "direct"}
        store[f"agent:main:direct:{number}" if number else "agent:main:main"] = {**row, "totalTokens": INPUT_TOKENS}
    (folder / "sessions.json").write_text(json.dumps(store, indent=2))
    (state / "openclaw.json").write_text(json.dumps(config))
    state.chmod(0o700)
    return store["agent:main:main"]["sessionFile"], sum(turns)


class Shell:
    """Runs commands in a home directory of their own."""

    def __init__(self, home):
        self.home, self.state, self._gateway = home, home / ".openclaw", None
        self._environ = {"PATH": os.environ["PATH"], "HOME": str(home), "OPENCLAW_STATE_DIR": str(self.state)}
        self._environ |= {"OPENCLAW_NO_RESPAWN": "1", "NODE_COMPILE_CACHE": str(home / "node-cache")}

    def run(self, *command, keep=True, codes=(0,)):
        """Returns the CPU time and the wall time in ms, and the output."""
        cpu, began, output = self._cpu_s(), time.perf_counter(), subprocess.PIPE if keep else subprocess.DEVNULL
        done = subprocess.run(
            command, env=self._environ, cwd=self.home, input=b"Hello", stdout=output, stderr=subprocess.PIPE
        )
        assert done.returncode in codes, (command, done.stderr)
        return (self._cpu_s() - cpu) * 1000, (time.perf_counter() - began) * 1000, done.stdout

    def answer(self, line):
        return json.loads(self.run(CLAWTRIO, *line.split(), "--json")[2])

    @contextmanager
    def gateway(self):
        command = [CLAWTRIO, "gateway", "run", "--port", "0"]
        with subprocess.Popen(
            command, env=self._environ, cwd=self.home, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as self._gateway:
            try:
                assert self._gateway.stdout.readline()
                yield
            finally:
                self._gateway.terminate()
        self._gateway = None

    def _cpu_s(self):
        spent = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        if self._gateway:
            ticks = Path(f"/proc/{self._gateway.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
            spent += sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
        return spent


def time_lines(shell, file, new_key, with_first):
    """CPU times by line."""
    times, names = {}, {"file": file, "new": new_key}
    for line in LINES:
        if FIRST in line and not with_first:
            continue
        if "{run}" in line:
            names["run"] = shell.answer("queue")["ended"][0]["runId"]
        if "{entry}" in line:
            names["entry"] = shell.answer(f"sessions show {new_key}")["messages"][-3]["entryId"]
        command = [CLAWTRIO, *line.removesuffix(FIRST).format_map(names).split()]
        options = {"keep": False, "codes": (0, 1) if line.startswith(MAY_FIND_NOTHING) else (0,)}
        spent = [shell.run(*command, **options)[0]]
        if spent[0] < REPEATED_BELOW_MS and FIRST not in line and not line.startswith(ONCE):
            spent += [shell.run(*command, **options)[0] for _ in range(2)]
        times[line] = min(spent)
    return times


def compare(shell, openclaw, title):
    def median(*command):
        runs = [shell.run(*command) for _ in range(6)][1:]
        return statistics.median(run[1] for run in runs), runs[0][2]

    theirs, listed = median(openclaw, "sessions", "--json") if openclaw else (None, None)
    ours = {name: median(CLAWTRIO, name, "--json") for name in ("status", "sessions")}
    figures = [f"{name} {ms:.0f} ms" + (f" ({theirs / ms:.1f}x)" if theirs else "") for name, (ms, _) in ours.items()]
    print(f"Wall time, {title}:", ", ".join(figures + ([f"openclaw sessions {theirs:.0f} ms"] if theirs else [])))
    if listed:
        keys = [[row["key"] for row in json.loads(each)["sessions"]] for each in (listed, ours["sessions"][1])]
        assert keys[0] == keys[1]


def measure(config, sessions, main_mb, openclaw, compares):
    """Two columns: without a gateway, and with one."""
    with tempfile.TemporaryDirectory() as home:
        shell = Shell(Path(home))
        file, calls = write_state(shell.state, config, sessions, main_mb)
        assert shell.answer("status")["sessions"]["count"] == sessions
        if compares:
            compare(shell, openclaw, "as OpenClaw left the directory")
        assert shell.answer(f"transcript usage {shell.state}")["input"] == calls * INPUT_TOKENS
        shell.answer("sessions append main note --data 1")
        if compares:
            compare(shell, openclaw, "once clawtrio has run on it")
        stopped = time_lines(shell, file, "fork1", with_first=True)
        assert [hit["key"] for hit in shell.answer("sessions search needle")["hits"]] == ["agent:main:direct:1"]
        assert shell.answer("usage")["byModel"]["fake/m1"]["calls"] == 4 * len(range(1, sessions, 3))
        with shell.gateway():
            return stopped, time_lines(shell, file, "fork2", with_first=False)


async def report(options):
    async with open_model_server(lambda call: call.say("Hello."), window=10**6) as server:
        config = {**server.config(), "gateway": {"mode": "local"}, "plugins": {"allow": ["memory-core", "telegram"]}}
        config["models"]["providers"]["fake"]["models"][0]["name"] = "m"
        config["agents"]["defaults"]["compaction"] = {"keepRecentTokens": 2000}
        config["channels"] = {"telegram": {"apiRoot": server.url}}  # Without a token it never connects.
        config["session"] = {"reset": {"mode": "idle", "idleMinutes": 10**6}}
        small = await trio.to_thread.run_sync(measure, config, 20, 1, None, False)
        large = await trio.to_thread.run_sync(
            measure, config, options.sessions, options.megabytes, options.openclaw, True
        )
    print(f"\nCPU time in ms. Small: 20 sessions, 1 MB. Large: {options.sessions:,} sessions, {options.megabytes} MB.")
    print(f"{'':48}{'small':>9}{'+gateway':>9}{'large':>9}{'+gateway':>9}")
    for line in LINES:
        print(f"{line:48}" + "".join(f"{each[line]:9,.0f}" if line in each else " " * 9 for each in (*small, *large)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=10_000)
    parser.add_argument("--megabytes", type=int, default=500, help="Of the main session's transcript.")
    parser.add_argument("--rig", help="Runs all of this without a network, and provides OpenClaw 2026.7.1.")
    parser.add_argument("--openclaw", help="The command to compare with.")
    options = parser.parse_args()
    if options.rig:
        peer = subprocess.check_output([options.rig, "peer", "2026.7.1"], text=True).strip()
        sizes = [f"--{name}={getattr(options, name)}" for name in ("sessions", "megabytes")]
        again = [sys.executable, __file__, *sizes, "--openclaw", peer]
        os.execv(
            options.rig, [options.rig, "python", "-c", "import os, sys; os.execv(sys.argv[1], sys.argv[1:])", *again]
        )
    trio.run(report, options)


if __name__ == "__main__":
    main()
