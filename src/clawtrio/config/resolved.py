"""The config as the rest of clawtrio reads it."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import tzinfo
from pathlib import Path

from msgspec import Struct

from clawtrio import keys
from clawtrio.config.agents import AgentEntry, Compaction, ContextPruning, WorkspaceAccess
from clawtrio.config.channels import SERVICES, ServiceSettings, overlay
from clawtrio.config.models import ListedModel
from clawtrio.config.policy import ToolPolicy
from clawtrio.config.settings import OwnSettings, Settings
from clawtrio.config.stored_secrets import StoredSecrets
from clawtrio.errors import InvalidRequest


class Agent(Struct, frozen=True, kw_only=True):
    """`agents.defaults` with one item of `agents.list` laid over it."""

    id: str
    name: str
    workspace: Path
    store_path: Path
    sessions_dir: Path
    agent_dir: Path
    model: str | None
    fallbacks: tuple[str, ...]
    models: dict[str, ListedModel]
    """The models that may be chosen, and their aliases. Empty allows all."""
    timeout_seconds: float
    context_tokens: int | None
    timezone: tzinfo | None
    """None is the host's."""
    thinking_default: str | None
    verbose_default: str | None
    skip_bootstrap: bool
    bootstrap_max_chars: int
    bootstrap_total_max_chars: int
    workspace_access: WorkspaceAccess
    compaction: Compaction
    context_pruning: ContextPruning
    tools: ToolPolicy
    settings: AgentEntry
    """Every merged setting as written, so that a new field of `AgentDefaults` needs no other change."""


class Config(Settings, frozen=True, kw_only=True):
    state_dir: Path
    path: Path
    """The config file, whether or not it exists."""
    own: OwnSettings
    environ: Mapping[str, str]
    """The process's variables, over those of the `.env` files and the config's `env`."""
    default_agent: str
    agents_by_id: Mapping[str, Agent]
    unserved: tuple[str, ...]
    warnings: tuple[str, ...]
    secret_names: frozenset[str]
    """The variables that hold or fed a secret. No tool may inherit them."""
    stored_secrets: StoredSecrets
    private_paths: tuple[Path, ...]
    """The files that the config was read from, and the places of keys and transcripts. No file tool may open them."""

    @property
    def own_dir(self) -> Path:
        return self.state_dir / "clawtrio"

    @property
    def secret_values(self) -> tuple[str, ...]:
        """Those of the config and the environment, and the stored ones that have been read so far."""
        return self.stored_secrets.values

    @property
    def agent_ids(self) -> tuple[str, ...]:
        return tuple(self.agents_by_id)

    @property
    def chat_services(self) -> dict[str, ServiceSettings]:
        """The services that are configured and switched on."""
        found = {}
        for name in SERVICES:
            theirs, own = getattr(self.channels, name), getattr(self.own.channels, name)
            if (theirs or own) and self.plugins.permits(name):
                found[name] = overlay(theirs or own, own)
                if theirs and own and theirs.accounts and own.accounts:
                    both = (theirs.accounts | own.accounts).items()
                    merged = {key: overlay(theirs.accounts.get(key, account), account) for key, account in both}
                    found[name] = overlay(found[name], ServiceSettings(accounts=merged))
        return {name: service for name, service in found.items() if service.enabled is not False}

    def agent(self, agent_id: str) -> Agent:
        if agent := self.agents_by_id.get(agent_id) or self.agents_by_id.get(agent_id.strip().lower()):
            return agent
        shown = agent_id[: keys.MAX_KEY_CHARS]
        raise InvalidRequest(f"There is no agent {shown!r}. The agents are: {', '.join(self.agent_ids)}.")

    def redact(self, text: str) -> str:
        """The text with every known secret masked."""
        for secret in self.secret_values:
            text = text.replace(secret, "[redacted]")
        return text

    def __repr__(self) -> str:
        return f"<Config {self.path}>"  # The fields hold secrets.
