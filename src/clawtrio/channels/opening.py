"""Connects an engine to its chat services."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from importlib import import_module
from typing import Any, Final, TypeVar

import trio
from msgspec import structs

from clawtrio import keys
from clawtrio.channels.account import Account
from clawtrio.channels.api import Channel
from clawtrio.channels.outbound import Outbound
from clawtrio.channels.pairing import Request
from clawtrio.channels.tool import message_tool
from clawtrio.config.channels import DEFAULT_ACCOUNT, SERVICES, AccountSettings, ServiceSettings, overlay
from clawtrio.config.resolved import Config
from clawtrio.config.schema import BadValue, Builder
from clawtrio.config.tree import dotted
from clawtrio.engine.engine import Engine
from clawtrio.envelope import Inbound, Outgoing, Route, Sender
from clawtrio.errors import ConfigError, InvalidRequest, Unavailable
from clawtrio.nursery import open_plain_nursery

log = logging.getLogger("clawtrio.channels")

A = TypeVar("A", bound=AccountSettings)

STATUS_PATIENCE_S: Final = 1


class Channels:
    """Made by `open_channels`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._kinds: list[type[Channel]] = []
        self._status_on_duty: dict[str, Callable[[str], Awaitable[list[dict[str, Any]]]]] = {}
        self._accounts: dict[str, dict[str, Account]] = {}
        """The first account of a service is its default."""

    def accounts(self, channel: str | None = None) -> list[Account]:
        if channel is None:
            return [account for accounts in self._accounts.values() for account in accounts.values()]
        if (name := channel.strip().lower()) not in self._accounts:
            raise InvalidRequest(f"There is no channel {name[:40]!r}. The channels are: {', '.join(self._accounts)}.")
        return list(self._accounts[name].values())

    def account_for(self, route: Route) -> Account | None:
        accounts = self._accounts.get(route.channel, {})
        return accounts.get(route.account_id.lower()) if route.account_id else next(iter(accounts.values()), None)

    def status(self) -> dict[str, list[dict[str, Any]]]:
        """By service, how each of its accounts is doing."""
        return {name: [account.status() for account in self.accounts(name)] for name in self._accounts}

    async def live_status(self) -> dict[str, list[dict[str, Any]]]:
        """`status`, from the nodes that have the connections. A service that none has is as this node sees it."""
        status = self.status()
        for name in status:
            with suppress(Unavailable), trio.move_on_after(STATUS_PATIENCE_S):
                status[name] = await self._status_on_duty[name](name)
        return status

    async def _status_of(self, name: str) -> list[dict[str, Any]]:
        return self.status().get(name, [])

    async def approve(self, channel: str | None, code: str) -> Request:
        """Let the sender who was given a pairing code write direct messages, as a guest."""
        for account in self.accounts(channel):
            for request in account.pairing.requests:
                if request.code == code.strip().upper():
                    await account.pairing.decide(request.sender, approve=True)
                    return request
        raise InvalidRequest(f"No request has the code {code[:40]!r}. A code lasts an hour.")

    async def revoke(self, channel: str, sender: str) -> None:
        paired = [account for account in self.accounts(channel) if account.id_of(sender) in account.pairing.approved]
        if not paired:
            raise InvalidRequest(f"{sender[:80]!r} is not paired on {channel}.")
        for account in paired:
            await account.pairing.decide(account.id_of(sender), approve=False)

    async def _add(self, kind: type[Channel], service: ServiceSettings) -> None:
        self._kinds.append(kind)
        self._status_on_duty[kind.name] = self._engine.nodes.on_duty(f"channel {kind.name}", "status", self._status_of)
        for account_id, settings in _accounts_of(self._engine.config, service):
            account = Account(self._engine, kind.name, account_id, settings)
            self._accounts.setdefault(kind.name, {})[account_id] = account
            await account.prepare(kind)

    def _rights_now(self, message: Inbound) -> Sender | None:
        account = self.account_for(message.route)
        return account.rights_now(message) if account else None


@asynccontextmanager
async def open_channels(
    engine: Engine, own: Mapping[type[Channel], Mapping[str, Any]] | None = None
) -> AsyncIterator[Channels]:
    """Serve the chat services of the engine's config for the length of an `async with` block, and start the engine.

    `own` adds channels of your own, each with settings in the shape of `channels.<name>`.
    Open the engine with `paused=True`, so that turns from before a restart wait until their senders can be checked.
    """
    channels = await load_channels(engine, own)
    async with connect_channels(engine, channels):
        engine.start()
        yield channels


async def load_channels(engine: Engine, own: Mapping[type[Channel], Mapping[str, Any]] | None = None) -> Channels:
    """The accounts and their pairings. Nothing is connected yet."""
    services = {kind: _checked(kind.name, settings) for kind, settings in (own or {}).items()}
    for name, service in engine.config.chat_services.items():
        if all(kind.name != name for kind in services):
            module = await trio.to_thread.run_sync(import_module, f"clawtrio.channels.{name}")
            services[module.CHANNEL] = service
    channels = Channels(engine)
    for kind, service in services.items():
        await channels._add(kind, service)
    return channels


@asynccontextmanager
async def connect_channels(engine: Engine, channels: Channels) -> AsyncIterator[None]:
    for name in {*SERVICES, *channels._accounts}:
        engine.check_rights(name, channels._rights_now)
    if engine.config.session.dm_scope == "main" or engine.config.session.scope == "global":
        log.warning("session.dmScope or session.scope makes all who are let in share the owner's conversation.")
    async with AsyncExitStack() as stack:
        for kind in channels._kinds:
            service = _Service(engine, channels, kind.name)
            await stack.enter_async_context(engine.nodes.duty(f"channel {kind.name}", service.connected))
            engine.add_channel(kind.name, service.deliver, debounce_ms=kind.debounce_ms)
        if channels._accounts:
            engine.add_tool(message_tool(engine, list(channels._accounts), channels.account_for))
        yield


class _Service:
    """The connections of one service. Among several nodes, the one that has them also sends its replies."""

    def __init__(self, engine: Engine, channels: Channels, name: str) -> None:
        self._engine, self._channels, self._name = engine, channels, name
        self._is_connected = trio.Event()

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        async with open_plain_nursery() as nursery, AsyncExitStack() as accounts:
            self._outbound = Outbound(self._engine, self._account_for, nursery)
            await self._outbound.load()
            nursery.start_soon(self._outbound.sweep)
            for account in self._channels._accounts.get(self._name, {}).values():
                if account.is_started:
                    await accounts.enter_async_context(account.serving())
            self._is_connected.set()
            try:
                with self._engine.listen(self._outbound.hear):
                    yield
            finally:
                self._is_connected = trio.Event()

    async def deliver(self, outgoing: Outgoing) -> None:
        await self._is_connected.wait()
        await self._outbound.deliver(outgoing)

    def _account_for(self, route: Route) -> Account | None:
        return self._channels.account_for(route) if route.channel == self._name else None


def _checked(name: str, given: Mapping[str, Any]) -> ServiceSettings:
    builder = Builder(lambda _, secret: str(secret))
    try:
        settings = builder.build(ServiceSettings, dict(given), ("channels", name))
        for key in builder.unknown:
            raise BadValue(key, "is not a setting of a channel")
    except BadValue as bad:
        raise ConfigError(f"{dotted(bad.key)} {bad}.") from None
    return settings


def _accounts_of(config: Config, service: ServiceSettings) -> Iterator[tuple[str, AccountSettings]]:
    """The default account first. A service's own token is the account `default`, and no other inherits it."""
    service = _without_dm_section(service)
    fields = {name: getattr(service, name) for name in AccountSettings.__struct_fields__}
    shared = overlay(overlay(AccountSettings(), config.channels.defaults), AccountSettings(**fields))
    identity = dict.fromkeys(("bot_token", "token_file", "token", "account", "phone_number_id"))
    if not service.app_secret:  # On WhatsApp, several numbers share one token.
        identity["access_token"] = None
    named = {keys.agent_id(name): _without_dm_section(each) for name, each in (service.accounts or {}).items()}
    if not named or any(fields[name] for name in identity):
        named.setdefault(DEFAULT_ACCOUNT, AccountSettings())
    first = keys.agent_id(service.default_account or DEFAULT_ACCOUNT)
    for account_id in sorted(named, key=lambda name: (name != first, name)):
        base = shared if account_id == DEFAULT_ACCOUNT else structs.replace(shared, **identity)
        if (settings := overlay(base, named[account_id])).enabled is not False:
            yield account_id, settings


def _without_dm_section(settings: A) -> A:
    """`dm.policy` and `dm.allowFrom` are other spellings, and an account's must win over its service's in either."""
    if settings.dm is None:
        return settings
    spelled = AccountSettings(dm_policy=settings.dm.policy, allow_from=settings.dm.allow_from)
    usual = AccountSettings(dm_policy=settings.dm_policy, allow_from=settings.allow_from)
    return overlay(settings, overlay(spelled, usual))
