"""Sessions, for commands that only read. Those in files need no gateway."""

from __future__ import annotations

import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final, Protocol

from clawtrio import keys
from clawtrio.cli.options import session_key
from clawtrio.cli.output import ago, print_table
from clawtrio.config.resolved import Config
from clawtrio.errors import InvalidRequest, ModelError
from clawtrio.providers.api import Model
from clawtrio.providers.directory import Directory
from clawtrio.storage.local import offline
from clawtrio.storage.local.paths import transcript_name
from clawtrio.storage.rows import RowPage, RowQuery, SessionRow

if TYPE_CHECKING:
    from clawtrio.storage.local.usage import Progress
    from clawtrio.transcript.tally import Cells

_LISTED_FIELDS: Final = (
    *("sessionId", "sessionStartedAt", "lastInteractionAt", "label", "status", "systemSent", "abortedLastRun"),
    *("thinkingLevel", "verboseLevel", "reasoningLevel", "elevatedLevel", "responseUsage", "groupActivation"),
    *("inputTokens", "outputTokens", "totalTokensFresh", "model", "modelProvider", "providerOverride"),
    *("modelOverride", "contextTokens", "compactionCount", "spawnedBy", "parentSessionKey"),
)


class Reader(Protocol):
    def read_only_rows(self, config: Config, query: RowQuery) -> RowPage: ...
    def read_only_row(self, config: Config, key: str) -> SessionRow | None: ...
    def transcript_path(self, config: Config, row: SessionRow) -> Path | None: ...
    def transcripts_of(self, config: Config, row: SessionRow) -> dict[str, str]: ...
    def transcripts(self, config: Config) -> dict[str, str]: ...
    def usage_by_file(self, config: Config, on_progress: Progress) -> dict[str, Cells]: ...
    def busy_sessions(self, config: Config) -> list[str]: ...


def reader(config: Config) -> Reader:
    """Of the state directory's files, or of the database."""
    if not config.own.database.url:
        return offline
    from clawtrio.storage.postgres import offline as database

    return database


def latest_rows(
    config: Config,
    limit: int | None,
    agent_id: str | None = None,
    search: str | None = None,
    minutes: int | None = None,
) -> RowPage:
    since = int((time.time() - minutes * 60) * 1000) if minutes else None
    return reader(config).read_only_rows(config, RowQuery(agent_id, search, since, limit=limit))


def existing_row(config: Config, written: str) -> SessionRow:
    if row := reader(config).read_only_row(config, key := session_key(config, written)):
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
