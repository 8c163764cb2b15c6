"""Who may come in: the `Host` and `Origin` of a request, its secret, and the limit on wrong guesses."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
import logging
import math
import re
import socket
from collections.abc import Iterable, Mapping
from typing import Final

import trio
from msgspec import Struct

from clawtrio.config.gateway import GatewaySettings, RateLimit
from clawtrio.errors import ClawtrioError
from clawtrio.gateway.secret import SharedSecret

log = logging.getLogger("clawtrio.gateway")

MAX_WATCHED_ADDRESSES: Final = 10_000
_PROXY_HEADERS: Final = ("forwarded", "x-forwarded-", "x-real-ip", "via", "cf-connecting-ip", "true-client-ip")


class Peer(Struct, frozen=True):
    address: str
    is_proxied: bool = False

    @classmethod
    def of(cls, address: str, headers: Mapping[str, str]) -> Peer:
        """Only on loopback do headers matter. Elsewhere they would give a guesser a second count."""
        return cls(address, is_loopback(address) and any(name.startswith(_PROXY_HEADERS) for name in headers))

    @property
    def is_local(self) -> bool:
        """On this machine, and not a proxy that speaks for someone else."""
        return is_loopback(self.address) and not self.is_proxied


def is_loopback(address: str) -> bool:
    return address == "::1" or bool(re.fullmatch(r"127(\.\d+){3}", address))


class WrongSecret(ClawtrioError):
    def __init__(self, message: str, reason: str, retry_after_s: int | None = None) -> None:
        super().__init__(f"unauthorized: {message}")
        self.reason, self.retry_after_s = reason, retry_after_s


class _Guesses(Struct):
    tried_at: dict[bytes, float] = {}
    """By digest, so that a client that keeps offering one old token counts once and locks nobody out."""
    locked_until: float = -math.inf


class Access:
    def __init__(self, settings: GatewaySettings, secret: SharedSecret, *, loopback_only: bool) -> None:
        self.secret = secret
        self._loopback_only = loopback_only
        self._limit: RateLimit = settings.auth.rate_limit
        self._guesses: dict[Peer, _Guesses] = {}
        self._origins = {origin.strip().lower().rstrip("/") for origin in settings.control_ui.allowed_origins}
        machine = socket.gethostname().lower()
        self._names = {"localhost", machine, f"{machine}.local", (settings.custom_bind_host or "localhost").lower()}
        self._names |= {_host_name(origin.partition("://")[2]) for origin in self._origins} - {""}

    def objection(self, peer: Peer, headers: Mapping[str, str]) -> str | None:
        """Why a request is turned away, whatever secret it has."""
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin", "").lower()
        is_open = self.secret.mode == "none"
        if is_open and not peer.is_local:
            return "A request that comes through a proxy needs gateway.auth to be set."
        if origin and (origin in self._origins or ("*" in self._origins and not is_open)):
            return None
        if origin and origin not in (f"http://{host}", f"https://{host}"):
            return "This origin is not in gateway.controlUi.allowedOrigins."
        # A foreign page looks like our own once its name has been made to resolve to this machine.
        could_be_rebound = origin or (self._loopback_only and not peer.is_proxied)
        if could_be_rebound and not self._is_own_name(_host_name(host)):
            return "This host name is not in gateway.controlUi.allowedOrigins."
        return None

    def check_secret(self, peer: Peer, offered: Iterable[str | None]) -> None:
        """Raises `WrongSecret` unless one of the offered texts is the shared secret."""
        mode = self.secret.mode
        if mode == "none":
            return
        now, guesses = trio.current_time(), self._guesses.get(peer)
        if guesses and now < guesses.locked_until:
            wait_s = math.ceil(guesses.locked_until - now)
            raise WrongSecret(f"too many failed attempts; try again in {wait_s} s", "AUTH_RATE_LIMITED", wait_s)
        given = [text for text in offered if text]
        if not given:
            raise WrongSecret(f"the gateway {mode} is missing", f"AUTH_{mode.upper()}_MISSING")
        if not any(is_same_secret(text, self.secret.value) for text in given):
            self._count_failure(peer, given, now)
            raise WrongSecret(f"the gateway {mode} is wrong", f"AUTH_{mode.upper()}_MISMATCH")

    def _count_failure(self, peer: Peer, given: list[str], now: float) -> None:
        guesses = self._guesses[peer] = self._guesses.pop(peer, _Guesses())
        since = now - self._limit.window_ms / 1000
        guesses.tried_at = {digest: at for digest, at in guesses.tried_at.items() if at > since}
        guesses.tried_at.update((_digest(text), now) for text in given)
        if len(guesses.tried_at) >= self._limit.max_attempts:
            guesses.tried_at, guesses.locked_until = {}, now + self._limit.lockout_ms / 1000
            log.warning("Locked out after too many wrong secrets", extra={"fields": {"address": peer.address}})
        if len(self._guesses) > MAX_WATCHED_ADDRESSES:
            del self._guesses[next(iter(self._guesses))]

    def _is_own_name(self, name: str) -> bool:
        if name in self._names or name.endswith(".localhost"):
            return True
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return False
        return True


def is_same_secret(offered: str, known: str) -> bool:
    """Digests are compared, so that the time taken tells nothing, not even the length."""
    return hmac.compare_digest(_digest(offered), _digest(known))


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()


def _host_name(host: str) -> str:
    return re.sub(r":\d*$", "", host).strip("[]").removesuffix(".")
