"""Finds and loads the config."""

from __future__ import annotations

import os
from collections.abc import Mapping
from datetime import UTC, tzinfo
from pathlib import Path
from typing import Any, Final

from msgspec import structs

from clawtrio import keys
from clawtrio.config.files import Reader, Table, locate, merge, read_env
from clawtrio.config.policy import tool_policy
from clawtrio.config.resolved import Agent, Config
from clawtrio.config.schema import BadValue, Builder, Key, dotted
from clawtrio.config.secrets import Secrets
from clawtrio.config.settings import AgentEntry, ExecSettings, ModelChoice, OwnSettings, Settings
from clawtrio.errors import ConfigError

# The loader acts on these itself, or they are OpenClaw's notes to itself.
_NOT_SETTINGS: Final = ("$schema", "env", "secrets", "meta", "wizard")


def load_config(
    state_dir: Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    environ: Mapping[str, str] | None = None,
) -> Config:
    """Read the config of a state directory. Neither need exist, and nothing is created.

    `overrides` has the shape of `openclaw.json` and is laid over it, with clawtrio's own settings under `clawtrio`.
    A given `environ` stands for the whole environment, so `./.env` is then not read. Raises `ConfigError`.
    """
    loader = _Loader(state_dir, overrides or {}, environ)
    try:
        return loader.load()
    except BadValue as bad:
        raise ConfigError(f"{locate(loader.root, bad.key)} {bad}.") from None


class _Loader:
    def __init__(self, state_dir: Path | None, overrides: Mapping[str, Any], environ: Mapping[str, str] | None) -> None:
        self._environ = dict({**read_env(Path(".env")), **os.environ} if environ is None else environ)
        self._home = Path(self._environ.get("OPENCLAW_HOME") or self._environ.get("HOME") or Path.home())
        self._state_dir, self._path = self._find(state_dir)
        self._environ = read_env(self._state_dir / ".env") | self._environ
        self._warnings: list[str] = []

        more_roots = filter(None, self._environ.get("OPENCLAW_INCLUDE_ROOTS", "").split(os.pathsep))
        own_path = self._state_dir / "clawtrio" / "config.json5"
        reader = Reader([self._path.parent, self._path.resolve().parent, *map(self._expand, more_roots)])
        self.root: Table = merge(reader.read(self._path), reader.adopt(overrides, "overrides"))
        own = merge(Reader([self._state_dir]).read(own_path), self.root.get("clawtrio") or Table())
        self.root.put("clawtrio", own, str(own_path))

    def load(self) -> Config:
        self._environ = self._variables() | self._environ
        secrets = Secrets(self._environ, lambda key, text: self._warnings.append(f"{locate(self.root, key)} {text}."))
        secrets.substitute(self.root)
        providers = _table(self.root, "secrets").get("providers")
        builder = Builder(lambda key, value: secrets.reveal(key, value, providers, self._expand))

        own = builder.build(OwnSettings, self.root["clawtrio"], ("clawtrio",))
        for key in builder.unknown:
            raise BadValue(key, "is not a setting of clawtrio")
        builder.build(AgentEntry, {"id": "", "compaction": self.root.get("compaction")})  # Errors at their own key.
        rest = {
            name: value for name, value in self.root.items() if name not in (*_NOT_SETTINGS, "clawtrio", "compaction")
        }
        settings = builder.build(Settings, rest)
        unserved = dict(builder.unknown)
        agents = self._agents(settings, builder, unserved)
        marked = [agent for agent in agents.values() if agent.settings.default]
        return Config(
            **structs.asdict(settings),
            state_dir=self._state_dir,
            path=self._path,
            own=own,
            environ=self._environ,
            default_agent=marked[0].id if marked else next(iter(agents)),
            agents_by_id=agents,
            unserved=tuple(map(dotted, unserved)),
            warnings=tuple(dict.fromkeys(self._warnings)),
            secret_names=secrets.names(),
            secret_values=secrets.values(),
        )

    def _find(self, given: Path | None) -> tuple[Path, Path]:
        named = self._environ.get("OPENCLAW_STATE_DIR", "").strip()
        usual, old = self._home / ".openclaw", self._home / ".clawdbot"
        ambient = self._expand(named, Path.cwd()) if named else old if old.exists() and not usual.exists() else usual
        state_dir = self._expand(str(given), Path.cwd()) if given else ambient
        # The variable belongs to the user's own gateway, not to another directory that a program opens.
        if (path := self._environ.get("OPENCLAW_CONFIG_PATH", "").strip()) and state_dir == ambient:
            return state_dir, self._expand(path, Path.cwd())
        return state_dir, state_dir / "openclaw.json"

    def _expand(self, path: str, base: Path | None = None) -> Path:
        """An absolute path. A relative one starts at the config's folder."""
        path = path.strip()
        if path == "~" or path.startswith("~/"):
            return self._home / path[2:]
        return Path(os.path.normpath((base or self._path.parent) / path))

    def _variables(self) -> dict[str, str]:
        env = _table(self.root, "env")
        given = {name: str(value) for name, value in (env | _table(env, "vars")).items() if type(value) in (str, int)}
        fill = Secrets(self._environ, lambda *_: None)
        filled = {name: fill.substitute(value, (name,)) for name, value in given.items()}
        return {name: value for name, value in filled.items() if value != "${" + name + "}"}

    def _agents(self, settings: Settings, builder: Builder, unserved: dict[Key, Any]) -> dict[str, Agent]:
        section = _table(self.root, "agents")
        top_level = Table()
        top_level.put("compaction", self.root.get("compaction"), str(self._path))
        defaults = merge(top_level, _table(section, "defaults"))
        listed = section.get("list") or [Table()]
        entries = settings.agents.list or (AgentEntry(id=keys.DEFAULT_AGENT),)
        default_at = next((at for at, entry in enumerate(entries) if entry.default), 0)
        agents: dict[str, Agent] = {}
        for at, item in enumerate(listed if isinstance(listed, list) else [listed]):
            key = ("agents", "list", at)
            merged = {**merge(defaults, item), "id": keys.agent_id(entries[at].id)}
            if merged["id"] in agents:
                raise BadValue((*key, "id"), "is the id of an earlier agent")
            # An agent's own model has no shared fallbacks, and only the default agent has the shared workspace.
            merged["model"] = item.get("model") or defaults.get("model")
            if at != default_at and not item.get("workspace"):
                shared = settings.agents.defaults.workspace
                merged["workspace"] = f"{shared}/{merged['id']}" if shared else None
            entry = builder.build(AgentEntry, merged, key)
            exec_ = builder.build(
                ExecSettings, merge(_table(self.root, "tools", "exec"), _table(item, "tools", "exec"))
            )
            restrictions = {
                name: value for name, value in unserved.items() if name[0] == "tools" or name[:4] == (*key, "tools")
            }
            zone_key = (*key, "userTimezone") if "userTimezone" in item else ("agents", "defaults", "userTimezone")
            agents[entry.id] = self._agent(settings, entry, exec_, restrictions, zone_key, at == default_at)
        return agents

    def _agent(
        self,
        settings: Settings,
        entry: AgentEntry,
        exec_: ExecSettings,
        restrictions: dict[Key, Any],
        zone_key: Key,
        is_default: bool,
    ) -> Agent:
        home = self._state_dir / "agents" / entry.id
        store = settings.session.store
        store_path = self._expand(store.replace("{agentId}", entry.id)) if store else home / "sessions/sessions.json"
        workspace = self._state_dir / ("workspace" if is_default else f"workspace-{entry.id}")
        model = entry.model if isinstance(entry.model, ModelChoice) else ModelChoice(entry.model)
        tools, warnings = tool_policy(settings, entry, exec_, restrictions)
        self._warnings += warnings
        return Agent(
            id=entry.id,
            name=entry.name or entry.id,
            workspace=self._expand(entry.workspace) if entry.workspace else workspace,
            store_path=store_path,
            sessions_dir=store_path.parent,
            agent_dir=self._expand(entry.agent_dir) if entry.agent_dir else home / "agent",
            model=model.primary or None,
            fallbacks=model.fallbacks,
            models=entry.models,
            timeout_seconds=entry.timeout_seconds,
            context_tokens=entry.context_tokens,
            timezone=_timezone(entry.user_timezone, zone_key),
            thinking_default=entry.thinking_default,
            verbose_default=entry.verbose_default,
            skip_bootstrap=entry.skip_bootstrap,
            bootstrap_max_chars=entry.bootstrap_max_chars,
            bootstrap_total_max_chars=entry.bootstrap_total_max_chars,
            workspace_access=entry.sandbox.workspace_access or ("rw" if entry.sandbox.mode == "off" else "none"),
            compaction=entry.compaction,
            context_pruning=entry.context_pruning,
            tools=tools,
            settings=entry,
        )


def _table(node: Any, *names: str) -> Table:
    for name in names:
        node = node.get(name) if isinstance(node, Table) else None
    return node if isinstance(node, Table) else Table()


def _timezone(name: str | None, key: Key) -> tzinfo | None:
    if not name or not (name := name.strip()):
        return None
    if name.upper() == "UTC":
        return UTC
    import zoneinfo

    try:
        return zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        for known in zoneinfo.available_timezones():
            if known.lower() == name.lower():
                return zoneinfo.ZoneInfo(known)
    raise BadValue(key, "must be a time zone such as Europe/Istanbul")
