"""The keys that a provider can be called with: from OpenClaw's auth profiles, the config and the environment."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final, NamedTuple

import msgspec
import trio

from clawtrio.clock import Clock
from clawtrio.config.models import ProviderSettings
from clawtrio.config.resolved import Config
from clawtrio.providers.catalog import PROVIDERS

REREAD_AFTER_S: Final = 60

_log = logging.getLogger(__name__)


class Key(msgspec.Struct, frozen=True):
    secret: str = ""
    is_token: bool = False

    def __repr__(self) -> str:
        return "<Key>"


class _Profile(msgspec.Struct, rename="camel"):
    type: str = ""
    provider: str = ""
    key: str | None = None
    token: str | None = None
    key_ref: dict[str, Any] | None = None
    token_ref: dict[str, Any] | None = None
    expires: float | None = None

    def secret(self, environ: Mapping[str, str], now_ms: int) -> str:
        if self.type not in ("api_key", "token") or (self.expires and self.expires <= now_ms):
            return ""
        reference = self.key_ref or self.token_ref or {}
        named = environ.get(str(reference.get("id"))) if reference.get("source") == "env" else None
        return (named or self.key or self.token or "").strip()


class _Reading(NamedTuple):
    at: float
    profiles: dict[str, _Profile]


class Keyring:
    def __init__(self, config: Config, clock: Clock) -> None:
        self._config = config
        self._clock = clock
        self._readings: dict[str, _Reading] = {}

    async def load(self, agent_id: str) -> None:
        """Read the agent's profiles, unless that was done a moment ago."""
        reading = self._readings.get(agent_id)
        if reading is None or trio.current_time() - reading.at > REREAD_AFTER_S:
            # An agent has the default agent's profiles too, under its own.
            agents = map(self._config.agents_by_id.get, dict.fromkeys((self._config.default_agent, agent_id)))
            profiles = await trio.to_thread.run_sync(self._read, [agent.agent_dir for agent in agents if agent])
            self._readings[agent_id] = _Reading(trio.current_time(), profiles)

    def forget(self) -> None:
        """Make the next `load` read the files, where someone may by then have replaced a key that was refused."""
        self._readings = {name: reading._replace(at=-float("inf")) for name, reading in self._readings.items()}

    def keys(self, agent_id: str, provider: str, settings: ProviderSettings, pinned: str | None) -> list[Key]:
        """The keys to try, best first. The order is fixed, since a prompt cache belongs to one account."""
        environ = self._config.environ
        stored = {
            name: Key(secret, profile.type == "token")
            for name, profile in self._readings[agent_id].profiles.items()
            if profile.provider.lower() == provider and (secret := profile.secret(environ, self._clock()))
        }
        order = next((names for name, names in self._config.auth.order.items() if name.lower() == provider), ())
        keys = [stored[name] for name in (pinned, *order) if name in stored]
        variables = PROVIDERS[provider].key_variables if provider in PROVIDERS else ()
        if given := settings.api_key:  # OpenClaw writes the name of the usual variable in place of its value.
            keys.append(Key(environ.get(given, "").strip() if given in variables else given, settings.auth == "token"))
        if not order:
            keys += sorted(stored.values(), key=lambda key: not key.is_token)
        if not given:
            keys += [Key(environ.get(name, "").strip()) for name in variables]
        return [key for key in dict.fromkeys(keys) if key.secret]

    def _read(self, folders: list[Path]) -> dict[str, _Profile]:
        profiles = {}
        for folder in folders:
            written, problems = self._config.stored_secrets.read_profiles(folder)
            for problem in problems:
                _log.warning("%s", problem)
            for name, fields in written.items():
                try:
                    profiles[name] = msgspec.convert(fields, _Profile)
                except msgspec.ValidationError as error:
                    _log.warning("The auth profile %s in %s is left out: %s", name, folder, error)
        return profiles
