"""Strangers who have asked to be let in, and those whom the owner has approved."""

from __future__ import annotations

import logging
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Final

import msgspec
import trio
from msgspec import Struct

from clawtrio.config.channels import DEFAULT_ACCOUNT
from clawtrio.engine.engine import Engine
from clawtrio.envelope import Route
from clawtrio.jsontext import decode_json

log = logging.getLogger("clawtrio.channels")

MAX_REQUESTS: Final = 3
VALID_MS: Final = 3_600_000
_KIND: Final = "channel-pairing"
_ALPHABET: Final = "ABCDEFGHJKLMNPQRSTUVWXYZ23456789"  # Without the letters and digits that look alike.


class Request(Struct, frozen=True, rename="camel"):
    code: str
    sender: str
    name: str | None
    route: Route
    expires_at: int


class _Stored(Struct, frozen=True):
    requests: tuple[Request, ...] = ()
    decided: dict[str, bool] = {}
    """False takes back an approval in OpenClaw's files."""


class _AllowFile(Struct, rename="camel"):
    allow_from: list[str | int] = []


class Pairing:
    """Of one account."""

    def __init__(self, engine: Engine, channel: str, account_id: str) -> None:
        self.approved: set[str] = set()
        self._engine, self._record_id = engine, f"{channel}:{account_id}"
        stems = [f"{channel}-{account_id}", *([channel] if account_id == DEFAULT_ACCOUNT else [])]
        self._files = [engine.config.state_dir / "credentials" / f"{stem}-allowFrom.json" for stem in stems]
        self._stored, self._lock = _Stored(), trio.Lock()

    async def load(self, id_of: Callable[[str], str]) -> None:
        for path in self._files:
            self.approved.update(map(id_of, await trio.to_thread.run_sync(_read_senders, path)))
        self._engine.records.watch(_KIND, self._read)
        await self._read()

    async def _read(self) -> None:
        self._adopt(msgspec.convert(await self._engine.records.get(_KIND, self._record_id) or {}, _Stored))

    @property
    def requests(self) -> tuple[Request, ...]:
        return tuple(request for request in self._stored.requests if request.expires_at > self._engine.clock())

    async def ask(self, sender: str, name: str | None, route: Route) -> Request | None:
        """A new request. None if the sender has one already, or too many others have."""
        async with self._lock:
            waiting = self.requests
            if len(waiting) >= MAX_REQUESTS or any(request.sender == sender for request in waiting):
                return None
            code = "".join(secrets.choice(_ALPHABET) for _ in range(8))
            request = Request(code, sender, name, route, self._engine.clock() + VALID_MS)
            await self._store(sender, (request,), {})
            return request

    async def decide(self, sender: str, approve: bool) -> None:
        async with self._lock:
            await self._store(sender, (), {sender: approve})

    async def _store(self, sender: str, its_requests: tuple[Request, ...], decided: dict[str, bool]) -> None:
        now = self._engine.clock()

        def change(record: object) -> _Stored:
            old = msgspec.convert(record or {}, _Stored)
            others = (request for request in old.requests if request.sender != sender and request.expires_at > now)
            return _Stored((*others, *its_requests), old.decided | decided)

        self._adopt(await self._engine.records.update(_KIND, self._record_id, change))

    def _adopt(self, stored: _Stored) -> None:
        self._stored = stored
        self.approved = {sender for sender in (*self.approved, *stored.decided) if stored.decided.get(sender, True)}


def _read_senders(path: Path) -> list[str]:
    try:
        found = decode_json(path.read_text("utf-8-sig"), msgspec.json.Decoder(_AllowFile))
    except FileNotFoundError:
        return []
    except (OSError, ValueError) as error:
        log.warning("The senders in %s are not approved, since it cannot be read: %s", path, error)
        return []
    return [str(sender) for sender in found.allow_from]
