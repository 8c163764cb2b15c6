"""Finds and loads the config."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, tzinfo
from pathlib import Path
from typing import Any

from msgspec import structs

from clawtrio import keys
from clawtrio.config import newer
from clawtrio.config.agents import AgentEntry, Compaction
from clawtrio.config.files import Reader, read_env
from clawtrio.config.models import ModelChoice
from clawtrio.config.policy import tool_policy
from clawtrio.config.resolved import Agent, Config
from clawtrio.config.schema import BadValue, Builder
from clawtrio.config.secrets import Secrets
from clawtrio.config.section import Section
from clawtrio.config.settings import OwnSettings, Settings
from clawtrio.config.stored_secrets import StoredSecrets
from clawtrio.config.tree import OVERRIDES, Key, Table, dotted, locate, merge, table_at
from clawtrio.config.unserved import close_direct_chats, proxy_warnings, unserved_keys
from clawtrio.errors import ConfigError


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


class _Proxy(Section, frozen=True):
    enabled: bool | None = None
    proxy_url: str | None = None


class _Loader:
    def __init__(self, state_dir: Path | None, overrides: Mapping[str, Any], environ: Mapping[str, str] | None) -> None:
        self._environ = dict(os.environ if environ is None else environ)
        # The current folder may be a stranger's checkout, or a workspace that the model writes in. So its variables
        # give API keys and what the config asks for by name, and never steer the gateway or a command.
        self._local = _local_variables() if environ is None else {}
        self._home = Path(self._environ.get("OPENCLAW_HOME") or self._environ.get("HOME") or Path.home())
        self._state_dir, self._path = self._find(state_dir)
        self._environ = read_env(self._state_dir / ".env") | self._environ
        self._warnings: list[str] = []

        more_roots = filter(None, self._environ.get("OPENCLAW_INCLUDE_ROOTS", "").split(os.pathsep))
        own_path = self._state_dir / "clawtrio" / "config.json5"
        reader = Reader([self._path.parent, self._path.resolve().parent, *map(self._expand, more_roots)])
        self.root: Table = merge(reader.read(self._path), reader.adopt(overrides, OVERRIDES))
        own_reader = Reader([self._state_dir])
        own = merge(own_reader.read(own_path), self.root.get("clawtrio") or Table())
        self._files = [self._path, *reader.included, *own_reader.included]
        self.root.put("clawtrio", own, str(own_path))

    def load(self) -> Config:
        api_keys = {name: value for name, value in self._local.items() if name.endswith("_API_KEY")}
        self._environ = api_keys | self._variables() | self._environ
        secrets = Secrets(
            self._local | self._environ, lambda key, text: self._warnings.append(f"{locate(self.root, key)} {text}.")
        )
        secrets.substitute(self.root)
        newer.rename(self.root)
        self._warnings += close_direct_chats(self.root)
        providers = table_at(self.root, "secrets").get("providers")
        builder = Builder(lambda key, value: secrets.reveal(key, value, providers, self._expand))

        own = builder.build(OwnSettings, self.root["clawtrio"], ("clawtrio",))
        for key in builder.unknown:
            raise BadValue(key, "is not a setting of clawtrio")
        own = self._with_database_url(own, secrets)
        builder.build(Compaction, self.root.get("compaction") or Table(), ("compaction",))
        settings = self._without_proxy_auth(builder.build(Settings, self.root))
        unserved = unserved_keys(self.root, settings, builder.unknown)
        self._warnings += proxy_warnings(unserved)
        self._route_through(builder.build(_Proxy, self.root.get("proxy") or Table(), ("proxy",)))
        entries = self._entries(settings, builder)
        agents = {entry.id: self._agent(settings, entry, at, unserved) for at, entry in enumerate(entries)}
        private = [*self._files, *secrets.files, *map(self._expand, filter(None, [settings.gateway.tls.key_path]))]
        private += [path for agent in agents.values() for path in (agent.sessions_dir, agent.agent_dir)]
        token_path, agent_dirs = self._state_dir / "clawtrio" / "token", [agent.agent_dir for agent in agents.values()]
        return Config(
            **structs.asdict(settings),
            state_dir=self._state_dir,
            path=self._path,
            own=own,
            environ=self._environ,
            default_agent=next(entry.id for entry in entries if entry.default),
            agents_by_id=agents,
            unserved=tuple(map(dotted, unserved)),
            warnings=tuple(dict.fromkeys(self._warnings)),
            secret_names=secrets.names(),
            stored_secrets=StoredSecrets(secrets.values(), self._environ, token_path, agent_dirs),
            private_paths=tuple(dict.fromkeys(private)),
        )

    def _with_database_url(self, own: OwnSettings, secrets: Secrets) -> OwnSettings:
        """The variable counts unless the config names a database."""
        key = ("clawtrio", "database", "url")
        if own.database.url is None and table_at(self.root, *key[:2]).get("url"):
            raise BadValue(key, "has no value")  # Going on with local files would look as if all had been forgotten.
        if ambient := self._environ.get("CLAWTRIO_DATABASE_URL", "").strip():
            secrets.note_url(ambient)
        if not (url := own.database.url or ambient):
            return own
        secrets.note_url(url)
        return structs.replace(own, database=structs.replace(own.database, url=url))

    def _route_through(self, proxy: _Proxy) -> None:
        """This proxy is there to filter, so it outranks the usual variables and their exceptions."""
        if proxy.enabled is False or not (proxy.enabled or proxy.proxy_url):
            return
        if not (url := proxy.proxy_url or self._environ.get("OPENCLAW_PROXY_URL")):
            raise BadValue(("proxy",), "needs a proxyUrl")
        self._environ = {name: value for name, value in self._environ.items() if name.lower() != "no_proxy"}
        self._environ |= dict.fromkeys(("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"), url)
        # A command is denied a variable that holds a secret. It is then refused by the proxy, and does not go round it.
        self._environ |= dict.fromkeys(("all_proxy", "ALL_PROXY"), re.sub(r"[^/]*@", "", url))

    def _without_proxy_auth(self, settings: Settings) -> Settings:
        if settings.gateway.auth.mode != "trusted-proxy":
            return settings
        self._warnings.append("gateway.auth.mode trusted-proxy is not served, so every client needs the token.")
        auth = structs.replace(settings.gateway.auth, mode="token")
        return structs.replace(settings, gateway=structs.replace(settings.gateway, auth=auth))

    def _find(self, given: Path | None) -> tuple[Path, Path]:
        named = self._environ.get("OPENCLAW_STATE_DIR", "").strip()
        usual, old = self._home / ".openclaw", self._home / ".clawdbot"
        ambient = self._expand(named, Path()) if named else old if old.exists() and not usual.exists() else usual
        state_dir = self._expand(str(given), Path()) if given else ambient
        # The variable belongs to the user's own gateway, not to another directory that a program opens.
        if (path := self._environ.get("OPENCLAW_CONFIG_PATH", "").strip()) and state_dir == ambient:
            return state_dir, self._expand(path, Path())
        return state_dir, state_dir / "openclaw.json"

    def _expand(self, path: str, base: Path | None = None) -> Path:
        """An absolute path. A relative one starts at the config's folder."""
        path = path.strip()
        if path == "~" or path.startswith("~/"):
            return self._home / path[2:]
        return Path(os.path.normpath(((base or self._path.parent) / path).absolute()))

    def _variables(self) -> dict[str, str]:
        env = table_at(self.root, "env")
        given = {name: str(value) for name, value in (env | table_at(env, "vars")).items() if type(value) in (str, int)}
        fill = Secrets(self._local | self._environ, lambda *_: None)
        filled = {name: fill.substitute(value, (name,)) for name, value in given.items()}
        return {name: value for name, value in filled.items() if value != "${" + name + "}"}

    def _entries(self, settings: Settings, builder: Builder) -> list[AgentEntry]:
        """Each agent's settings: its own, over `agents.defaults`, over the top-level `compaction` and `tools.exec`."""
        base, tools = Table(), Table()
        tools.put("exec", table_at(self.root, "tools", "exec"), "")
        base.put("tools", tools, "")
        base.put("compaction", self.root.get("compaction"), "")
        defaults = merge(base, table_at(self.root, "agents", "defaults"))
        listed = table_at(self.root, "agents").get("list") or [Table()]
        written = settings.agents.list or (AgentEntry(id=keys.DEFAULT_AGENT),)
        default_at = next((at for at, entry in enumerate(written) if entry.default), 0)
        entries: list[AgentEntry] = []
        for at, item in enumerate(listed if isinstance(listed, list) else [listed]):
            key = ("agents", "list", at)
            merged = {**merge(defaults, item), "id": keys.agent_id(written[at].id), "default": at == default_at}
            if any(entry.id == merged["id"] for entry in entries):
                raise BadValue((*key, "id"), "is the id of an earlier agent")
            # An agent's own model has no shared fallbacks, and only the default agent has the shared workspace.
            merged["model"] = item.get("model") or defaults.get("model")
            if at != default_at and not item.get("workspace") and (shared := settings.agents.defaults.workspace):
                merged["workspace"] = f"{shared}/{merged['id']}"
            policy = builder.build(newer.ModelPolicy, merged.get("modelPolicy") or Table(), (*key, "modelPolicy"))
            entries.append(newer.with_model_policy(builder.build(AgentEntry, merged, key), policy))
        return entries

    def _agent(self, settings: Settings, entry: AgentEntry, at: int, unserved: dict[Key, Any]) -> Agent:
        key = ("agents", "list", at)
        restrictions = {
            name: value for name, value in unserved.items() if name[0] == "tools" or name[:4] == (*key, "tools")
        }
        if entry.user_timezone == settings.agents.defaults.user_timezone:
            zone_key: Key = ("agents", "defaults", "userTimezone")
        else:
            zone_key = (*key, "userTimezone")
        home = self._state_dir / "agents" / entry.id
        store = settings.session.store
        store_path = self._expand(store.replace("{agentId}", entry.id)) if store else home / "sessions/sessions.json"
        workspace = self._state_dir / ("workspace" if entry.default else f"workspace-{entry.id}")
        model = entry.model if isinstance(entry.model, ModelChoice) else ModelChoice(entry.model)
        tools, warnings = tool_policy(settings, entry, restrictions)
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


def _local_variables() -> dict[str, str]:
    """The file is most likely another program's, so nothing that is wrong with it keeps this one from running."""
    with suppress(ConfigError, OSError):
        if (path := Path(".env")).is_file():
            return read_env(path)
    return {}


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
