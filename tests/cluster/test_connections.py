"""What can stand between a node and its database: a bad network, a proxy, a pooler, a standby."""

import os
import shutil
import socket
import ssl
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import trio

from clawtrio.errors import ConfigError, StorageError
from clawtrio.storage.postgres import node
from tests.support.postgres import LONG_LEASE_S, Cable, reserved_port, running_server, said, sql, until
from tests.support.storage_kit import MAIN, State, message, say
from tests.support.world import ended


def through(url, folder):
    return State(folder).open(clawtrio={"database": {"url": url, "leaseSeconds": LONG_LEASE_S}})


async def test_a_write_whose_answer_is_lost_counts_once(tmp_path, database_url, nursery):
    cable = Cable(database_url)
    async with through(await cable.lay(nursery), tmp_path) as storage:
        cable.lose_answer_to(b"said once")
        await say(storage, MAIN, "said once")
        cable.lose_answer_to(b"sent once")
        await storage.accept(sent := message("run", text="sent once"))
        cable.lose_answer_to(b"counted")
        await storage.records.update("spend", "day", lambda old: {"counted": old["counted"] + 1 if old else 1})
        assert len((await storage.history(await storage.row(MAIN), 5)).rows) == 1
        assert (await storage.pending(), await storage.records.get("spend", "day")) == ([sent], {"counted": 1})


async def test_connections_that_died_in_silence_are_not_waited_for(tmp_path, database_url, nursery, monkeypatch):
    monkeypatch.setattr(node, "_TICK", 0.001)
    cable = Cable(database_url)
    async with through(await cable.lay(nursery), tmp_path) as storage:
        async with trio.open_nursery() as filling:
            for number in range(8):
                filling.start_soon(say, storage, f"{MAIN}{number}", "hello")
        async with storage.claim(MAIN) as claim:
            monkeypatch.setattr(node, "_SILENCE", 0.01)
            cable.forget()
            await claim.commit({"label": "kept"})
        assert sql(database_url, "SELECT key FROM sessions WHERE body LIKE '%kept%'") == [(MAIN,)]


async def test_readers_that_hold_every_thread_do_not_keep_a_node_from_connecting(tmp_path, database_url):
    async with through(database_url, tmp_path) as storage:
        row = await say(storage, MAIN, "hello")
        trio.to_thread.current_default_thread_limiter().total_tokens = 1

        def read(source):
            trio.from_thread.run_sync(storage.node.database.close)
            return source.read(0, 1)

        assert await storage.read(row, read) == b"{"


async def test_tls_that_is_verified(tmp_path, database_url, nursery):
    if not shutil.which("openssl"):
        pytest.skip("openssl makes the certificate")
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout pem -out pem"
    await trio.run_process([*make.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, capture_stderr=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(tmp_path / "pem")
    url = await Cable(database_url, tls).lay(nursery)
    url += f"?sslmode=verify-full&sslrootcert={tmp_path}/pem"
    async with through(url, tmp_path) as storage:
        row = await say(storage, MAIN, text := "x" * 3_000_000)
        assert (await storage.history(row, 1)).rows[0].message["content"] == text
    with pytest.raises(StorageError, match="certificate"):
        async with through(url.replace("@127.0.0.1", "@localhost") + "&hostaddr=127.0.0.1", tmp_path):
            pass


@pytest.mark.peers
async def test_nodes_follow_a_failover_to_a_standby(cluster):
    with running_server() as primary, running_server(standby_of=primary) as standby:
        for statement in ("ALTER SYSTEM SET synchronous_standby_names = '*'", "SELECT pg_reload_conf()"):
            sql(primary.url("postgres", "postgres"), statement)
        cluster.url = primary.url("postgres").replace("@", f"@127.0.0.1:{standby.port},")
        one, two = await cluster.pair()
        turn, held = await one.begin("one")
        await trio.to_thread.run_sync(primary.stop)
        held.answer("kept")
        await trio.to_thread.run_sync(standby.promote)
        assert (await ended(turn, 20)).text == "kept"
        assert said((await two.turn("two", key="else")).text) == "two"
        for each in (one, two):
            await each.stop()


@contextmanager
def pgbouncer(server, mode):
    if not (program := shutil.which("pgbouncer")):
        pytest.skip("There is no pgbouncer on the PATH.")
    with tempfile.TemporaryDirectory() as name, reserved_port() as port:
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "users").write_text('"clawtrio" ""\n')
        (folder / "ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={server.port}\n[pgbouncer]\npool_mode={mode}\nunix_socket_dir=\n"
            f"listen_addr=127.0.0.1\nlisten_port={port}\nauth_type=trust\nauth_file={folder}/users\n"
        )
        with subprocess.Popen([program, "-q", folder / "ini"], user="nobody" if os.getuid() == 0 else None) as process:
            try:
                yield port
            finally:
                process.kill()


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


@pytest.mark.peers
async def test_a_pooler_serves_in_session_mode_and_is_refused_in_another(cluster, postgres):
    direct = cluster.url
    with pgbouncer(postgres, "transaction") as port:
        await until(lambda: is_listening(port))
        with pytest.raises(ConfigError, match="session mode"):
            await cluster.add(database_url=direct.replace(f":{postgres.port}/", f":{port}/"))
    with pgbouncer(postgres, "session") as port:
        await until(lambda: is_listening(port))
        cluster.url = direct.replace(f":{postgres.port}/", f":{port}/")
        one, two = await cluster.pair()
        turn, _ = await one.begin("one")
        assert await two.engine.abort(MAIN) == [turn.run_id]
        for each in (one, two):
            await each.stop()
