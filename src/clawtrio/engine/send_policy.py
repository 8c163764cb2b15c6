"""Whether a session's replies may go out to its chat."""

from __future__ import annotations

from clawtrio.config.sessions import SendPolicy, SendRule
from clawtrio.keys import chat_type, name_of
from clawtrio.storage.rows import SessionRow


def may_send(policy: SendPolicy, session_key: str, channel: str, row: SessionRow | None) -> bool:
    """The session's own choice, then any rule that denies, then any that allows, then the default."""
    if row and row.send_policy:
        return row.send_policy.lower() != "deny"
    actions = {rule.action for rule in policy.rules if _applies(rule, session_key.lower(), channel)}
    return "deny" not in actions if actions else policy.default != "deny"


def _applies(rule: SendRule, key: str, channel: str) -> bool:
    match = rule.match
    prefix = (match.key_prefix or "").lower()
    return (
        (match.channel or channel).lower() == channel.lower()
        and {"dm": "direct", "room": "channel"}.get(match.chat_type or "", match.chat_type) in (None, chat_type(key))
        and key.startswith((match.raw_key_prefix or "").lower())
        and (key.startswith(prefix) or name_of(key).startswith(prefix))
    )
