"""Calls of named functions on the other nodes, in the order in which they were made. NOTIFY carries them in batches.

A node that is out of touch misses some, so nothing that must last travels only this way.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Final, get_type_hints

import msgspec
import trio

from clawtrio.errors import StorageError
from clawtrio.storage.local.turns import encode
from clawtrio.storage.postgres.node import LeaseLost, Node

log = logging.getLogger("clawtrio.cluster")

EVERYONE: Final = 0
BATCH_GAP_S: Final = 0.005
MAX_UNSENT_BYTES: Final = 128 * 2**20
MAX_UNREAD_BATCHES: Final = 10_000
_decode_batch: Final = msgspec.json.Decoder(tuple[int, list[tuple[str, int, msgspec.Raw]]]).decode


def arguments_of(function: Callable[..., Any]) -> msgspec.json.Decoder[Any]:
    """Reads a JSON array as the arguments that a function is annotated to take."""
    kinds = [kind for name, kind in get_type_hints(function).items() if name != "return"]
    return msgspec.json.Decoder(tuple.__class_getitem__(tuple(kinds)))


class Bus:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.sender = EVERYONE
        """While a function is being called, the node that asked for it."""
        self._functions: dict[str, tuple[Callable[..., None], msgspec.json.Decoder[Any]]] = {}
        self._unsent, self._unsent_term, self._some_unsent = bytearray(), node.term, trio.Event()
        self._last_heard: dict[int, int] = {}
        self._arrive, self._arrived = trio.open_memory_channel[tuple[bool, str]](MAX_UNREAD_BATCHES)
        node.on("frames", lambda news: self._hear(False, news))
        node.on("parcel", lambda news: self._hear(True, news))
        node.on("nodes", lambda _: self._forget_the_departed())

    def offer(self, name: str, function: Callable[..., None]) -> None:
        self._functions[name] = function, arguments_of(function)

    def send(self, name: str, *arguments: object, to: int = EVERYONE) -> None:
        term = self.node.term
        if not (to or self.node.has_company) or term.is_over or len(self._unsent) > MAX_UNSENT_BYTES:
            return
        if term is not self._unsent_term:
            self._unsent, self._unsent_term = bytearray(), term
        self._unsent += encode((name, to, arguments)) + b","
        self._some_unsent.set()

    async def keep_sending(self) -> None:
        number = 0
        while True:
            await self._some_unsent.wait()
            number += 1
            batch, self._unsent, self._some_unsent = self._unsent[:-1], bytearray(), trio.Event()
            with suppress(LeaseLost, StorageError):
                await self._unsent_term.insist("SELECT broadcast($1, $2)", b"[%d,[%b]]" % (number, bytes(batch)))
            await trio.sleep(BATCH_GAP_S)

    async def keep_receiving(self) -> None:
        async for is_parcel, news in self._arrived:
            sender, _, content = news.partition(" ")
            try:
                self._call_all(int(sender), await self._fetch(int(content)) if is_parcel else content)
            except StorageError:
                self.node.tell("gap")

    def _hear(self, is_parcel: bool, news: str) -> None:
        if not news.startswith(f"{self.node.term.node_id} "):
            try:
                self._arrive.send_nowait((is_parcel, news))
            except trio.WouldBlock:
                self.node.tell("gap")

    def _forget_the_departed(self) -> None:
        self._last_heard = {peer: last for peer, last in self._last_heard.items() if peer in self.node.peers}

    async def _fetch(self, parcel: int) -> bytes:
        for (body,) in await self.node.database.ask("SELECT body FROM parcels WHERE id = $1", parcel):
            return bytes(body)
        raise StorageError("The parcel is gone.")

    def _call_all(self, sender: int, batch: str | bytes) -> None:
        number, frames = _decode_batch(batch)
        if number <= self._last_heard.get(sender, 0):  # It was sent again after a lost connection.
            return
        self._last_heard[sender], self.sender = number, sender
        for name, to, arguments in frames:
            if to in (EVERYONE, self.node.term.node_id) and name in self._functions:
                function, decoder = self._functions[name]
                try:
                    function(*decoder.decode(arguments))
                except Exception:
                    log.exception("Could not act on %r from node %d", name, sender)
