"""Where stores and transcripts are. Nothing that a row says leads outside its sessions directory."""

from __future__ import annotations

import os
import posixpath
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final
from urllib.parse import quote

from msgspec import Struct

from clawtrio import keys
from clawtrio.config.resolved import Config
from clawtrio.storage.rows import SessionRow

_MAX_NAME_BYTES: Final = 210  # Of 255, which leaves room for the suffix of an archive.
_ABSOLUTE: Final = re.compile(r"/|~|[A-Za-z]:/")


class StorePlace(Struct, frozen=True):
    """One `sessions.json`, and the agents that keep their sessions in it."""

    id: int
    """From its path, which is taken from the state directory so that a copy or a move changes nothing."""
    path: Path
    agents: tuple[str, ...]
    """The default agent is the first, if it is one of them."""


def store_places(config: Config) -> list[StorePlace]:
    sharing: dict[Path, list[str]] = {}
    for agent in sorted(config.agent_ids, key=lambda agent: agent != config.default_agent):
        sharing.setdefault(config.agent(agent).store_path.resolve(), []).append(agent)
    places = []
    for agents in sharing.values():
        path = config.agent(agents[0]).store_path
        name = path.relative_to(config.state_dir) if path.is_relative_to(config.state_dir) else path
        places.append(StorePlace(zlib.crc32(bytes(name)), path, tuple(agents)))
    return places


def session_folders(config: Config) -> dict[Path, str]:
    """Those that exist, each with the first agent that uses it, and none that lies inside another."""
    folders = {agent.sessions_dir.resolve(): agent.id for agent in reversed([*config.agents_by_id.values()])}
    return {each: agent for each, agent in folders.items() if each.is_dir() and folders.keys().isdisjoint(each.parents)}


def signature_of(path: Path) -> str | None:
    """Changes when the file does, and not when it is renamed. None if there is no file."""
    try:
        found = path.stat()
    except FileNotFoundError:
        return None
    return f"{found.st_ino}:{found.st_size}:{found.st_mtime_ns}"


def new_transcript_name(key: str, session_id: str) -> str:
    thread = keys.thread_of(key)
    topic = "-topic-" + quote(thread, safe="!*'()") if thread else ""
    return f"{session_id}{topic}"[: _MAX_NAME_BYTES - len(".jsonl")] + ".jsonl"


def transcript_name(folder: Path, stored: Mapping[str, Any]) -> str:
    """The transcript's path below `folder`, from the row alone."""
    name = stored.get("sessionFile")
    if isinstance(name, str) and "\0" not in name:
        name = posixpath.normpath(name.strip().replace("\\", "/")).removeprefix(f"{folder}/")
        if _ABSOLUTE.match(name):
            name = posixpath.basename(name)  # A copy of a state directory must not write to its original.
        if name.endswith(".jsonl") and not name.startswith("../") and len(name.encode()) <= _MAX_NAME_BYTES:
            return name
    return f"{stored['sessionId']}.jsonl"


def locate(folder: Path, row: SessionRow) -> Path | None:
    """The real path of a row's transcript, which need not exist. None if a link or a folder is in the way."""
    root = Path(os.path.realpath(folder))
    for name in (transcript_name(folder, row.stored), f"{row.session_id}.jsonl"):
        path = Path(os.path.realpath(folder / name))
        is_free = not os.path.lexists(path) and (path.parent == root or path.parent.is_dir())
        if path.is_relative_to(root) and path.suffix == ".jsonl" and (is_free or path.is_file()):
            return path
    return None
