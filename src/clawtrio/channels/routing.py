"""Which agent and session a message belongs to, and what that session is called. No I/O."""

from __future__ import annotations

from typing import Any

from clawtrio import keys
from clawtrio.channels.api import Incoming
from clawtrio.config.channels import Binding, DmScope
from clawtrio.config.resolved import Config
from clawtrio.envelope import Route
from clawtrio.storage.rows import SessionRow


def session_key(
    config: Config,
    route: Route,
    message: Incoming,
    *,
    owner: bool,
    agent_id: str | None = None,
    thread_word: str = "thread",
) -> str:
    """`agent_id` is the choice of a room's own rules, which wins over the bindings."""
    ranked = [(tier, at) for at, binding in enumerate(config.bindings) if (tier := _tier(binding, route, message))]
    binding = config.bindings[min(ranked)[1]] if ranked else None
    agent = keys.agent_id(agent_id or (binding.agent_id if binding else config.default_agent))
    if config.session.scope == "global" and agent == config.default_agent:
        return "global"
    if message.kind == "direct":
        chosen = (binding and binding.session.dm_scope) or config.session.dm_scope
        name = _direct_name(config, route, message, chosen or ("main" if owner else "per-channel-peer"))
        thread_word = "thread"
    else:
        name = f"{route.channel}:{message.kind}:{message.chat}"
    thread = f":{thread_word}:{message.thread}" if message.thread else ""
    return keys.canonical_key(f"agent:{agent}:{name}{thread}")


def changed_labels(key: str, row: SessionRow | None, route: Route, message: Incoming) -> dict[str, Any]:
    stored = row.stored if row else {}
    origin = {
        "label": message.sender_name if message.kind == "direct" else message.title,
        "provider": route.channel,
        "surface": route.channel,
        "chatType": message.kind,
        "from": f"{route.channel}:{message.sender if message.kind == 'direct' else message.chat}",
        "to": route.to,
        "accountId": route.account_id,
        "threadId": route.thread_id,
    }
    labels: dict[str, Any] = {"origin": {name: value for name, value in origin.items() if value}}
    if not keys.is_common(key):
        labels |= {"chatType": message.kind, "channel": route.channel}
        if message.kind != "direct":
            labels |= {"groupId": message.chat, "subject": message.title, "space": message.space}
        if message.kind == "channel" and message.title:
            labels["groupChannel"] = f"#{message.title}"
        before = stored.get("origin")
        # A name that a person gave the session stays.
        if stored.get("displayName") in (None, before.get("label") if isinstance(before, dict) else None):
            labels["displayName"] = origin["label"]
    return {name: value for name, value in labels.items() if value and stored.get(name) != value}


def _direct_name(config: Config, route: Route, message: Incoming, scope: DmScope) -> str:
    ids = [name.lower() for name in (message.sender, *message.aliases)]
    spellings = {*ids, *(f"{route.channel}:{name}" for name in ids)}
    links = config.session.identity_links.items()
    linked = (name for name, entries in links if any(entry.strip().lower() in spellings for entry in entries))
    peer = next(linked, message.sender)
    return {
        "main": "main",
        "per-peer": f"direct:{peer}",
        "per-channel-peer": f"{route.channel}:direct:{peer}",
        "per-account-channel-peer": f"{route.channel}:{route.account_id}:direct:{peer}",
    }[scope]


def _tier(binding: Binding, route: Route, message: Incoming) -> int | None:
    """How closely a binding fits, from 1 for the closest. None if it does not apply."""
    match = binding.match
    account, space = match.account_id.strip().lower(), match.guild_id or match.team_id
    if (
        binding.type != "route"
        or match.channel.strip().lower() != route.channel
        or account not in ("*", route.account_id)
        or (space and space.lower() != (message.space or "").lower())
        or (match.roles and set(match.roles).isdisjoint(message.roles))
    ):
        return None
    if match.peer is None:
        return 4 if match.roles else 5 if space else 7 if account == "*" else 6
    if (match.peer.kind in ("direct", "dm")) != (message.kind == "direct"):
        return None
    chat = message.sender if message.kind == "direct" else message.chat
    tiers = {"*": 3, chat.lower(): 2}
    if thread := message.thread:
        tiers |= {f"{chat}:topic:{thread}".lower(): 1, **({thread.lower(): 1} if message.kind == "channel" else {})}
    return tiers.get(match.peer.id.strip().lower())
