"""Keeps each agent's system prompts in step with the files in its workspace."""

from __future__ import annotations

import logging
import math
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final

import trio
from msgspec import Struct

from clawtrio.config.resolved import Agent
from clawtrio.context.prompt import (
    BOOTSTRAP_FILES,
    STARTER_AGENTS_FILE,
    Audience,
    audience,
    parse_skill,
    system_prompt,
)

MAX_FILE_BYTES: Final = 2**20
MAX_SKILLS: Final = 150
_USUAL_NAMES: Final = {name.lower(): name for name in BOOTSTRAP_FILES}

log = logging.getLogger(__name__)


class _File(Struct, frozen=True):
    version: tuple[int, ...]
    text: str


class _Workspace(Struct, frozen=True):
    agent: Agent
    files: dict[str, _File]
    """Bootstrap files by their usual names, and skills by their paths."""
    prompts: dict[tuple[Audience, int], str] = {}


class SystemPrompts:
    def __init__(self) -> None:
        self._workspaces: dict[str, _Workspace] = {}
        self._looked_s: dict[str, float] = {}

    async def look(self, agent: Agent) -> None:
        """Read what has changed in the workspace, creating it if there is none."""
        known, began_s = self._workspaces.get(agent.id), trio.current_time()
        files = await trio.to_thread.run_sync(_scan, agent, known.files if known else {})
        if known is None or known.agent is not agent or known.files != files:
            known = _Workspace(agent, files)
        self._workspaces[agent.id], self._looked_s[agent.id] = known, began_s

    async def get(self, agent: Agent, session_key: str, owner: bool, window: int, since_s: float = math.inf) -> str:
        """The prompt for a turn. A `look` that began after `since_s` will do, and otherwise there is a new one."""
        if self._looked_s.get(agent.id, -math.inf) <= since_s:
            await self.look(agent)
        known, reader = self._workspaces[agent.id], audience(session_key, owner)
        if (reader, window) not in known.prompts:
            texts = {name: file.text for name, file in known.files.items()}
            skills = [parse_skill(name, text) for name, text in texts.items() if "/" in name and text]
            known.prompts[reader, window] = system_prompt(agent, reader, texts, list(filter(None, skills)), window)
        return known.prompts[reader, window]


def _scan(agent: Agent, known: dict[str, _File]) -> dict[str, _File]:
    """The files as they are now. Only those that changed are read. A fault here must not cost the turn."""
    files = {}
    try:
        if not agent.workspace.is_dir():
            _create(agent)
        for name, entry in _candidates(agent.workspace):
            with suppress(OSError):  # A broken link, or a file that has just gone.
                status = entry.stat()
                version = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
                if name in known and known[name].version == version:
                    files[name] = known[name]
                elif stat.S_ISREG(status.st_mode):
                    files[name] = _File(version, _read(Path(entry), agent.workspace))
    except OSError as error:
        log.warning("The workspace %s cannot be used: %s", agent.workspace, error.strerror)
    return files


def _create(agent: Agent) -> None:
    agent.workspace.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not agent.skip_bootstrap and agent.workspace_access == "rw":
        starter = agent.workspace / "AGENTS.md"
        starter.touch(mode=0o600)
        starter.write_text(STARTER_AGENTS_FILE, encoding="utf-8")


def _candidates(workspace: Path) -> Iterator[tuple[str, os.DirEntry[str]]]:
    # Of two spellings of a name, the one in capitals comes last and so wins.
    for entry in reversed(_entries(workspace, {*_USUAL_NAMES, "skills"})):
        if usual := _USUAL_NAMES.get(entry.name.lower()):
            yield usual, entry
            continue
        for folder in _entries(entry)[:MAX_SKILLS]:
            for skill in _entries(folder, {"skill.md"})[:1]:
                if (path := f"{entry.name}/{folder.name}/{skill.name}").isprintable():
                    yield path, skill


def _entries(folder: os.PathLike[str], names: set[str] | None = None) -> list[os.DirEntry[str]]:
    """What a folder holds, in order: everything, or what has one of the names in any case."""
    try:
        with os.scandir(folder) as entries:
            found = [entry for entry in entries if names is None or entry.name.lower() in names]
    except OSError:
        return []
    return sorted(found, key=lambda entry: entry.name)


def _read(path: Path, workspace: Path) -> str:
    real = path.resolve()
    if not real.is_relative_to(workspace.resolve()):
        log.warning("%s is left out of the prompt: it links to a place outside the workspace.", path)
        return ""
    try:
        with real.open("rb") as file:
            data = file.read(MAX_FILE_BYTES // 2)
            # Only the two ends of a long file reach the prompt.
            file.seek(max(len(data), file.seek(0, os.SEEK_END) - MAX_FILE_BYTES // 2))
            data += file.read(MAX_FILE_BYTES // 2)
    except OSError as error:
        log.warning("%s is left out of the prompt: %s", path, error.strerror)
        return ""
    return data.decode("utf-8-sig", "replace").replace("\r\n", "\n").replace("\r", "\n")
