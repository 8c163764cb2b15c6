"""The secrets that are not in the config: the token that the gateway made up, and auth profiles. It all blocks.

Unlike a provider, which wants the keys that it can use, this takes every one: expired, superseded or for OAuth.
"""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Final

import msgspec

from clawtrio.config.resolved import Config
from clawtrio.config.secrets import MIN_SECRET_CHARS

_FILE, _DATABASE = "auth-profiles.json", "openclaw-agent.sqlite"
_FIELDS: Final = ("key", "apiKey", "token", "access", "refresh", "idToken")


class _Store(msgspec.Struct):
    profiles: dict[str, Any] = {}


def versions(config: Config) -> dict[Path, tuple[int, int]]:
    """Changes when any of the files does."""
    names, found = (_FILE, _DATABASE, f"{_DATABASE}-wal"), {}
    stores = (agent.agent_dir / name for agent in config.agents_by_id.values() for name in names)
    for path in (config.own_dir / "token", *stores):
        with suppress(OSError):
            status = path.stat()
            found[path] = (status.st_size, status.st_mtime_ns)
    return found


def read_secrets(config: Config) -> set[str]:
    found: list[Any] = []
    with suppress(OSError):
        found.append((config.own_dir / "token").read_text("utf-8-sig", "replace"))
    for agent in config.agents_by_id.values():
        for profile in _profiles(agent.agent_dir):
            references = (profile.get(name) for name in ("keyRef", "tokenRef"))
            found += (config.environ.get(str(each.get("id"))) for each in references if isinstance(each, dict))
            found += map(profile.get, _FIELDS)
    return {each.strip() for each in found if isinstance(each, str) and len(each.strip()) >= MIN_SECRET_CHARS}


def _profiles(folder: Path) -> Iterator[dict[str, Any]]:
    stores = []
    with suppress(OSError):
        stores.append((folder / _FILE).read_text("utf-8-sig", "replace"))
    address = f"{(folder / _DATABASE).absolute().as_uri()}?mode=ro"
    with suppress(sqlite3.Error), closing(sqlite3.connect(address, uri=True, timeout=1)) as database:
        stores += (str(text) for (text,) in database.execute("SELECT store_json FROM auth_profile_store"))
    for text in stores:
        with suppress(msgspec.DecodeError):
            profiles = msgspec.json.decode(text, type=_Store).profiles.values()
            yield from (profile for profile in profiles if isinstance(profile, dict))
