"""The gateway as its methods, routes and services see it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, Final, Generic, TypeVar

import msgspec
import trio

from clawtrio.engine.engine import Engine
from clawtrio.engine.turn import Turn
from clawtrio.envelope import Sender
from clawtrio.errors import ClawtrioError, InvalidRequest
from clawtrio.gateway.access import Access
from clawtrio.gateway.devices import Devices
from clawtrio.gateway.front import Exchange, Response
from clawtrio.gateway.protocol import CLOSING, READ, Json, Refusal, error_frame, open_event_frame, response_frame
from clawtrio.gateway.wire import Wire
from clawtrio.jsontext import decode_json

P = TypeVar("P")

CROWD: Final = 20
ROUND_STEP_S: Final = 0.01


@dataclass(eq=False, slots=True, kw_only=True)
class Operator:
    """A client that has been let in."""

    wire: Wire
    sender: Sender
    scopes: frozenset[str]
    """With those that they imply."""
    device_id: str | None
    presence: Json
    wants_tool_events: bool
    is_lean: bool
    """It reads replies from `chat` events, so it is spared their copies in `agent` and `session.message`."""
    after_acceptance: Callable[[], None] = lambda: None
    """Called right after the response that accepts a message."""
    has_posted: bool = False
    seq: int = 0
    calls: set[Call] = field(default_factory=set)
    """Those whose handlers have not returned."""
    waits: set[trio.CancelScope] = field(default_factory=set)

    def require(self, scope: str) -> None:
        if scope not in self.scopes:
            raise InvalidRequest(f"missing scope: {scope}")

    def dismiss(self, code: int, reason: str) -> None:
        """Close the connection, and leave no request without its response."""
        words = f"The connection is closing ({reason}). The request may have been carried out."
        for call in self.calls:
            call.fail(Refusal(words, "UNAVAILABLE", details={"code": CLOSING}))
        self.wire.close(code, reason)


@dataclass(eq=False, slots=True)
class Call:
    """One request of an operator."""

    gateway: Gateway
    operator: Operator
    id: str
    responses_due: int = 1

    @property
    def engine(self) -> Engine:
        return self.gateway.engine

    def answer(self, payload: object) -> None:
        """Respond now, and not only when the handler returns."""
        if self.responses_due:
            self.operator.wire.send_text(response_frame(self.id, payload))
            self.responses_due -= 1

    def fail(self, error: ClawtrioError) -> None:
        """No response follows an error."""
        if self.responses_due:
            self.operator.wire.send_text(error_frame(self.id, error))
            self.responses_due = 0

    @contextmanager
    def while_connected(self) -> Iterator[None]:
        """For a long wait. Otherwise a handler runs to its end when its client leaves, so that nothing is half done."""
        with trio.CancelScope() as scope:
            if self.operator.wire.is_closing:
                scope.cancel()
            self.operator.waits.add(scope)
            try:
                yield
            finally:
                self.operator.waits.remove(scope)


@dataclass(frozen=True)
class Method(Generic[P]):
    """What `handler` returns is the response, unless it is None. A `ClawtrioError` is an error response.

    The handlers of a connection begin in the order of their requests, and overlap from their first `await` on.
    """

    name: str
    scope: str
    params: type[P]
    handler: Callable[[Call, P], Awaitable[object]]

    def decode(self, params: bytes) -> P:
        try:
            return decode_json(b"{}" if params == b"null" else params, self._decoder)
        except msgspec.DecodeError as error:
            raise InvalidRequest(f"invalid {self.name} params: {error}") from None

    @cached_property
    def _decoder(self) -> msgspec.json.Decoder[P]:
        return msgspec.json.Decoder(self.params)


@dataclass(frozen=True)
class HttpRoute:
    """A `path` that ends in `*` stands for all that begin with it. A handler that has streamed returns None."""

    verb: str
    path: str
    handler: Callable[[Gateway, Exchange], Awaitable[Response | None]]
    public: bool = False
    """Otherwise the gateway's secret is asked for, as a bearer token."""


class Gateway:
    def __init__(self, engine: Engine, access: Access, devices: Devices, nursery: trio.Nursery, port: int) -> None:
        self.engine, self.config = engine, engine.config
        self.access, self.devices, self.nursery = access, devices, nursery
        self.port = port
        self.url = f"{'https' if self.config.gateway.tls.enabled else 'http'}://127.0.0.1:{port}/"
        """Of the web page, as this machine reaches it."""
        self.methods: dict[str, Method[Any]] = {}
        self.routes: list[HttpRoute] = []
        self.events: dict[str, str | None] = {"tick": None, "shutdown": None}
        """The scope that is needed to hear each."""
        self.operators: set[Operator] = set()
        self.subscribers: set[Operator] = set()
        """Those that have called `sessions.subscribe`."""
        self.followed: dict[Operator, set[str]] = {}
        """The keys for which each has called `sessions.messages.subscribe`."""
        self.on_accepted: dict[Turn, list[Callable[[], None]]] = {}
        """What is called before a turn's first event goes out. Not by run id, which outlives a turn that is refused."""
        self.reports: list[Callable[[], Awaitable[Json]]] = []
        """What services add to the results of `health` and `status`."""
        self.previews: dict[str, tuple[object, dict[object, Json]]] = {}
        """By session key: the version of its row and transcript, and what `sessions.list` read from them."""
        self.usage_lock = trio.Lock()
        self.stopping = trio.Event()
        self.open_exchanges = 0
        """HTTP requests that are being answered."""
        self.announce = engine.nodes.everywhere("gateway event", self._announce)
        """`broadcast`, to the operators of every node. Not for the engine's events, which reach every node anyway."""
        devices.watchers.append(self.dismiss_removed)
        self._onlookers: dict[Wire, None] = {}
        self._is_going_round = False

    def add_methods(self, *methods: Method[Any]) -> None:
        self.methods.update((method.name, method) for method in methods)

    def add_routes(self, *routes: HttpRoute) -> None:
        self.routes += routes

    def add_events(self, *names: str, scope: str = READ) -> None:
        self.events.update(dict.fromkeys(names, scope))

    def dismiss_removed(self) -> None:
        for operator in self.operators:
            if operator.device_id and not self.devices.paired(operator.device_id):
                operator.dismiss(1008, "device removed")

    def _announce(self, event: str, payload: Any) -> None:
        if event in self.events:
            self.broadcast(event, payload)

    def broadcast(self, event: str, payload: object, to: Iterable[Operator] | None = None) -> None:
        """Send an event to all who have its scope, or to those of `to` who have. It never waits."""
        scope, frame, is_crowded = self.events[event], b"", len(self.operators) > CROWD
        for operator in self.operators if to is None else to:
            if scope is None or scope in operator.scopes:
                frame = frame or open_event_frame(event, payload)
                operator.seq += 1
                operator.wire.add_text(frame, b',"seq":%d}' % operator.seq)
                if operator.has_posted or not is_crowded:
                    operator.wire.wake()
                else:
                    self._onlookers[operator.wire] = None
        if self._onlookers and not self._is_going_round:
            self._is_going_round = True
            self.nursery.start_soon(self._go_round)

    async def _go_round(self) -> None:
        """A write costs far more than a frame, so a crowd that only listens is written to in turns, at a fixed rate."""
        while self._onlookers:
            await trio.sleep(ROUND_STEP_S)
            for wire in list(islice(self._onlookers, CROWD)):
                del self._onlookers[wire]
                wire.wake()
        self._is_going_round = False
