"""The leases that this node holds. Only the holder of a session's lease writes it, so it can keep the row in memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from typing import Final

import msgspec
import trio

from clawtrio.envelope import Inbound, Outcome
from clawtrio.errors import StorageError, Unavailable
from clawtrio.storage.local.turns import encode
from clawtrio.storage.postgres.node import LeaseLost, Node, Term
from clawtrio.storage.postgres.transcripts import Stored
from clawtrio.storage.rows import SessionRow, read_row

LINGER_S: Final = 0.05
"""How long a lease outlasts its use at most. Those of that time are given up in one statement."""
_RELEASES_AT_ONCE: Final = 50  # Each takes a place in the server's table of locks.
_NO_MAIL: Final = 2**62
_decode_mail: Final = msgspec.json.Decoder(list[tuple[int, Inbound]]).decode


@dataclass(slots=True)
class Lease:
    name: str
    term: Term
    epoch: int
    row: SessionRow | None
    seen: int = 0
    """The number of the last message that has been collected."""


class Answer(msgspec.Struct, frozen=True):
    holder: int
    known: Inbound | Outcome | None
    """What was there already under the run id of the message that was offered."""
    is_archived: bool
    """Then the message was not journaled."""
    mail: list[tuple[Inbound, bool]]
    """For the holder: the messages that are new to it, in order, and whether an earlier holder may have begun each."""


class Leases:
    def __init__(self, node: Node, on_taken: Callable[[SessionRow, Stored], None]) -> None:
        """`on_taken` is given a session that another node may have written, and the state of its transcript."""
        self._node, self._on_taken = node, on_taken
        self._held: dict[str, Lease] = {}
        self._uses: Counter[str] = Counter()
        self._unused: set[str] = set()
        self._some_unused = trio.Event()
        self._releasing: dict[str, trio.Event] = {}

    def get(self, name: str) -> Lease | None:
        lease = self._held.get(name)
        return lease if lease and not lease.term.is_over else None

    def pin(self, name: str) -> None:
        """Until `unpin`, keep this lease if it is taken."""
        self._uses[name] += 1
        self._unused.discard(name)

    def unpin(self, name: str) -> None:
        self._uses[name] -= 1
        if not self._uses[name]:
            del self._uses[name]
            if name in self._held:
                self._unused.add(name)
                self._some_unused.set()

    @contextmanager
    def pinned(self, name: str) -> Iterator[None]:
        self.pin(name)
        try:
            yield
        finally:
            self.unpin(name)

    @asynccontextmanager
    async def holding(self, name: str) -> AsyncIterator[Lease]:
        with self.pinned(name):
            if self._node.term.is_over:
                raise LeaseLost
            if not (lease := await self.acquire(name)):
                raise Unavailable(f"Another node is working on {name}.")
            yield lease

    async def acquire(self, name: str) -> Lease | None:
        """Take a pinned lease if it is free."""
        if not self.get(name):
            await self.take(name, collect=False)
        return self.get(name)

    async def holder_of(self, name: str) -> int | None:
        found = await self._node.database.ask("SELECT node FROM leases WHERE name = $1", name)
        return int(found[0][0]) if found else None

    async def take(self, name: str, message: Inbound | None = None, *, collect: bool = True) -> Answer:
        """Journal `message`, and take a pinned lease if it is free. Calls that collect must not overlap."""
        if name in self._releasing:
            with trio.CancelScope(shield=True):
                await self._releasing[name].wait()
        term, lease = self._node.term, self.get(name)
        seen = _NO_MAIL if not collect else lease.seen if lease else 0
        offer = (message.run_id, encode(message)) if message else (None, None)
        try:
            [found] = await term.attempt("SELECT * FROM take($1, $2, $3, $4, $5, $6)", name, not lease, seen, *offer)
        except StorageError:
            self._node.tell("doubt")
            raise
        holder, epoch, inherited, verdict, body, mail, stored, *transcript = found
        if holder == term.node_id and not (lease := self.get(name)):
            lease = self._held[name] = Lease(name, term, epoch, stored and read_row(name, msgspec.json.decode(stored)))
            if lease.row:
                self._on_taken(lease.row, Stored(*transcript))
        known = body and msgspec.json.decode(body, type=Outcome if verdict == "ended" else Inbound)
        if (numbered := _decode_mail(b"[%b]" % (mail or b""))) and lease:
            lease.seen = numbered[-1][0]
        return Answer(holder, known, verdict == "archived", [(each, number <= inherited) for number, each in numbered])

    async def release_unused(self) -> None:
        while True:
            await self._some_unused.wait()
            await trio.sleep(LINGER_S)
            self._some_unused = trio.Event()
            while self._unused:
                await self._release([self._unused.pop() for _ in range(min(len(self._unused), _RELEASES_AT_ONCE))])

    async def _release(self, names: list[str]) -> None:
        released = trio.Event()
        for name in names:
            del self._held[name]
            self._releasing[name] = released
        term, kept = self._node.term, []
        with suppress(LeaseLost, StorageError):
            kept = await term.insist("SELECT release($1, $2)", encode(names).decode())
        self._releasing.clear()
        released.set()
        for (name,) in kept:
            self._node.tell("mail", f"{term.node_id} {name}")
