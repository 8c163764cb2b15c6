"""Settings that clawtrio does not serve, and that take more than being listed. Those of tools are in `policy.py`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Final

from clawtrio.config.channels import SERVICES
from clawtrio.config.settings import Settings
from clawtrio.config.tree import Key, Table, dotted, table_at

# The loader acts on these itself, or they are OpenClaw's notes to itself.
_NOT_SETTINGS: Final = ("$schema", "env", "secrets", "proxy", "meta", "wizard", "clawtrio", "compaction")
_BUILT_IN_PLUGINS: Final = (*SERVICES, "memory-core", "codex")
_CHAT_RESTRICTIONS: Final = ("dmPolicy", "allowFrom", "tools", "toolsBySender", "requireTopic", "skills")


def unserved_keys(root: Table, settings: Settings, unknown: Mapping[Key, Any]) -> dict[Key, Any]:
    """The keys without a field, and those whose field holds a wish that nothing fulfils."""
    plugins = settings.plugins
    missing = {name: entry for name, entry in plugins.entries.items() if name.lower() not in _BUILT_IN_PLUGINS}
    found = {
        key: value
        for key, value in unknown.items()
        if dotted(key) not in _NOT_SETTINGS
        and key[-1] != "modelPolicy"
        and not (key[:2] == ("plugins", "entries") and key[2] in missing)
    }
    found |= {("plugins", "entries", name): entry for name, entry in missing.items() if entry.enabled}
    for slot, name in plugins.slots.items():
        if name not in ("none", "legacy", *_BUILT_IN_PLUGINS):
            found["plugins", "slots", slot] = name
    if table_at(root, "env", "shellEnv").get("enabled"):
        found["env", "shellEnv"] = True
    return found


def close_direct_chats(root: Table) -> Iterator[str]:
    """Rules for one person's chat cannot be applied, so a restriction among them closes all. Yields the warnings."""
    for name in SERVICES:
        service = table_at(root, "channels", name)
        accounts = {
            f"{name}.accounts.{each}": table_at(service, "accounts", each) for each in table_at(service, "accounts")
        }
        for place, account in {name: service, **accounts}.items():
            if any(map(_restricts, table_at(account, "direct").values())):
                for closed in (account, *(accounts.values() if account is service else ())):
                    closed.put("dmPolicy", "disabled", account.sources["direct"])
                yield f"channels.{place}.direct is not served and restricts a chat, so direct messages are off there."


def proxy_warnings(unserved: Mapping[Key, Any]) -> Iterator[str]:
    for key, value in unserved.items():
        if value and (key[-1] == "proxy" or (key[-1] == "request" and table_at(value, "proxy"))):
            yield f"The proxy in {dotted(key)} is not used. HTTPS_PROXY names one for all requests."


def _restricts(rules: Any) -> bool:
    return isinstance(rules, Table) and (
        rules.get("enabled") is False
        or any(name in rules for name in _CHAT_RESTRICTIONS)
        or any(map(_restricts, table_at(rules, "topics").values()))
    )
