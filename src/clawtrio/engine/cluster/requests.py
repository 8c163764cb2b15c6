"""Asking another node to do something, and waiting for the result."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Final, TypeVar, get_type_hints

import msgspec
import trio
from msgspec import Raw

from clawtrio import errors
from clawtrio.engine.cluster.bus import Bus, arguments_of
from clawtrio.errors import ClawtrioError, Unavailable
from clawtrio.storage.local.turns import encode

log = logging.getLogger("clawtrio.cluster")

T = TypeVar("T")
Work = Callable[[], Awaitable[T]]

RETRY_S: Final = 0.02


class Moved(Unavailable):
    """The node that was asked does not hold the lease, and did nothing."""


class Unanswered(Unavailable):
    def __init__(self) -> None:
        super().__init__("The node that was doing this was lost. It may or may not have been done.")


async def run_by(spawn: Callable[[Work[None]], object], work: Work[T]) -> T:
    """Do work in a task that belongs to a lease, so that it ends with the lease and the caller gets an error."""
    scope, done = trio.CancelScope(), trio.Event()
    results: list[T] = []
    failure: Exception = Unanswered()

    async def run() -> None:
        nonlocal failure
        try:
            with scope:
                results.append(await work())
        except Exception as error:
            failure = error
        finally:
            done.set()

    spawn(run)
    try:
        await done.wait()
    finally:
        scope.cancel()
    if results:
        return results[0]
    raise failure


@dataclass(slots=True)
class _Asked:
    node: int
    done: trio.Event = field(default_factory=trio.Event)
    answer: tuple[str, Raw] | None = None


class Requests:
    def __init__(self, bus: Bus, nursery: trio.Nursery) -> None:
        self._bus, self._node, self._nursery = bus, bus.node, nursery
        self._offered: dict[str, tuple[Callable[..., Awaitable[Any]], msgspec.json.Decoder[Any], Any]] = {}
        self._numbers = itertools.count()
        self._asked: dict[int, _Asked] = {}
        self._serving: dict[tuple[int, int], trio.CancelScope] = {}
        for name, function in (("ask", self._hear_request), ("answer", self._hear_answer), ("never mind", self._drop)):
            bus.offer(name, function)
        bus.offer("may have missed", self._hear_of_gap)
        bus.node.on("nodes", lambda _: self._give_up(lambda node: node not in self._node.peers))
        bus.node.on("away", lambda _: self._give_up(lambda _: True))
        bus.node.on("gap", lambda _: self._after_gap())

    def offer(self, name: str, like: Callable[..., Any], serve: Callable[..., Awaitable[Any]]) -> None:
        """`serve` takes and returns what `like` is annotated to."""
        self._offered[name] = serve, arguments_of(like), get_type_hints(like)["return"]

    async def ask(self, node: int, name: str, arguments: tuple[Any, ...]) -> Any:
        """Cancelling this cancels the work. Raises `Moved`, `Unanswered` or what the work raised."""
        if not self._node.is_connected:
            raise Moved("This node has lost touch with the database.")
        if node not in self._node.peers:  # It has just left or just come. Only the loss of a peer ends the wait.
            raise Moved(f"Node {node} is not known here.")
        number = next(self._numbers)
        self._bus.send("ask", number, name, arguments, to=node)
        asked = self._asked[number] = _Asked(node)
        try:
            await asked.done.wait()
        finally:
            del self._asked[number]
            if asked.answer is None:
                self._bus.send("never mind", number, to=node)
        if asked.answer is None:
            raise Unanswered
        fault, value = asked.answer
        if fault:
            raise (Moved if fault == "Moved" else getattr(errors, fault, Unavailable))(msgspec.json.decode(value))
        return msgspec.json.decode(value, type=self._offered[name][2])

    def _hear_request(self, number: int, name: str, arguments: Raw) -> None:
        scope = self._serving[self._bus.sender, number] = trio.CancelScope()
        self._nursery.start_soon(self._serve, self._bus.sender, number, name, arguments, scope)

    async def _serve(self, asker: int, number: int, name: str, arguments: Raw, scope: trio.CancelScope) -> None:
        with scope:
            try:
                serve, decoder, _ = self._offered[name]
                fault, value = "", Raw(encode(await serve(*decoder.decode(arguments))))
            except ClawtrioError as error:
                fault, value = type(error).__name__, Raw(encode(str(error)))
            except Exception:
                log.exception("Could not do %r for node %d", name, asker)
                fault, value = "Unavailable", Raw(b'"Another node failed to do this. Its log has the details."')
            self._bus.send("answer", number, fault, value, to=asker)
        del self._serving[asker, number]

    def _hear_answer(self, number: int, fault: str, value: Raw) -> None:
        if asked := self._asked.get(number):
            asked.answer = None if fault == "Unanswered" else (fault, value)
            asked.done.set()

    def _drop(self, number: int) -> None:
        if scope := self._serving.get((self._bus.sender, number)):
            scope.cancel()

    def _after_gap(self) -> None:
        self._give_up(lambda _: True)
        self._bus.send("may have missed")

    def _hear_of_gap(self) -> None:
        self._give_up(lambda node: node == self._bus.sender)

    def _give_up(self, is_lost: Callable[[int], bool]) -> None:
        for asked in self._asked.values():
            if is_lost(asked.node):
                asked.done.set()


async def until_done(attempt: Work[T], patience_s: float, *, is_repeatable: bool) -> T:
    """Try again while a lease changes hands."""
    with trio.move_on_after(patience_s):
        while True:
            try:
                return await attempt()
            except Moved:
                pass
            except Unanswered:
                if not is_repeatable:
                    raise
            await trio.sleep(RETRY_S)
    raise Unavailable(f"The node that holds this did not answer in {patience_s:.0f} seconds.")
