"""Where the answer of a background turn goes."""

from __future__ import annotations

from msgspec import structs

from clawtrio import keys
from clawtrio.config.channels import SERVICES
from clawtrio.config.resolved import Config
from clawtrio.engine.engine import Engine
from clawtrio.envelope import Record, Route
from clawtrio.errors import InvalidRequest


class Target(Record, frozen=True, kw_only=True):
    """A chat, as a job, a webhook or the config names it. What is left out is taken from a session's last chat."""

    channel: str | None = None
    to: str | int | None = None
    account_id: str | None = None
    thread_id: str | int | None = None


def home_session(config: Config, agent_id: str, name: str | None = None) -> str:
    """The stored key of one of an agent's sessions, which is its main one by default."""
    key = keys.canonical_key(name or "", agent_id)
    return "global" if config.session.scope == "global" and key == keys.main_key(config.default_agent) else key


def named_channel(engine: Engine, target: Target) -> str | None:
    """The chat service that a target names, by `channel` or as in `to: "telegram:123"`."""
    channel = (target.channel or "").strip().lower()
    if channel not in ("", "last"):
        return None if channel == "webchat" else channel
    prefix, colon, _ = (_text(target.to) or "").lower().partition(":")
    return prefix if colon and (prefix in SERVICES or prefix in engine.delivery.channels) else None


def is_served(engine: Engine, channel: str) -> bool:
    """The config counts too, since a command that changes a job connects no service."""
    return channel in engine.delivery.channels or channel in engine.config.chat_services


def check_channel(engine: Engine, target: Target) -> None:
    if (channel := named_channel(engine, target)) and not is_served(engine, channel):
        served = ", ".join(sorted({*engine.delivery.channels, *engine.config.chat_services})) or "none"
        raise InvalidRequest(f"The channel {channel[:60]!r} is not configured. Those that are: {served}.")


async def route_to(engine: Engine, target: Target, home_key: str) -> Route:
    """The route for work done on behalf of the session `home_key`, whose send policy applies to it."""
    row = await engine.sessions.get(home_key)
    stored = row.stored if row else {}
    last_channel = _text(stored.get("lastChannel"))
    is_web = (target.channel or "").strip().lower() == "webchat"
    channel, to = (
        named_channel(engine, target) or ("webchat" if is_web else last_channel or "webchat"),
        _text(target.to),
    )
    if to:
        route = Route(channel=channel, to=to, account_id=target.account_id, thread_id=_text(target.thread_id))
    elif channel == last_channel:
        to, account, thread = (_text(stored.get(name)) for name in ("lastTo", "lastAccountId", "lastThreadId"))
        route = Route(channel=channel, to=to, account_id=account, thread_id=thread)
    else:
        route = Route(channel=channel)
    if channel == "webchat" or not route.to:
        return Route()
    route = structs.replace(route, to=route.to.removeprefix(f"{channel}:"))
    return route if await engine.delivery.permits(home_key, route) else Route()


def _text(value: object) -> str | None:
    return str(value).strip() or None if isinstance(value, str | int) else None
