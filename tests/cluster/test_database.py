"""Setting a database up, copying into and out of it, and reading it from the command line."""

import json
import os
from functools import partial

import pytest
import trio

import clawtrio
from clawtrio.cli import main
from clawtrio.envelope import Outgoing, Route
from clawtrio.errors import ConfigError, StorageError
from clawtrio.messages import Usage
from clawtrio.storage.rows import RowQuery
from tests.support.postgres import PASSWORD, sql
from tests.support.storage_kit import MAIN, NOW, OTHER, State, context, message, outcome, say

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
    return state.open(clawtrio={"database": {"url": url}}, **settings)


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


async def test_nodes_may_start_at_once_but_not_on_a_newer_schema(cluster):
    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(cluster.add)
    sql(cluster.url, "UPDATE version SET number = number + 1")
    with pytest.raises(StorageError, match="newer clawtrio"):
        await cluster.add()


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
