"""The port: binding it, and taking each connection to a route or to the protocol."""

from __future__ import annotations

import errno
import logging
import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Final

import h11
import trio

from clawtrio.config.resolved import Config
from clawtrio.errors import ClawtrioError, ConfigError, Unavailable
from clawtrio.gateway.access import WrongSecret, is_loopback
from clawtrio.gateway.front import MAX_HEAD_BYTES, READ_BYTES, Exchange, HttpError, Response, error_response
from clawtrio.gateway.hub import Gateway, HttpRoute
from clawtrio.gateway.protocol import INTERNAL_ERROR
from clawtrio.gateway.websocket import serve_websocket

if TYPE_CHECKING:
    import ssl

log = logging.getLogger("clawtrio.gateway")

MAX_CONNECTIONS: Final = 10_000
MAX_CONNECTIONS_FROM_ELSEWHERE: Final = 256
"""For each address that is not this machine's."""
LINGER_S: Final = 1
_GONE: Final = (trio.BrokenResourceError, trio.ClosedResourceError, trio.TooSlowError)


@contextmanager
def bound_sockets(config: Config) -> Iterator[list[socket.socket]]:
    """The first is the one that clients on this machine use."""
    settings = config.gateway
    hosts = ["0.0.0.0" if settings.bind == "lan" else "127.0.0.1"]
    if settings.bind == "custom":
        if not settings.custom_bind_host:
            raise ConfigError(f"{config.path}: gateway.bind is custom, but gateway.customBindHost is not set.")
        host = settings.custom_bind_host.strip().lower()
        hosts = [host] if host in ("0.0.0.0", "127.0.0.1", "localhost") else [*hosts, host]
    if settings.auth.mode == "none" and not all(is_loopback(host) or host == "localhost" for host in hosts):
        raise ConfigError(f"{config.path}: gateway.bind is {settings.bind}, which needs gateway.auth to be on.")
    with ExitStack() as stack:
        sockets, port = [], settings.port
        for host in hosts:
            try:
                sockets.append(stack.enter_context(_listen(host, port)))
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    raise Unavailable(f"Port {port} is in use. Stop what listens there, or give --port.") from None
                raise Unavailable(f"Cannot listen on {host} port {port}: {error.strerror}.") from None
            port = sockets[0].getsockname()[1]
        if hosts == ["127.0.0.1"]:
            with suppress(OSError):  # `localhost` may mean either, but not every machine has IPv6.
                sockets.append(stack.enter_context(_listen("::1", port)))
        yield sockets


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)


def tls_context(config: Config) -> ssl.SSLContext:
    import ssl

    def path(given: str | None, usual: str) -> Path:
        return config.path.parent / Path(given).expanduser() if given else config.state_dir / "gateway/tls" / usual

    settings = config.gateway.tls
    certificate, key = path(settings.cert_path, "gateway-cert.pem"), path(settings.key_path, "gateway-key.pem")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise ConfigError(f"{config.path}: gateway.tls cannot use {certificate} and {key}: {error.strerror}.") from None
    return context


class Listener:
    def __init__(self, gateway: Gateway, tls: ssl.SSLContext | None) -> None:
        self._gateway, self._tls = gateway, tls
        self._connections = 0
        self._by_address: Counter[str] = Counter()

    async def serve(self, sockets: list[socket.socket]) -> None:
        listeners = [trio.SocketListener(trio.socket.from_stdlib_socket(each)) for each in sockets]
        await trio.serve_listeners(self._serve_connection, listeners)

    async def _serve_connection(self, raw: trio.SocketStream) -> None:
        try:
            address: str = raw.socket.getpeername()[0]
        except OSError:
            return
        from_there = 0 if is_loopback(address) else self._by_address[address]
        if self._connections >= MAX_CONNECTIONS or from_there >= MAX_CONNECTIONS_FROM_ELSEWHERE:
            return
        self._connections += 1
        self._by_address[address] += 1
        try:
            tls = self._tls and trio.SSLStream(raw, self._tls, server_side=True, https_compatible=True)
            await self._serve_requests(tls or raw, address)
            # Closing with bytes unread resets the connection, and the client would not learn why it was refused.
            with trio.move_on_after(LINGER_S):
                await raw.send_eof()
                while await raw.receive_some(READ_BYTES):
                    pass
        except* _GONE:
            pass
        except* Exception:
            log.exception("A connection from %s failed", address)
        finally:
            self._connections -= 1
            self._by_address[address] -= 1
            if not self._by_address[address]:
                del self._by_address[address]

    async def _serve_requests(self, stream: trio.abc.Stream, address: str) -> None:
        http = h11.Connection(h11.SERVER, MAX_HEAD_BYTES)
        while True:
            exchange = Exchange(stream, http, address)
            try:
                if not await exchange.read_head():
                    return
                if objection := self._gateway.access.objection(exchange.peer, exchange.headers):
                    raise HttpError(403, objection)
                if exchange.wants_websocket:
                    await serve_websocket(self._gateway, stream, exchange)
                    return
            except HttpError as error:
                await exchange.respond(error_response(error))
            else:
                await self._answer(exchange)
            if http.our_state is not h11.DONE or http.their_state is not h11.DONE:
                return
            http.start_next_cycle()

    async def _answer(self, exchange: Exchange) -> None:
        self._gateway.open_exchanges += 1
        try:
            try:
                response = await self._route(exchange)
            except ClawtrioError as error:
                response = error_response(error)
            except _GONE:
                raise
            except Exception:
                log.exception("A request from %s failed", exchange.peer.address)
                response = error_response(HttpError(500, INTERNAL_ERROR))
            if response and not exchange.has_begun_response:
                await exchange.respond(response)
        finally:
            self._gateway.open_exchanges -= 1

    async def _route(self, exchange: Exchange) -> Response | None:
        routes = {route.verb: route for route in self._gateway.routes if _matches(route, exchange.path)}
        if not routes:
            raise HttpError(404, "There is nothing at this path.")
        route = routes.get("GET" if exchange.method == "HEAD" else exchange.method)
        if route is None:
            raise HttpError(405, "This path does not take that method.", {"allow": ", ".join(routes)})
        try:
            if not route.public:
                self._gateway.access.check_secret(exchange.peer, [exchange.bearer])
        except WrongSecret as error:
            if error.retry_after_s:
                raise HttpError(429, str(error), {"retry-after": str(error.retry_after_s)}) from None
            raise HttpError(401, str(error), {"www-authenticate": "Bearer"}) from None
        return await route.handler(self._gateway, exchange)


def _matches(route: HttpRoute, path: str) -> bool:
    return path.startswith(route.path[:-1]) if route.path.endswith("*") else path == route.path
