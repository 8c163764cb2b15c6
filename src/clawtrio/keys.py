"""Session keys: `agent:<agentId>:<rest>`, in the form that OpenClaw stores them."""

from __future__ import annotations

import re
from typing import Final, Literal

from clawtrio.errors import InvalidRequest

ChatKind = Literal["direct", "group", "thread"]

DEFAULT_AGENT: Final = "main"
MAX_KEY_CHARS: Final = 512
_UNPREFIXED: Final = ("global", "unknown")
# Signal group ids and Matrix room ids are case-sensitive.
_BEFORE_EXACT_ID: Final = re.compile(r"(?:^|:)(?:signal:group|matrix:channel|matrix:group):", re.IGNORECASE)
_THREAD: Final = re.compile(r".*:(?:thread|topic):(.+)")


def agent_id(name: str) -> str:
    """The id under which an agent is stored. It is always safe as a folder name."""
    name = name.strip().lower()
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", name):
        return name
    return re.sub(r"[^a-z0-9_-]+", "-", name).strip("-")[:64] or DEFAULT_AGENT


def main_key(agent: str) -> str:
    return f"agent:{agent}:main"


def canonical_key(key: str, default_agent: str = DEFAULT_AGENT) -> str:
    """The stored form of a key as people write it: `Other` is `agent:main:other`, and nothing is the main session."""
    if not isinstance(key, str) or len(key := key.strip()) > MAX_KEY_CHARS or not key.isprintable():
        raise InvalidRequest(f"A session key is printable text of at most {MAX_KEY_CHARS} characters.")
    exact_from = found.end() if (found := _BEFORE_EXACT_ID.search(key)) else len(key)
    key = key[:exact_from].lower() + key[exact_from:]
    if key in _UNPREFIXED:
        return key
    if not key.startswith("agent:"):
        return f"agent:{default_agent}:{key or 'main'}"
    agent, _, rest = key.removeprefix("agent:").partition(":")
    if not agent or not rest:
        raise InvalidRequest(f"The session key {key!r} is not of the form agent:<agentId>:<name>.")
    return f"agent:{agent_id(agent)}:{rest}"


def agent_of(key: str, default_agent: str = DEFAULT_AGENT) -> str:
    """The agent that a canonical key belongs to."""
    return key.split(":", 2)[1] if key.startswith("agent:") else default_agent


def name_of(key: str) -> str:
    """A canonical key without its agent: `main`, `cron:nightly`."""
    return key.split(":", 2)[-1]


def is_common(key: str) -> bool:
    """Whether a session is the owner's own, to which other people's direct messages can be routed too."""
    return name_of(key).partition(":")[0] in ("main", "global")


def thread_of(key: str) -> str | None:
    """The id of the thread or Telegram topic that a key names."""
    return found[1] if (found := _THREAD.fullmatch(key)) else None


def chat_kind(key: str) -> ChatKind:
    """The type of a session in `session.resetByType`."""
    return "thread" if thread_of(key) else "direct" if chat_type(key) == "direct" else "group"


def chat_type(key: str) -> Literal["direct", "group", "channel"]:
    """The row's `chatType`. A thread has the type of the chat that it is in."""
    name = f":{name_of(key)}"
    return "group" if ":group:" in name else "channel" if ":channel:" in name or ":room:" in name else "direct"
