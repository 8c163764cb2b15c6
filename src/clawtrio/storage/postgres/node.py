"""This process as one of the database's nodes: it stays alive by renewing a row, and hears what the others announce."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Final

import trio

from clawtrio.errors import StorageError
from clawtrio.storage.postgres.database import Away, Connection, Database, Fenced, Rows, Value

log = logging.getLogger("clawtrio.cluster")

# As parts of the lease time. A node gives up before the database gives it up, and another notices within a tick.
_TICK: Final = 0.1
_TRUSTED: Final = 0.8
_LIFE: Final = 0.85
_SILENCE: Final = 0.5  # After which a connection counts as lost.
RETRY_S: Final = 0.1
_GOODBYE_S: Final = 2


class LeaseLost(BaseException):
    """Ends a task that meant to write under a term that is over.

    It is no `Exception`, for the reason that `trio.Cancelled` is none: the task's work has not failed, but is now
    another node's, so no handler may report an outcome for it. Unlike a cancellation, it passes a shield.
    """


class Term:
    """A time for which this node is known to be alive, and so to hold its leases. Once over, it never resumes."""

    def __init__(self, database: Database, node_id: int, until_s: float) -> None:
        self.node_id = node_id
        self._database, self._until_s = database, until_s
        self._scopes: set[trio.CancelScope] = set()

    @property
    def is_over(self) -> bool:
        return trio.current_time() >= self._until_s

    @property
    def is_in_use(self) -> bool:
        return bool(self._scopes)

    @contextmanager
    def scope(self, *, shield: bool = False) -> Iterator[None]:
        """Cancelled when the term ends. That is a deadline, so it holds for a process that wakes from a freeze."""
        with trio.CancelScope(deadline=self._until_s, shield=shield) as scope:
            self._scopes.add(scope)
            try:
                yield
            finally:
                self._scopes.remove(scope)

    def end_at(self, until_s: float) -> None:
        if not self.is_over:
            self._until_s = until_s
            for scope in self._scopes:
                scope.deadline = until_s

    def end(self) -> None:
        self._until_s = float("-inf")
        for scope in self._scopes:
            scope.cancel()

    async def attempt(self, statement: str, *values: Value) -> Rows:
        """Run a statement whose `$1` is this node's id. Raises `StorageError`."""
        return await self._once(statement, (self.node_id, *values))

    async def insist(self, statement: str, *values: Value) -> Rows:
        """As `attempt`, but it waits for a database that is away, until it raises `LeaseLost`."""
        return await self.ask(statement, self.node_id, *values)

    async def ask(self, statement: str, *values: Value) -> Rows:
        """As `insist`, for a statement that needs no fence."""
        while not self.is_over:
            try:
                return await self._once(statement, values)
            except Away:
                with self.scope(shield=True):
                    await trio.sleep(RETRY_S)
        raise LeaseLost

    async def _once(self, statement: str, values: tuple[Value, ...]) -> Rows:
        try:
            if not self.is_over:
                with self.scope(shield=True):
                    return await self._database.run(statement, *values)
        except Fenced:
            self.end()
        finally:
            if self.is_over:  # After a freeze Trio has yet to notice, and the caller's next step may be a tool.
                self.end()
        raise Away("This node has lost touch with the database.")


class Node:
    term: Term

    def __init__(self, database: Database, channel: str, lease_s: float) -> None:
        self.database, self.lease_s, self.tick_s = database, lease_s, lease_s * _TICK
        self._channel = channel
        self.peers: frozenset[int] = frozenset()
        self.is_connected = self._expects_company = False
        self._handlers: defaultdict[str, list[Callable[[str], None]]] = defaultdict(list)
        self._joined = trio.Event()

    @property
    def has_company(self) -> bool:
        return bool(self.peers) or self._expects_company

    def on(self, topic: str, handler: Callable[[str], None]) -> None:
        """Have `handler` called with what follows the first word of each notice that begins with `topic`.

        This node adds topics of its own: `nodes` once `peers` has changed, `away` when notices stop coming, `gap` once
        some may have been missed, and `doubt` when it is not known whether a message was journaled.
        """
        self._handlers[topic].append(handler)

    def tell(self, topic: str, news: str = "") -> None:
        for handler in self._handlers[topic]:
            handler(news)

    async def next_term(self) -> Term:
        """The present term, or the next one if that is over."""
        await trio.lowlevel.checkpoint()
        while self.term.is_over:
            await self._joined.wait()
        return self.term

    async def join(self) -> None:
        asked_s = trio.current_time()
        [(node_id,)] = await self.database.ask("SELECT enrol($1, $2)", self.database.name, self.lease_s * _LIFE)
        self.term = Term(self.database, node_id, asked_s + self.lease_s * _TRUSTED)
        self._joined.set()
        self._joined = trio.Event()

    async def leave(self) -> None:
        """Give up every lease at once. If the database is away, they expire."""
        with suppress(StorageError), trio.move_on_after(_GOODBYE_S, shield=True):
            await self.database.run("SELECT evict($1)", self.term.node_id)
        self.term.end()

    async def stay(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """One connection renews and listens, so a renewal also proves that notices arrive."""
        is_first = True
        while True:
            connection = None
            try:
                connection = await self.database.connect()
                await self._in_time(connection, f"LISTEN {self._channel}")
                await self._renew(connection)
                self.is_connected = True
                if is_first:
                    task_status.started()
                else:
                    log.info("The database is back, and this is node %d", self.term.node_id)
                is_first = False
                self.tell("gap")
                while True:
                    await self._listen(connection)
                    await self._renew(connection)
            except StorageError as error:
                if is_first:
                    raise
                if self.is_connected:
                    log.warning("Messages are refused until the database is back. %s", error)
                    self.database.hang_up()
                self.is_connected = False
                self.tell("away")
            finally:
                if connection:
                    connection.close()
            await trio.sleep(RETRY_S)

    async def _listen(self, connection: Connection) -> None:
        """For one tick, or until a node has come or gone."""
        with trio.move_on_after(self.tick_s) as tick:
            while True:
                await trio.lowlevel.checkpoint_if_cancelled()
                for notice in await connection.notices():
                    topic, _, news = notice.partition(" ")
                    if topic == "nodes":
                        self._expects_company = True
                        tick.cancel()
                    else:
                        self.tell(topic, news)

    async def _renew(self, connection: Connection) -> None:
        if self.term.is_over:
            while self.term.is_in_use:  # noqa: ASYNC110 (rare and brief. No task of one term may write in the next.)
                await trio.sleep(0.01)
            log.warning("Node %d could not renew its leases in time, and joins anew", self.term.node_id)
            await self.join()
            self._expects_company = True
            self.tell("gap")
        term, asked_s = self.term, trio.current_time()
        try:
            alive = await self._in_time(connection, "SELECT renew($1, $2)", term.node_id, self.lease_s * _LIFE)
        except Fenced:
            term.end()
            raise
        term.end_at(asked_s + self.lease_s * _TRUSTED)
        self._expects_company = False
        if (peers := frozenset(node_id for (node_id,) in alive) - {term.node_id}) != self.peers:
            self.peers = peers
            self.tell("nodes")

    async def _in_time(self, connection: Connection, statement: str, *values: Value) -> Rows:
        with trio.move_on_after(self.lease_s * _SILENCE):
            return await connection.run(statement, *values)
        raise Away("The database does not answer.")
