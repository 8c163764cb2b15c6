"""Where the answer of a background turn goes."""

from __future__ import annotations

from msgspec import structs

from clawtrio import keys
from clawtrio.config.resolved import Config
from clawtrio.engine.engine import Engine
from clawtrio.envelope import Record, Route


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


async def route_to(engine: Engine, target: Target, home_key: str) -> Route:
    """The route for work done on behalf of the session `home_key`, whose send policy applies to it."""
    row = await engine.sessions.get(home_key)
    stored = row.stored if row else {}
    last_channel = _text(stored.get("lastChannel"))
    channel, to = (target.channel or "last").strip().lower(), _text(target.to)
    if channel == "last":
        prefix, colon, _ = (to or "").partition(":")
        is_channel = colon and prefix.lower() in engine.delivery.channels
        channel = prefix.lower() if is_channel else last_channel or "webchat"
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
