"""The lock, a journal that is lost or damaged, what expires, and reading without a gateway."""

import gc
import hashlib
import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import trio

from clawtrio.errors import ConfigError, StateLocked, StorageError
from clawtrio.storage.local import upkeep
from clawtrio.storage.local.offline import read_only_row, read_only_rows, transcript_path
from clawtrio.storage.rows import RowQuery
from clawtrio.storage.search.index import SearchIndex
from tests.support.storage_kit import MAIN, NOW, OTHER, context, message, outcome, say

DAY = 86_400_000


async def start_and_stop(state):
    async with state.open():
        pass


async def test_one_gateway_at_a_time(state):
    async with state.open():
        with pytest.raises(StateLocked, match=f"pid {os.getpid()}"):
            await start_and_stop(state)
    await start_and_stop(state)


@pytest.mark.skipif(sys.platform != "linux", reason="The start time of a process comes from /proc.")
@pytest.mark.parametrize("version", ["2026.7", "2026.9"])
async def test_a_live_openclaw_counts_and_its_stale_lock_does_not(state, version):
    digest = hashlib.sha256(bytes(state.path / "openclaw.json")).hexdigest()[:8]
    root, name = ("temp", digest) if version == "2026.7" else ("tmp", "state")
    lock = state.path / root / f"openclaw-{os.getuid()}/gateway.{name}.lock"
    lock.parent.mkdir(parents=True)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        started = int(Path(f"/proc/{process.pid}/stat").read_text().split()[21])
        for stale in ({"pid": process.pid, "startTime": started + 1}, {"pid": process.pid}, {"pid": "x"}):
            lock.write_text(json.dumps(stale))
            await start_and_stop(state)
        lock.write_text(json.dumps({"pid": process.pid, "startTime": started}) + "   ")
        with pytest.raises(StateLocked, match=rf"OpenClaw \(pid {process.pid}\)"):
            await start_and_stop(state)
    await start_and_stop(state)


async def test_sessions_in_openclaws_sqlite_must_be_imported_first(state):
    (folder := state.path / "agents/main/agent").mkdir(parents=True)
    with closing(sqlite3.connect(folder / "openclaw-agent.sqlite")) as db:
        db.executescript("CREATE TABLE auth_profile_store (x)")
        await start_and_stop(state)
        db.executescript("CREATE TABLE session_nodes (x); INSERT INTO session_nodes VALUES (1)")
    with pytest.raises(ConfigError, match="clawtrio import"):
        await start_and_stop(state)
    state.write_store({})
    await start_and_stop(state)


async def test_a_newer_journal_is_refused_and_left_alone(state):
    await start_and_stop(state)
    with closing(sqlite3.connect(state.journal_path)) as db:
        db.execute("PRAGMA user_version = 99")
    before = state.journal_path.read_bytes()
    with pytest.raises(StorageError, match="newer clawtrio"):
        await start_and_stop(state)
    assert state.journal_path.read_bytes() == before


DAMAGE = {
    "deleted": lambda path, data: path.unlink(),
    "emptied": lambda path, data: path.write_bytes(b""),
    "overwritten": lambda path, data: path.write_bytes(b"x" * len(data)),
    "cut short": lambda path, data: path.write_bytes(data[: len(data) // 2]),
    "tables": lambda path, data: path.write_bytes(data[:4096] + b"x" * (len(data) - 4096)),
    "one row": lambda path, data: path.write_bytes(data.replace(b'"sessionId": ', b'"sessionId"; ')),
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_journal_costs_only_what_was_pending(state, caplog, damage):
    async with state.open() as storage:
        await say(storage, MAIN, "one")
        await storage.records.put("cron", "nightly", {"at": 4})
    DAMAGE[damage](state.journal_path, state.journal_path.read_bytes())
    async with state.open() as storage:
        assert (await storage.rows(RowQuery())).total == 1
        assert (await context(storage), await storage.records.all("cron")) == (["one"], {"nightly": {"at": 4}})
        assert await storage.accept(message("a")) is None
    assert "journal was lost" in caplog.text
    assert bool(list(state.journal_path.parent.glob("*.damaged.*"))) == (damage not in ("deleted", "emptied"))


async def test_a_journal_that_is_deleted_under_us_is_made_again(state, autojump_clock, virtual_time):
    async with state.open() as storage:
        await say(storage, MAIN, "one")
        await trio.sleep(1)
        await storage.pending()
        state.journal_path.unlink()
        await storage.accept(message("a"))
        assert await storage.pending() == [message("a")]
    async with state.open() as storage:
        assert (await storage.pending(), await context(storage)) == ([message("a")], ["one"])


async def test_one_unreadable_message_does_not_hold_up_the_others(state, caplog):
    async with state.open() as storage:
        await storage.accept(message("a", text="doomed"))
        await storage.accept(message("b"))
    state.journal_path.write_bytes(state.journal_path.read_bytes().replace(b"doomed", b'do"med'))
    async with state.open() as storage:
        assert await storage.pending() == [message("b")]
    assert "unreadable" in caplog.text


FULL_DISK = """
import resource, signal, sys, trio
from pathlib import Path
from clawtrio.errors import StorageError
from tests.support.storage_kit import MAIN, State, context, message, say

async def refused(write):
    try:
        await write
    except StorageError:
        return True

async def main():
    async with State(Path(sys.argv[1])).open() as storage:
        await say(storage, MAIN, "one")
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, resource.RLIM_INFINITY))
        assert await refused(storage.accept(message("big", text="x" * 600_000)))
        assert await refused(say(storage, MAIN, "x" * 600_000))
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        assert await storage.accept(message("big", text="x" * 600_000)) is None
        await say(storage, MAIN, "two")
        assert await context(storage) == ["one", "two"]

trio.run(main)
"""


def test_when_the_kernel_refuses_bytes_writes_fail_and_later_work_again(state):
    subprocess.run([sys.executable, "-c", FULL_DISK, state.path], check=True, cwd=Path(__file__).parents[2])


async def sweep():
    await trio.sleep(upkeep.FIRST_SWEEP_S + 2)


async def test_the_sweep_takes_a_deleted_session_out_of_the_search_index(state, autojump_clock, virtual_time):
    async with state.open() as storage:
        for key, text in ((MAIN, "heron"), ("agent:main:doomed", "pelican")):
            await say(storage, key, text)
        assert len(SearchIndex(state.path / "clawtrio", await storage.transcripts()).search("heron pelican", 5)) == 2
        async with storage.claim(MAIN) as reset, storage.claim("agent:main:doomed") as doomed:
            await reset.restart({"usageFamilySessionIds": [reset.row.session_id]})
            await doomed.delete()
        await sweep()
    left = (state.path / "clawtrio/cache/search-1.sqlite").read_bytes()
    assert (b"heron" in left, b"elican" in left) == (True, False)


async def test_outcomes_and_rows_of_one_off_runs_expire_and_nothing_else(state, autojump_clock, virtual_time):
    gone = ["cron:x:run:1", "hook:00000000-0000-4000-8000-000000000000", "subagent:a"]
    kept = ["cron:x", "hook:gmail", "telegram:direct:1"]
    async with state.open() as storage:
        for name in gone + kept:
            await say(storage, f"agent:main:{name}", "one")
        await storage.accept(message("pending"))
        await storage.settle([outcome(str(n)) for n in range(250)])
        state.now += 400 * DAY
        await storage.settle([outcome("recent", ended_at=state.now - 6 * DAY)])
        await storage.patch("agent:main:subagent:recent", {})
        await sweep()
        assert [found.run_id for found in await storage.outcomes(None, 500)] == ["recent"]
        assert await storage.pending() == [message("pending")]
    assert list(state.read_store()) == [f"agent:main:{name}" for name in [*kept, "subagent:recent"]]
    assert len(list(state.sessions.glob("*.jsonl"))) == 6


@pytest.mark.parametrize(
    ("rules", "removed"),
    [({}, ["a"]), ({"pruneAfter": "5d"}, ["a", "b"]), ({"maxEntries": 5}, ["a", "b"]), ({"mode": "warn"}, [])],
)
async def test_maintenance(state, autojump_clock, virtual_time, rules, removed):
    ages = {"main": 99, "x:group:1": 99, "pinned": 50, "a": 40, "b": 10, "c": 2, "d": 1}
    rows = {f"agent:main:{name}": {"sessionId": name[0], "updatedAt": NOW - age * DAY} for name, age in ages.items()}
    rows["agent:main:pinned"]["pinnedAt"] = 1
    state.write_store(rows)
    for row in rows.values():
        (state.sessions / f"{row['sessionId']}.jsonl").touch()
    async with state.open(session={"maintenance": rules}):
        await sweep()
    assert sorted(rows.keys() - state.read_store().keys()) == [f"agent:main:{name}" for name in removed]
    assert sorted(path.name[0] for path in state.sessions.glob("*.deleted.*")) == removed


async def test_nothing_in_memory_grows_with_the_number_of_keys(state, autojump_clock, virtual_time, monkeypatch):
    async def use(numbers):
        for n in numbers:
            await storage.row(f"agent:main:never-{n}")
            await context(storage, f"agent:main:{n}")
        gc.collect()
        return sys.getallocatedblocks()

    monkeypatch.setattr("clawtrio.storage.local.sessions._CACHE_BYTES", 20_000)
    async with state.open(clawtrio={"contextCacheMb": 0.02}) as storage:
        warm = await use(range(200))
        assert await use(range(200, 1200)) - warm < 700  # Less than one object for each key.


def files_of(state):
    return {path: path.read_bytes() for path in state.path.rglob("*") if path.is_file()}


@pytest.mark.parametrize("source", ["journal", "edited", "no journal", "damaged journal"])
async def test_rows_can_be_read_without_a_gateway_or_a_write(state, source):
    assert (read_only_rows(state.config(), RowQuery()).total, state.path.exists()) == (0, False)
    async with state.open() as storage:
        await storage.patch(OTHER, {})
        row = await say(storage, MAIN, "one", label="ours")
        assert read_only_row(state.config(), "Main") == row  # Not yet in the file.
    if source == "edited":
        state.write_store(state.store_path.read_bytes().replace(b"ours", b"theirs"))
    elif source == "no journal":
        shutil.rmtree(state.journal_path.parent)
    elif source == "damaged journal":
        state.journal_path.write_bytes(b"x" * 5000)
    before, config = files_of(state), state.config()
    page = read_only_rows(config, RowQuery(limit=1))
    assert (page.total, page.rows[0].label) == (2, "theirs" if source == "edited" else "ours")
    assert transcript_path(config, page.rows[0]) == state.transcript_of(row)
    assert transcript_path(config, read_only_row(config, "other")) is None
    assert files_of(state) == before


def test_reading_a_broken_store_says_where_it_is_broken(state):
    state.write_store(b'{\n"a": {}\n"b": {}}')
    with pytest.raises(StorageError, match="line 3"):
        read_only_rows(state.config(), RowQuery())


def test_reading_needs_no_trio():
    program = "import sys, clawtrio.storage.local.offline; assert 'trio' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
