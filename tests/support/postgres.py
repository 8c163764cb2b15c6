"""A PostgreSQL server of the tests' own, on loopback, in a temporary folder."""

import inspect
import itertools
import os
import pwd
import re
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
import pytest
import trio

PASSWORD = "s3cret-of-the-tests"
LONG_LEASE_S = 100
"""No slow machine lets it lapse."""


def find_programs():
    """The folder of `initdb` and `pg_ctl`, which Debian keeps off the PATH."""
    on_path = shutil.which("initdb")
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    return Path(on_path).resolve().parent if on_path else debian[-1].parent if debian else None


@contextmanager
def reserved_port():
    """For a server that sets SO_REUSEADDR. While that is down, no other test is given its port."""
    with socket.socket() as keeper:
        keeper.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        keeper.bind(("", 0))  # It never listens. BSD lets a server have one address of a port, but not the same.
        yield keeper.getsockname()[1]


class Server:
    def __init__(self, folder, port, durable, standby_of=None):
        self._folder, self._programs, self._numbers = folder, find_programs(), itertools.count()
        self._user = pwd.getpwnam("nobody") if os.getuid() == 0 else None  # The server refuses to run as root.
        if self._user:
            os.chown(folder, self._user.pw_uid, self._user.pw_gid)
        self.port = port
        if standby_of:
            self._run("pg_basebackup", "-d", standby_of.url("postgres", "postgres"), "-R", "-N", "-c", "fast")
        else:
            self._run("initdb", "-A", "trust", "-U", "postgres", "-E", "UTF8", "--no-locale", "--no-sync")
        # Without fsync, a commit still outlives a crash of the server, though not one of the machine.
        settings = f"port={self.port}\nlisten_addresses='127.0.0.1'\nunix_socket_directories=''\nfsync={durable}\n"
        with (folder / "postgresql.conf").open("a") as file:
            file.write(settings)

    def _run(self, program, *arguments, check=True):
        user = {"user": self._user.pw_uid, "group": self._user.pw_gid} if self._user else {}
        command = [self._programs / program, "-D", self._folder, *arguments]
        subprocess.run(command, check=check, cwd="/", stdout=subprocess.DEVNULL, **user)

    def start(self):
        self._run("pg_ctl", "-w", "-l", self._folder / "log", "start")

    def stop(self, check=True):
        """As a crash would."""
        self._run("pg_ctl", "-w", "-m", "immediate", "stop", check=check)

    def promote(self):
        self._run("pg_ctl", "-w", "promote")

    def cpu_s(self):
        """Of the server's processes that are alive. Linux only."""
        leader = (self._folder / "postmaster.pid").read_text().split()[0]
        pids = [leader, *Path(f"/proc/{leader}/task/{leader}/children").read_text().split()]
        total_ns = 0
        for pid in pids:
            with suppress(OSError):  # It has just ended.
                total_ns += int(Path(f"/proc/{pid}/schedstat").read_text().split()[0])
        return total_ns / 1e9

    def url(self, name, user="clawtrio"):
        return f"postgresql://{user}:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def new_database(self):
        name = f"test{next(self._numbers)}"
        sql(self.url("postgres"), f"CREATE DATABASE {name}")
        return self.url(name)


def sql(url, statement, *values):
    import psycopg

    with psycopg.connect(url, autocommit=True, options="-c search_path=clawtrio") as connection:
        cursor = connection.execute(statement, values or None)
        return cursor.fetchall() if cursor.description is not None else None


def store_unannounced(url, message):
    """As a late statement of the only node would. It holds the lease then, so no word of the message goes out."""
    take = "SELECT take(id, %s, true, 0, %s, %s) FROM nodes"
    sql(url, take, message.session_key, message.run_id, msgspec.json.encode(message))


@contextmanager
def running_server(durable=False, standby_of=None):
    with tempfile.TemporaryDirectory(prefix="clawtrio-postgres-") as folder, reserved_port() as port:
        server = Server(Path(folder), port, durable, standby_of)
        server.start()
        try:
            if not standby_of:  # No superuser, so that nothing comes to depend on one.
                grant = "CREATE ROLE clawtrio LOGIN CREATEDB; GRANT CREATE ON DATABASE postgres TO clawtrio"
                sql(server.url("postgres", user="postgres"), grant)
            yield server
        finally:
            server.stop(check=False)


@pytest.fixture(scope="session")
def postgres():
    if find_programs() is None:
        pytest.skip("There is no PostgreSQL server here: install Debian's postgresql, or put initdb on the PATH.")
    with running_server() as server:
        yield server


@pytest.fixture
def database_url(postgres):
    """Of a database that has nothing of clawtrio's in it."""
    stragglers = "pg_stat_activity WHERE usename = user AND pid <> pg_backend_pid()"  # They could deadlock with DROP.
    url = postgres.url("postgres")
    sql(url, f"SELECT pg_terminate_backend(pid) FROM {stragglers}; DROP SCHEMA IF EXISTS clawtrio CASCADE")
    return url


async def until(condition, within_s=20):
    """Wait for news from another node. Returns what `condition` gives then."""
    with trio.fail_after(within_s):
        while not (found := await result if inspect.isawaitable(result := condition()) else result):
            await trio.sleep(0.005)
    return found


class Cable:
    """A node's way to the server, which can stop carrying bytes as a lost network does, or drop its connections."""

    def __init__(self, url, tls=None):
        """With an `ssl.SSLContext` it ends TLS, as the proxies in front of hosted databases do."""
        self._target, self._tls, self._is_whole = urlsplit(url), tls, trio.Event()
        self._scopes, self._forgotten, self._doomed = set(), set(), None
        self._is_whole.set()

    async def lay(self, nursery):
        """Returns the URL that leads through it."""
        [listener] = await nursery.start(partial(trio.serve_tcp, self._carry, 0, host="127.0.0.1"))
        return self._target.geturl().replace(f":{self._target.port}/", f":{listener.socket.getsockname()[1]}/")

    def stall(self):
        self._is_whole = trio.Event()

    def mend(self):
        self._is_whole.set()

    def drop(self):
        for scope in self._scopes:
            scope.cancel()

    def forget(self):
        """The connections that are open carry nothing more, in silence, as after a failover. New ones work."""
        self._forgotten |= self._scopes

    def lose_answer_to(self, mark):
        """Once, the server gets a statement that holds these bytes, and the connection drops in place of the answer."""
        self._doomed = mark

    async def _carry(self, near):
        is_doomed = False

        async def pump(source, sink):
            nonlocal is_doomed
            with suppress(trio.BrokenResourceError):
                async for data in source:
                    await self._is_whole.wait()
                    if is_doomed:
                        break
                    if source is near and self._doomed and self._doomed in data:
                        is_doomed, self._doomed = True, None
                    if nursery.cancel_scope not in self._forgotten:
                        await sink.send_all(data)
            nursery.cancel_scope.cancel()

        if self._tls:
            await near.receive_some()
            await near.send_all(b"S")
            near = trio.SSLStream(near, self._tls, server_side=True, https_compatible=True)
        async with await trio.open_tcp_stream("127.0.0.1", self._target.port) as far, trio.open_nursery() as nursery:
            self._scopes.add(nursery.cancel_scope)
            nursery.start_soon(pump, near, far)
            nursery.start_soon(pump, far, near)


def said(text):
    """What a model was shown, without the times that stand before people's messages."""
    return re.sub(r"\[\w{3} \d{4}-[^]]*\] ", "", text)
