import json
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import trio
import trio.testing

from clawtrio.errors import StorageError
from clawtrio.gateway.secret import ensure_secret
from clawtrio.tools.secrets import MASK
from tests.tools.harness import MAIN, TRUSTING, open_bench, running, until

KEY = "sk-not-a-real-key"
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


async def test_output_folder_variables_and_exit_code(tmp_path):
    async with open_bench(tmp_path, TRUSTING) as bench:
        bench.file("sub/x", "")
        run = bench.run()
        assert await run.ok("exec", command="echo out; echo err >&2") == "out\nerr"
        assert await run.ok("exec", command='ls; echo "$A"', workdir="sub", env={"A": "$(b)"}) == "x\n$(b)"
        assert await run.ok("exec", command="cat") == "(no output)"
        assert await run.ok("exec", command=r"printf 'a\377b'") == "a\ufffdb"
        assert await run.fails("exec", command="echo no; exit 3") == "no\n\nExit code 3."
        for nowhere in ("nowhere", "~no-such-user", "x" * 5000):
            assert "not a folder" in await run.fails("exec", command="true", workdir=nowhere)
        assert "could not be started" in await run.fails("exec", command="echo \0")
        assert run.asked == []


async def test_long_output_keeps_its_start_and_end(tmp_path):
    async with open_bench(tmp_path, TRUSTING) as bench:
        text = await bench.run().ok("exec", command="seq 1 500000")
    assert text.startswith("1\n2\n")
    assert text.endswith("\n500000")
    assert "characters left out" in text
    assert len(text) < 31_000


async def test_progress_is_real_output_only(tmp_path):
    async with open_bench(tmp_path, TRUSTING) as bench, trio.open_nursery() as nursery:
        run = bench.run()
        nursery.start_soon(lambda: run.ok("exec", command="echo begun; sleep 60"))
        await until(lambda: run.shown)
        await trio.sleep(0.6)
        assert run.shown == ["begun\n"]
        nursery.cancel_scope.cancel()


async def test_a_timeout_ends_the_command_and_keeps_its_output(tmp_path):
    async with open_bench(tmp_path, TRUSTING) as bench:
        text = await bench.run().fails("exec", command="sleep 60 & echo $! | tee pids; wait", timeout=1)
        [pid] = await bench.pids(1)
        assert text == f"{pid}\n\nKilled after the timeout of 1 s."
        assert not running(pid)


@pytest.mark.parametrize(
    "command",
    [
        "sleep 60 & echo $$ $! > pids; wait",
        "trap '' TERM; sleep 60 & echo $$ $! > pids; wait",
        pytest.param("set -m; sleep 60 & echo $$ $! > pids; wait", marks=linux),
        pytest.param("(setsid sh -c 'echo $$ >> pids; exec sleep 60' &); echo $$ >> pids; sleep 60", marks=linux),
        pytest.param("env -i setsid sh -c 'trap \"\" TERM; echo $PPID $$ > pids; sleep 60' & wait", marks=linux),
    ],
)
async def test_nothing_outlives_a_cancelled_call(tmp_path, command):
    async with open_bench(tmp_path, TRUSTING) as bench:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: bench.run().call("exec", command=command))
            pids = await bench.pids(2)
            nursery.cancel_scope.cancel()
        assert not any(map(running, pids))
        assert bench.toolbox.abandoned("run-1") == []


async def test_a_command_may_clean_up_on_term(tmp_path):
    async with open_bench(tmp_path, TRUSTING) as bench:
        await bench.run().background("trap 'echo > tidy; exit' TERM; sleep 60 & echo $! > pids; wait")
        await bench.pids(1)
        await bench.toolbox.stop("run-1")
        assert (bench.workspace / "tidy").exists()


async def test_stop_by_run_by_session_and_at_close(tmp_path):
    async with open_bench(tmp_path, TRUSTING) as bench:
        for run_id, key in [("a", MAIN), ("b", MAIN), ("c", "agent:main:other")]:
            await bench.run(run_id=run_id, key=key).ok("exec", command="sleep 60 & echo $! >> pids")
        pids = await bench.pids(3)
        await bench.toolbox.stop("a")
        assert [running(pid) for pid in pids] == [False, True, True]
        await bench.toolbox.stop_session(MAIN)
        assert [running(pid) for pid in pids] == [False, False, True]
        with trio.testing.assert_no_checkpoints():
            await bench.toolbox.stop("a")
    assert not running(pids[2])


async def test_a_background_command_takes_input_and_belongs_to_its_session(tmp_path):
    async with open_bench(tmp_path, TRUSTING) as bench:
        run, other = bench.run(), bench.run(key="agent:main:other")
        job = await run.background("tr a-z A-Z")
        assert job in await run.ok("process", action="list")
        assert job not in await other.ok("process", action="list")
        assert "none" in await other.fails("process", action="kill", sessionId=job)
        assert "still running" in await run.fails("process", action="clear", sessionId=job)
        await run.ok("process", action="submit", sessionId=job, data="one")
        await run.ok("process", action="send-keys", sessionId=job, literal="tw", keys=["o", "Enter"], hex=["0x21"])
        assert "`hex`" in await run.fails("process", action="send-keys", sessionId=job, hex=["zz"])
        await run.ok("process", action="write", sessionId=job, data="\n", eof=True)
        assert await run.ok("process", action="poll", sessionId=job, timeout=20_000) == "ONE\nTWO\n!\n\nExit code 0."
        assert await run.ok("process", action="poll", sessionId=job) == "Exit code 0."
        assert (await run.ok("process", action="log", sessionId=job, offset=1, limit=1)).startswith("TWO\n[1 of 3")
        await run.ok("process", action="clear", sessionId=job)
        assert job not in await run.ok("process", action="list")


async def test_a_slow_command_yields_unless_it_could_not_be_followed(tmp_path):
    async with open_bench(tmp_path, TRUSTING) as bench:
        run = bench.run()
        job = (await run.ok("exec", command="echo $$ > pids; sleep 60", yieldMs=20)).split("sessionId ")[1][:8]
        [pid] = await bench.pids(1)
        assert await run.ok("process", action="kill", sessionId=job) == "Killed."
        assert not running(pid)
        assert await bench.run(tools=("exec",)).ok("exec", command="sleep 0.1; echo x", background=True) == "x"


async def test_a_terminal_is_a_real_one(tmp_path):
    async with open_bench(tmp_path, TRUSTING) as bench:
        run = bench.run()
        assert await run.ok("exec", command=r"test -t 0 && printf '\033[1m' && stty size", pty=True) == "30 120"
        job = await run.background("read name < /dev/tty; echo hello $name; echo $$ > pids; exec sleep 60", pty=True)
        await run.ok("process", action="paste", sessionId=job, text="you", bracketed=False)
        await run.ok("process", action="submit", sessionId=job)
        await bench.pids(1)
        await until(lambda: sys.platform != "linux" or "sleep" in comm(bench))
        await run.ok("process", action="send-keys", sessionId=job, keys=["C-c"])
        text = await run.ok("process", action="poll", sessionId=job, timeout=20_000)
        assert "hello you\n" in text
        assert text.endswith("Killed by signal 2.")


def comm(bench):
    return Path(f"/proc/{(bench.workspace / 'pids').read_text().strip()}/comm").read_text()


async def test_secrets_are_neither_inherited_nor_shown_nor_replaced_by_their_mask(tmp_path):
    settings = {**TRUSTING, "models": {"providers": {"p": {"apiKey": "${MINE}"}}}}
    async with open_bench(tmp_path, settings, MINE=KEY, URL=f"https://x/?k={KEY}", PLAIN="yes") as bench:
        run, file = bench.run(), bench.file("app.conf", f"key={KEY}\nport=1\n")
        assert await run.ok("exec", command='echo "[$MINE][$URL][$PLAIN]"') == "[][][yes]"
        shown = await run.ok("exec", command="head -c 9 app.conf; sleep 0.1; tail -c +10 app.conf")
        assert shown == f"key={MASK}\nport=1"
        await run.fails("write", path="app.conf", content=shown)
        await run.fails("edit", path="app.conf", edits=[{"oldText": "port=1", "newText": shown}])
        await run.fails("exec", command=f"echo '{shown}' > app.conf")
        assert file.read_text() == f"key={KEY}\nport=1\n"


async def test_secrets_that_are_stored_while_the_gateway_runs_are_hidden_too(tmp_path):
    async with open_bench(tmp_path, TRUSTING, MINE="from-a-variable") as bench:
        run, folder = bench.run(), bench.agent.agent_dir
        assert await run.ok("exec", command="echo $MINE") == "from-a-variable"
        token = ensure_secret(bench.config).value
        folder.mkdir(parents=True)
        profiles = {"a": {"key": KEY}, "b": {"keyRef": {"source": "env", "id": "MINE"}}, "odd": 7}
        (folder / "auth-profiles.json").write_text("\ufeff" + json.dumps({"profiles": profiles}))
        with closing(sqlite3.connect(folder / "openclaw-agent.sqlite", isolation_level=None)) as database:
            database.execute("CREATE TABLE auth_profile_store (store_key, store_json)")
            store = json.dumps({"profiles": {"c": {"type": "oauth", "refresh": "a-refresh-token"}}})
            database.execute("INSERT INTO auth_profile_store VALUES ('primary', ?)", (store,))
        file = bench.file("all", text := f"{token} {KEY} a-refresh-token from-a-variable")
        shown = " ".join([MASK] * 4)
        assert (
            await run.ok("exec", command="cat all; echo $MINE; sleep 0.3") == await run.ok("read", path="all") == shown
        )
        assert KEY not in "".join(run.shown)
        assert "edit around it" in await run.fails(
            "edit", path="all", edits=[{"oldText": shown, "newText": shown + "!"}]
        )
        assert file.read_text() == text


async def test_a_command_that_cannot_be_journaled_does_not_run(tmp_path, monkeypatch):
    async def full_disk(*_):
        await trio.sleep(0.1)
        raise StorageError("The disk is full.")

    async with open_bench(tmp_path, TRUSTING) as bench:
        monkeypatch.setattr(type(bench.storage.records), "put", full_disk)
        assert "disk is full" in await bench.run().fails("exec", command="touch ran")
        assert not (bench.workspace / "ran").exists()


CRASHING = """
import os, pathlib, sys, trio
from tests.tools.harness import TRUSTING, open_bench

async def main():
    async with open_bench(pathlib.Path(sys.argv[1]), TRUSTING) as bench:
        await bench.run().background("sleep 60 & echo $$ $! > pids; wait")
        await bench.pids(2)
        os.kill(os.getpid(), 9)

trio.run(main)
"""


async def test_survivors_of_a_crash_are_ended_but_not_from_a_copy_of_the_state(tmp_path):
    state, copy = tmp_path / "state", tmp_path / "copy"
    crashed = subprocess.run([sys.executable, "-c", CRASHING, state], cwd=Path(__file__).parents[2])
    assert crashed.returncode == -signal.SIGKILL
    subprocess.run(["cp", "-R", state, copy], check=True)
    async with open_bench(copy) as bench:
        pids = await bench.pids(2)
    assert all(map(running, pids))
    async with open_bench(state):
        assert not any(map(running, pids))


async def test_a_record_does_not_end_a_later_process_with_the_same_id(tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as stranger:
        async with open_bench(tmp_path) as bench:
            kind = bench.toolbox._processes._kind
            await bench.storage.records.put(kind, "marker", {"group": stranger.pid, "started": "long ago"})
        async with open_bench(tmp_path) as bench:
            assert await bench.storage.records.all(kind) == {}
        assert stranger.poll() is None


async def test_a_turn_that_names_its_tools_by_group_can_leave_a_command_running(tmp_path):
    async with open_bench(tmp_path, TRUSTING) as bench:
        assert "Still running" in await bench.run(tools=("group:runtime",)).ok("exec", command="sleep 5", yieldMs=0)
