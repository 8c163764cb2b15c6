"""A whole state directory. The new one is made under another name, and appears complete or not at all."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Final

from clawtrio import keys
from clawtrio.config.files import Reader
from clawtrio.errors import InvalidRequest
from clawtrio.jsontext import decode_json
from clawtrio.storage.importing.database import Database, open_copy
from clawtrio.storage.importing.sessions import Report, import_sessions, write_json
from clawtrio.storage.local import disk

AGENT_DATABASE: Final = "openclaw-agent.sqlite"
ORIGINAL_CONFIG: Final = "openclaw.json.before-import"
_NOT_COPIED: Final = ("cache", "tmp", "logs", "state")

Progress = Callable[[str, int, int], None]
"""Is told what is being done, and how much of how much."""


def import_state(source: Path, target: Path, on_progress: Progress) -> Report:
    """`source` is only read. `target` must not exist, or be empty."""
    source, target = source.absolute(), target.absolute()
    if not source.is_dir():
        raise InvalidRequest(f"There is no directory {source}.")
    if target.resolve().is_relative_to(source.resolve()):
        raise InvalidRequest(f"The new directory must be outside {source}, which is left as it is.")
    if target.exists() and any(target.iterdir()):
        raise InvalidRequest(f"{target} is not empty. Name a new directory.")
    config = Reader([source, (source / "openclaw.json").resolve().parent]).read(source / "openclaw.json")
    if not (databases := _agent_databases(source, config)):
        raise _nothing_to_import(source)
    disk.make_folder(target.parent)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.resolve().parent) as scratch:
        draft, report = Path(scratch, "state"), Report()
        _copy_files(source, draft, on_progress)
        converted = [
            _import_agent(agent, path, source, draft, report, on_progress) for agent, path in databases.items()
        ]
        if not any(converted):
            raise _nothing_to_import(source)
        if (shared := source / "state/openclaw.sqlite").exists():
            with open_copy(shared, draft.parent) as db:
                _import_shared(db, draft, _default_agent(config), report)
        _write_config(config, source, draft, target, report)
        disk.put_in_place(draft, target.resolve())
    return report


def _nothing_to_import(source: Path) -> InvalidRequest:
    return InvalidRequest(f"{source} has no sessions of OpenClaw 2026.9. An older directory is used as it is.")


def _agents(config: dict[str, Any]) -> list[dict[str, Any]]:
    """2026.9 keeps them by id in `entries`, and earlier versions in `list`."""
    agents = config.get("agents", {})
    return [{**entry, "id": name} for name, entry in agents.get("entries", {}).items()] or agents.get("list", [])


def _default_agent(config: dict[str, Any]) -> str:
    ranked = sorted(_agents(config), key=lambda agent: (not agent.get("default"), agent.get("id") != "main"))
    return keys.agent_id(ranked[0].get("id", "") if ranked else "")


def _agent_databases(source: Path, config: dict[str, Any]) -> dict[str, Path]:
    found = {path.parent.parent.name: path for path in sorted(source.glob(f"agents/*/agent/{AGENT_DATABASE}"))}
    for agent in _agents(config):
        if "agentDir" in agent and (path := source / Path(agent["agentDir"]).expanduser() / AGENT_DATABASE).exists():
            found[keys.agent_id(agent.get("id", ""))] = path
    return found


def _copy_files(source: Path, draft: Path, on_progress: Progress) -> None:
    def left_out(folder: str, names: list[str]) -> list[str]:
        def is_converted(name: str) -> bool:
            in_sessions = Path(folder).name == "sessions" and Path(folder).is_relative_to(source / "agents")
            return name.startswith(AGENT_DATABASE) or (in_sessions and (name == "cold" or name.endswith(".zst")))

        return [name for name in names if is_converted(name) or _is_special(Path(folder, name))]

    disk.make_folder(draft)
    entries = [entry for entry in source.iterdir() if entry.name not in _NOT_COPIED]
    for done, entry in enumerate(entries):
        on_progress("Copying files", done, len(entries))
        if entry.is_dir():
            # The import writes under `agents`, and a link there could lead back into the source.
            keeps_links = entry.name != "agents"
            shutil.copytree(entry, draft / entry.name, keeps_links, left_out, ignore_dangling_symlinks=True)
        elif entry.is_file():
            shutil.copy2(entry, draft / entry.name)


def _is_special(path: Path) -> bool:
    return not (path.is_file() or path.is_dir() or path.is_symlink())


def _import_agent(agent: str, path: Path, source: Path, draft: Path, report: Report, on_progress: Progress) -> bool:
    """False for an agent that is still in the older layout."""
    home = Path("agents", agent)
    with open_copy(path, draft.parent) as db:
        for row in db.rows("auth_profile_store", "WHERE store_key = 'primary'"):
            write_json(draft / home / "agent/auth-profiles.json", decode_json(row["store_json"]))
        if "session_nodes" not in db.tables:
            return False
        progress = partial(on_progress, f"Sessions of {agent}")
        import_sessions(db, source / home / "sessions", draft / home / "sessions", report, progress)
    return True


def _import_shared(db: Database, draft: Path, default_agent: str, report: Report) -> None:
    for row in db.rows("config_machine_state", "WHERE state_key = 'authProfiles.store'"):
        path, shared = draft / "agents" / default_agent / "agent/auth-profiles.json", decode_json(row["value_json"])
        own = decode_json(path.read_bytes()).get("profiles", {}) if path.exists() else {}
        write_json(path, {**shared, "profiles": shared.get("profiles", {}) | own})

    # A job with a declaration is OpenClaw's own housekeeping.
    rows = [row for row in db.rows("cron_jobs", "ORDER BY sort_order") if not row.get("declaration_key")]
    if jobs := [{**decode_json(row["job_json"]), "state": decode_json(row["state_json"])} for row in rows]:
        write_json(draft / "cron/jobs.json", {"version": 1, "jobs": jobs})
    report.cron_jobs = len(jobs)

    allowed = defaultdict(list)
    for row in db.rows("channel_pairing_allow_entries", "ORDER BY sort_order"):
        allowed[re.sub(r"[^\w.-]", "_", f"{row['channel_key']}-{row['account_id']}")].append(row["entry"])
    for name, senders in allowed.items():
        write_json(draft / f"credentials/{name}-allowFrom.json", {"version": 1, "allowFrom": senders})
    if next(db.rows("device_pairing_paired"), None):
        report.notes.append("Devices on other machines must be paired again.")


def _write_config(config: dict[str, Any], source: Path, draft: Path, target: Path, report: Report) -> None:
    """Rewrite it only if it must be: for `agents.entries`, or a path that would lead back to the source."""

    def moved(agent: dict[str, Any]) -> dict[str, Any]:
        agent = {name: value for name, value in agent.items() if name != "agentDir"}
        if isinstance(workspace := agent.get("workspace"), str):
            path = Path(os.path.normpath(source / Path(workspace).expanduser()))
            for found, root in ((path, source), (path.resolve(), source.resolve())):
                if found.is_relative_to(root):
                    return {**agent, "workspace": str(target / found.relative_to(root))}
        return agent

    rewritten, agents = dict(config), dict(config.get("agents", {}))
    agents.pop("entries", None)
    if "defaults" in agents:
        agents["defaults"] = moved(agents["defaults"])
    if listed := _agents(config):
        default = _default_agent(config) if "entries" in config["agents"] else None
        agents["list"] = [moved(each) | ({"default": True} if each.get("id") == default else {}) for each in listed]
    if "agents" in config:
        rewritten["agents"] = agents
    if "session" in config:
        rewritten["session"] = {name: value for name, value in config["session"].items() if name != "store"}
    if rewritten != config:
        disk.rename(draft / "openclaw.json", draft / ORIGINAL_CONFIG)
        write_json(draft / "openclaw.json", rewritten)
        report.notes.append(f"The config was adapted. The original, with its comments, is {ORIGINAL_CONFIG}.")
