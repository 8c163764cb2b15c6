"""Setting a database up, copying into and out of it, and reading it from the command line."""

import json
import os
from functools import partial
from importlib.resources import files
from pathlib import Path

import psycopg
import pytest
import trio

import clawtrio
from clawtrio import events
from clawtrio.cli import main
from clawtrio.envelope import Outgoing, Route
from clawtrio.errors import ConfigError, StorageError
from clawtrio.messages import Usage
from clawtrio.storage.postgres import schema
from clawtrio.storage.rows import RowQuery
from clawtrio.storage.search.index import SearchIndex
from tests.support.crashing_disk import FullDisk
from tests.support.postgres import LONG_LEASE_S, PASSWORD, running_server, sql, until
from tests.support.storage_kit import MAIN, NOW, OTHER, State, context, message, outcome, say
from tests.support.transcripts import reply

DAY_MS = 86_400_000
OLD = (
    b'{"type":"session","id":"old"}\r\n{"type":"message","message":{"role":"user","content":"v1 \xff"}}\n{"type":"mess'
)
REPLY = Outgoing(id="r", session_key=MAIN, route=Route(channel="chat", to="1"), text="hi")


@pytest.fixture
def cli(database_url, capsys, monkeypatch, tmp_path):
    for name in os.environ.keys() - {"PATH", "PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CLAWTRIO_DATABASE_URL", database_url)

    async def run(state, *arguments):
        code = await trio.to_thread.run_sync(partial(main, [*arguments, "--state-dir", str(state.path)]))
        return code, "".join(capsys.readouterr())

    return run


def shared(state, url, **settings):
    return state.open(clawtrio={"database": {"url": url, "leaseSeconds": LONG_LEASE_S}}, **settings)


def transcripts(state):
    return {path.name: path.read_bytes() for path in state.sessions.glob("*.jsonl*")}


async def test_a_round_trip_gives_the_same_bytes(cli, tmp_path, database_url):
    source, target = State(tmp_path / "source"), State(tmp_path / "target")
    source.write_store({OTHER: {"sessionId": "old", "updatedAt": 5, "zebra": 1, "apple": "\0"}})
    (source.sessions / "old.jsonl").write_bytes(OLD)
    async with source.open() as storage:
        await say(storage, MAIN, "before the reset")
        async with storage.claim(MAIN) as claim:
            await claim.restart({})
        await say(storage, MAIN, "x" * 3_000_000, "last")
        await storage.accept(message("waits"))
        await storage.settle([outcome("done")], [REPLY])
        await storage.records.put("device", "d", {"n": 1})
    with pytest.raises(ConfigError, match="storage copy in"):
        async with shared(source, database_url):
            pass
    code, printed = await cli(source, "storage", "copy", "in", "--json")
    assert (code, json.loads(printed)["transcripts"]) == (0, 3)
    assert (await cli(source, "storage", "copy", "in"))[0] == (await cli(source, "storage", "copy", "out"))[0] == 2
    assert (await cli(target, "storage", "copy", "out"))[0] == 0
    assert transcripts(target) == transcripts(source)
    assert list(target.read_store()[OTHER].items()) == list(source.read_store()[OTHER].items())
    for opened in (target.open(), shared(State(tmp_path / "node"), database_url)):
        async with opened as storage:
            assert ((await context(storage))[-1], await context(storage, OTHER)) == ("last", ["v1 \ufffd"])
            await say(storage, OTHER, "new")
            assert len((await storage.history(await storage.row(OTHER), 5)).rows) == 2
            assert (await storage.pending(), await storage.turn("done")) == ([message("waits")], outcome("done"))
            assert (await storage.outbox(), await storage.records.all("device")) == ([REPLY], {"d": {"n": 1}})


@pytest.mark.peers
async def test_a_copy_can_be_read_from_a_standby(cli, tmp_path, monkeypatch):
    target = State(tmp_path / "target")
    with running_server() as primary:
        async with shared(State(tmp_path / "node"), primary.url("postgres")) as storage:
            await say(storage, MAIN, "hello")
        with running_server(standby_of=primary) as standby:
            monkeypatch.setenv("CLAWTRIO_DATABASE_URL", standby.url("postgres") + "?target_session_attrs=any")
            code, printed = await cli(target, "storage", "copy", "out")
    assert code == 0, printed
    async with target.open() as storage:
        assert await context(storage) == ["hello"]


async def test_commands_read_what_another_node_wrote(cli, cluster, tmp_path):
    node, elsewhere = await cluster.add(), State(tmp_path / "elsewhere")
    for text in ("The pelican is late.", "The heron is early."):
        turn, held = await node.begin(text)
        held.answer("ok", Usage(input=21))
        await turn.outcome()
        [hit] = json.loads((await cli(elsewhere, "sessions", "search", text.split()[1], "--json"))[1])["hits"]
        assert hit["key"] == MAIN
    usage = json.loads((await cli(elsewhere, "usage", "--by", "session", "--json"))[1])
    assert usage["bySession"][MAIN]["input"] == 42
    assert "heron" in (await cli(elsewhere, "sessions", "export", "main"))[1]
    turn, _ = await node.begin("A long one")
    assert ((await cli(elsewhere, "queue", "abort", "--all"))[0], (await turn.outcome()).status) == (0, "aborted")


async def test_a_copy_takes_in_the_outcomes_that_only_the_reserve_has(cli, tmp_path, database_url):
    source, aborted = State(tmp_path / "source"), outcome("aborted", status="aborted")
    async with source.open() as storage:
        for run_id in ("aborted", "waits"):
            await storage.accept(message(run_id))
        with FullDisk(), pytest.raises(StorageError):
            await storage.settle([aborted])
    assert (await cli(source, "storage", "copy", "in"))[0] == 0
    async with shared(source, database_url) as storage:
        assert (await storage.pending(), await storage.turn("aborted")) == ([message("waits")], aborted)


async def test_a_copied_transcript_counts_and_reads_as_the_file_did(cli, tmp_path, database_url):
    """It is of version 1, so its first turn rewrites it, and its last line has no newline."""
    state = State(tmp_path / "state")
    state.write_store({MAIN: {"sessionId": "old", "updatedAt": NOW}})
    (state.sessions / "old.jsonl").write_bytes(b'{"type":"session","id":"old"}\n' + json.dumps(reply(7)).encode())
    await cli(state, "storage", "copy", "in")
    async with shared(state, database_url) as storage:
        for text in ("one", "two"):
            row = await storage.row(MAIN)
            assert (await storage.usage(row)).input == 7
            copy = Path((await storage.transcripts_of(row))["old"]).read_bytes()
            assert copy == await storage.read(row, lambda source: source.read(0, source.size))
            await say(storage, MAIN, text)


async def test_what_has_expired_is_removed(tmp_path, database_url):
    state, run = State(tmp_path), "agent:main:subagent:1"
    async with shared(state, database_url) as storage:
        for key in (MAIN, OTHER, run):
            await say(storage, key, "hello")
        await storage.settle([outcome("old"), outcome("new", ended_at=NOW + 8 * DAY_MS)])
    state.now += 8 * DAY_MS
    for maintenance, left in [(None, {MAIN, OTHER}), ({"mode": "enforce", "pruneAfter": "7d"}, {MAIN})]:
        async with shared(state, database_url, session={"maintenance": maintenance}) as storage:
            await storage.sweep()
            assert {row.key for row in (await storage.rows(RowQuery())).rows} == left
            assert [each.run_id for each in await storage.outcomes(None, 5)] == ["new"]
    assert sql(database_url, "SELECT count(*) FROM transcripts") == [(3,)]


async def test_the_sweep_removes_this_nodes_copies_of_a_deleted_session(tmp_path, database_url):
    state = State(tmp_path)
    async with shared(state, database_url) as storage:
        for key, text in ((MAIN, "heron"), (OTHER, "pelican")):
            await say(storage, key, text)
        files = await storage.transcripts()
        assert len(SearchIndex(state.path / "clawtrio", files).search("heron pelican", 5)) == 2
        async with storage.claim(OTHER) as claim:
            await claim.delete()
        await storage.sweep()
    left = b"".join(path.read_bytes() for path in (state.path / "clawtrio/cache").rglob("*.*"))
    assert (b"heron" in left, b"elican" in left) == (True, False)


async def test_nodes_may_start_at_once_but_not_on_a_newer_schema(cluster):
    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(cluster.add)
    sql(cluster.url, "UPDATE version SET number = number + 1")
    with pytest.raises(StorageError, match="newer clawtrio"):
        await cluster.add()


async def test_an_older_schema_is_brought_up_to_date(tmp_path, database_url):
    sql(database_url, f"CREATE SCHEMA clawtrio; {files(schema.__package__).joinpath('schema_1.sql').read_text()}")
    sql(database_url, "UPDATE version SET number = 1; INSERT INTO records VALUES ('count', 'c', '1')")
    async with shared(State(tmp_path), database_url) as storage:
        assert await storage.records.update("count", "c", lambda count: count + 1) == 2


async def test_a_role_needs_only_a_schema_that_was_made_for_it(tmp_path, postgres):
    name = postgres.new_database().rpartition("/")[2]
    sql(postgres.url(name, "postgres"), "CREATE ROLE modest LOGIN; CREATE SCHEMA clawtrio AUTHORIZATION modest")
    async with shared(State(tmp_path), postgres.url(name, "modest")) as storage:
        await say(storage, MAIN, "hello")
        assert await context(storage) == ["hello"]


async def test_events_travel_on_a_channel_whose_name_only_the_role_can_read(cluster, postgres):
    """PostgreSQL has no rights for channels, and lets every role connect to every database."""
    one, two = await cluster.pair()
    with psycopg.connect(cluster.url, autocommit=True) as listener:
        listener.execute("LISTEN clawtrio")
        await one.turn("private")
        await until(lambda: two.seen(events.Ended))
        assert list(listener.notifies(timeout=0.05)) == []
    [(channel,)] = sql(cluster.url, "SELECT channel FROM version")
    assert sql(cluster.url, "SELECT FROM pg_proc WHERE position(%s IN prosrc) > 0", channel) == []


@pytest.mark.parametrize("odd", ["\0", "\ud83d"])
async def test_text_that_postgresql_refuses_is_not_cut_short(tmp_path, database_url, odd):
    async with shared(State(tmp_path), database_url) as storage:
        await storage.records.put(f"kind{odd}a", "id", 1)
        assert [await storage.records.all(kind) for kind in (f"kind{odd}a", f"kind{odd}b")] == [{"id": 1}, {}]
        await storage.settle([outcome("run")])
        assert (await storage.turn(f"run{odd}"), await storage.outcomes(f"{MAIN}{odd}", 5)) == (None, [])


@pytest.mark.parametrize(
    ("url", "error"),
    [
        (f"postgresql://postgres:{PASSWORD}@127.0.0.1:PORT/missing", StorageError),
        (f"postgresql://postgres:a@{PASSWORD}@127.0.0.1:PORT/postgres", ConfigError),
        (f"postgresql://postgres:{PASSWORD}%zz@127.0.0.1:PORT/postgres", ConfigError),
        (f"postgresql://postgres:{PASSWORD}/a@127.0.0.1:PORT/postgres", ConfigError),
        (f"mysql://postgres:{PASSWORD}@127.0.0.1:PORT/postgres", ConfigError),
        ("${NOT_SET_ANYWHERE}", ConfigError),
    ],
)
async def test_a_bad_url_is_explained_without_its_password(tmp_path, postgres, url, error):
    with pytest.raises(error, match="database") as raised:
        async with clawtrio.open_engine(tmp_path, database_url=url.replace("PORT", str(postgres.port))):
            pass
    assert PASSWORD not in str(raised.value)
