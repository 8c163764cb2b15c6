"""One account on a chat service: its connection, and how it is doing."""

from __future__ import annotations

import logging
import random
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Final, Literal

import msgspec
import trio
from msgspec import structs

from clawtrio.channels.api import Channel, Incoming
from clawtrio.channels.inbox import Inbox
from clawtrio.channels.intake import Intake
from clawtrio.channels.pairing import Pairing
from clawtrio.channels.recent import keep
from clawtrio.config.channels import DEFAULT_ACCOUNT, AccountSettings, Streaming
from clawtrio.engine.engine import Engine
from clawtrio.envelope import Inbound, Route, Sender
from clawtrio.errors import ClawtrioError, ConfigError, DeliveryError, InvalidRequest
from clawtrio.nursery import open_plain_nursery

log = logging.getLogger("clawtrio.channels")

MAX_PAUSE_S: Final = 120  # Few enough connections a day for Discord, which revokes a token after 1,000.
STEADY_S: Final = 30
MAX_FAILING_CHATS: Final = 50
_POSITIONS: Final = "channel-position"


class Account:
    """Implements `Link`. One whose settings are wrong has no channel, and says why in its status."""

    def __init__(self, engine: Engine, name: str, account_id: str, settings: AccountSettings) -> None:
        self.name, self.id, self.settings = name, account_id, settings
        self.config, self.http, self.records = engine.config, engine.models.http, engine.records
        self.pairing = Pairing(engine, name, account_id)
        self._engine = engine
        self._intake: Intake | None = None
        self._inbox: Inbox | None = None
        self._channel: Channel | None = None
        self._error: str | None = None
        self._connected_s: float | None = None
        self._attempts = self._given_up = 0
        self._failing: dict[Route, str] = {}
        self._times: dict[str, int] = {}

    async def prepare(self, kind: type[Channel]) -> None:
        try:
            if self.settings.token_file and not self.settings.bot_token:
                token = await trio.to_thread.run_sync(_read_token, self.config.path.parent, self.settings.token_file)
                self.settings = structs.replace(self.settings, bot_token=token)
            channel = kind(self)
            self._channel, self._intake = channel, Intake(self._engine, channel, self.pairing)
        except ConfigError as error:
            self._error = str(error)
            log.error("%s is not started: %s", self.name, error)
        await self.pairing.load(self.id_of)

    @property
    def channel(self) -> Channel:
        if self._channel is None:
            raise DeliveryError(f"{self.name} is not started: {self._error}")
        return self._channel

    @property
    def is_started(self) -> bool:
        return self._channel is not None

    @property
    def streaming(self) -> Literal["off", "partial", "block"]:
        chosen = self.settings.streaming
        mode = chosen.mode if isinstance(chosen, Streaming) else chosen
        if mode == "block" or self.settings.block_streaming:
            return "block"
        return "partial" if mode not in ("off", False) and self.channel.can_edit else "off"

    def id_of(self, written: str) -> str:
        return self._intake.gate.id_of(written) if self._intake else written

    def rights_now(self, message: Inbound) -> Sender | None:
        return self._intake.rights_now(message) if self._intake else None

    def status(self) -> dict[str, Any]:
        failing = [{"to": route.to, "error": why} for route, why in self._failing.items()]
        last_failure = f"Not delivered to {failing[-1]['to']}: {failing[-1]['error']}" if failing else None
        status = {
            "accountId": self.id,
            "enabled": True,
            "configured": self.is_started,
            "running": self.is_started,
            "connected": self._connected_s is not None,
            "reconnectAttempts": self._attempts,
            "lastError": self._error or last_failure,
            "dmPolicy": self._intake.gate.dm_policy if self._intake else None,
            "pairingRequests": len(self.pairing.requests),
            "failingChats": failing,
            "undelivered": self._given_up,
            **self._times,
        }
        return {name: value for name, value in status.items() if value is not None}

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        try:
            async with open_plain_nursery() as nursery:
                name = f"{self.name}:{self.id}"
                inbox = Inbox(self.records, name, partial(self._take, inbox=None), nursery)
                await inbox.load()
                self._inbox = inbox
                nursery.start_soon(self._stay_connected)
                yield
        finally:
            self._inbox = None

    async def _stay_connected(self) -> None:
        self._connected_s = None  # Another node may have had the connection since this one did.
        while True:
            asked_pause_s = None
            try:
                await self.channel.listen()
            except Exception as error:
                asked_pause_s = error.retry_after_s if isinstance(error, DeliveryError) else None
                why = self.explain(error)
                if why != self._error:
                    log.warning("%s is not connected: %s", self.name, why)
                self._error = why
            if self._connected_s is not None and trio.current_time() - self._connected_s > STEADY_S:
                self._attempts = 0
            self._connected_s = None
            pause_s = min(2 ** min(self._attempts, 10), MAX_PAUSE_S) * random.uniform(0.8, 1)
            self._attempts += 1
            await trio.sleep(max(pause_s, asked_pause_s or 0))

    def explain(self, error: BaseException) -> str:
        """An error in words that hold no secret."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        text = str(error) if isinstance(error, ClawtrioError) else f"{type(error).__name__}: {error}"
        token = self.settings.bot_token  # One from a file is not known to the config.
        return self.config.redact(text.replace(token, "[redacted]") if token else text)

    def delivered(self, route: Route) -> None:
        self._failing.pop(route, None)
        self._times["lastOutboundAt"] = self._engine.clock()

    def delayed(self, route: Route, why: str) -> None:
        keep(self._failing, route, why, MAX_FAILING_CHATS)

    # What the channel uses

    def undelivered(self, route: Route, why: str) -> None:
        self._given_up += 1
        self.delayed(route, why)

    def require(self, key: str, value: str | None, variable: str | None = None) -> str:
        if variable and self.id == DEFAULT_ACCOUNT:
            value = value or self.config.environ.get(variable)
        if not value or not value.strip():
            account = "" if self.id == DEFAULT_ACCOUNT else f".accounts.{self.id}"
            raise ConfigError(f"channels.{self.name}{account}.{key} is not set.")
        return value.strip()

    def connected(self) -> None:
        log.info("%s is connected", self.name)
        self._error, self._connected_s = None, trio.current_time()
        self._times["lastConnectedAt"] = self._engine.clock()

    async def receive(self, message: Incoming) -> bool:
        # A service may pass on whatever a stranger's client sent, and the journal must be able to read it back.
        return await self._take(msgspec.convert(msgspec.to_builtins(message), Incoming), self._inbox)

    async def _take(self, message: Incoming, inbox: Inbox | None) -> bool:
        assert self._intake
        try:
            taken = await self._intake.receive(message, inbox)
        except InvalidRequest as error:  # Delivering it again would not help.
            log.warning("A message from %s:%s was refused: %s", self.name, message.sender, error)
            self.undelivered(self._intake.route_of(message), f"A message from it was refused: {error}")
            return False
        if taken:
            self._times["lastInboundAt"] = self._engine.clock()
        return taken

    @contextmanager
    def skipping_malformed(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, DeliveryError) as error:
            if isinstance(error, DeliveryError) and not error.permanent:
                raise
            log.warning("Skipped an event of %s that could not be read: %s", self.name, self.explain(error))

    async def recall(self) -> Any:
        return await self.records.get(_POSITIONS, f"{self.name}:{self.id}")

    async def remember(self, position: object) -> None:
        await self.records.put(_POSITIONS, f"{self.name}:{self.id}", position)


def _read_token(folder: Path, path: str) -> str:
    try:
        return (folder / Path(path).expanduser()).read_text("utf-8-sig").strip()
    except (OSError, ValueError) as error:
        raise ConfigError(f"The tokenFile {path} cannot be read: {getattr(error, 'strerror', 'not UTF-8')}.") from None
