"""Sessions, for commands that only read. Those in files need no gateway."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Final

from clawtrio import keys
from clawtrio.cli.options import session_key
from clawtrio.cli.output import ago, print_table
from clawtrio.config.resolved import Config
from clawtrio.errors import InvalidRequest, ModelError
from clawtrio.providers.api import Model
from clawtrio.providers.directory import Directory
from clawtrio.storage.local.offline import read_only_row, read_only_rows
from clawtrio.storage.local.paths import transcript_name
from clawtrio.storage.rows import RowPage, RowQuery, SessionRow

_LISTED_FIELDS: Final = (
    *("sessionId", "sessionStartedAt", "lastInteractionAt", "label", "status", "systemSent", "abortedLastRun"),
    *("thinkingLevel", "verboseLevel", "reasoningLevel", "elevatedLevel", "responseUsage", "groupActivation"),
    *("inputTokens", "outputTokens", "totalTokensFresh", "model", "modelProvider", "providerOverride"),
    *("modelOverride", "contextTokens", "compactionCount", "spawnedBy", "parentSessionKey"),
)
_TRANSCRIPT_NAME: Final = re.compile(r"(?:\d{4}-[\dTZ-]+_)?(.+?)(?:-topic-.*)?\.jsonl.*")


def latest_rows(
    config: Config,
    limit: int | None,
    agent_id: str | None = None,
    search: str | None = None,
    minutes: int | None = None,
) -> RowPage:
    since = int((time.time() - minutes * 60) * 1000) if minutes else None
    query = RowQuery(agent_id, search, since, limit=limit)
    if config.own.database.url:
        from clawtrio.storage.postgres.offline import read_rows

        return read_rows(config, query)
    return read_only_rows(config, query)


def existing_row(config: Config, written: str) -> SessionRow:
    key = session_key(config, written)
    if config.own.database.url:
        from clawtrio.storage.postgres.offline import read_row

        row = read_row(config, key)
    else:
        row = read_only_row(config, key)
    if row:
        return row
    raise InvalidRequest(f"There is no session {key}. `clawtrio sessions` lists them.")


def default_model(config: Config, agent_id: str) -> Model | None:
    try:
        return Directory(config, {}).chain(config.agent(agent_id), None)[0]
    except ModelError:
        return None


def row_views(config: Config, rows: Iterable[SessionRow]) -> list[dict[str, Any]]:
    """In the shape of `openclaw sessions --json`."""
    models, now = {agent: default_model(config, agent) for agent in config.agent_ids}, int(time.time() * 1000)

    def view(row: SessionRow) -> dict[str, Any]:
        agent = config.agent(keys.agent_of(row.key, config.default_agent))
        model, is_direct = models[agent.id], keys.chat_type(row.key) == "direct"
        file = f"{agent.sessions_dir}/{transcript_name(agent.sessions_dir, row.stored)}"
        is_cron = keys.name_of(row.key).startswith("cron:")
        return {
            "key": row.key,
            "updatedAt": row.updated_at,
            "ageMs": max(now - row.updated_at, 0),
            "model": model and model.id,
            "modelProvider": model and model.provider,
            "totalTokensFresh": "totalTokens" in row.stored,
            **{name: row.stored[name] for name in _LISTED_FIELDS if name in row.stored},
            "totalTokens": row.total_tokens if "totalTokens" in row.stored else None,
            "contextTokens": row.context_tokens or (model and model.context_window),
            "sessionFile": None if config.own.database.url else file,
            "agentId": agent.id,
            "kind": row.key if ":" not in row.key else "cron" if is_cron else "direct" if is_direct else "group",
        }

    return list(map(view, rows))


def print_sessions(views: Iterable[dict[str, Any]]) -> None:
    def cells(view: dict[str, Any]) -> list[object]:
        used, window = view["totalTokens"], view["contextTokens"]
        share = f"{used / window:.0%}" if used and window else None
        model = view.get("modelOverride") or view["model"]
        return [view["key"], ago(view["updatedAt"]), model, used, share, view.get("label")]

    print_table(["Session", ">Updated", "Model", ">Context", ">Full", "Label"], map(cells, views))


def session_folders(config: Config) -> list[Path]:
    """Those that exist, each once, and none that lies inside another."""
    if config.own.database.url:
        from clawtrio.storage.postgres.offline import copy_of_all

        return [copy_of_all(config)]
    folders = dict.fromkeys(agent.sessions_dir.resolve() for agent in config.agents_by_id.values())
    return [folder for folder in folders if folder.is_dir() and folders.keys().isdisjoint(folder.parents)]


class Owners:
    """Which session a transcript or an archive belongs to."""

    def __init__(self, config: Config) -> None:
        self._keys: dict[str, str] = {}
        for row in reversed(latest_rows(config, None).rows):
            family = row.stored.get("usageFamilySessionIds")
            names = [row.session_id, *(family if isinstance(family, list) else ())]
            names += [row.session_file.rpartition("/")[2]] if row.session_file else []
            self._keys |= dict.fromkeys(map(str, names), row.key)

    def of(self, name: str) -> str:
        """The session's key, or the file's name if no session has it any more."""
        found = _TRANSCRIPT_NAME.fullmatch(name)
        return self._keys.get(name) or self._keys.get(found[1] if found else name, name)
