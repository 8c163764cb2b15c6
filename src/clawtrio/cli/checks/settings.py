"""Settings that do nothing, or that leave the gateway open."""

from __future__ import annotations

import stat
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Final

from clawtrio.cli.checks.finding import Finding
from clawtrio.cli.stored import default_model
from clawtrio.config.resolved import Config
from clawtrio.errors import ConfigError
from clawtrio.gateway.secret import find_secret
from clawtrio.providers.api import Model
from clawtrio.providers.catalog import PROVIDERS
from clawtrio.providers.directory import Directory

MIN_SECRET_CHARS: Final = 16


def check_settings(config: Config) -> Iterator[Finding]:
    yield from (Finding("error", "model", message) for message in dict.fromkeys(_unusable_models(config)))
    for warning in config.warnings:
        yield Finding("warning", "config", config.redact(warning))
    for key in config.unserved:
        yield Finding("note", "unserved", f"{key} is not served.")
    try:
        yield from (Finding("warning", "unsafe", message) for message in _unsafe(config))
    except ConfigError as error:
        yield Finding("error", "config", str(error))
    yield from _readable_secrets(config)


def _unusable_models(config: Config) -> Iterator[str]:
    for agent_id in config.agent_ids:
        if (model := default_model(config, agent_id)) is None:
            yield f"The agent {agent_id} has no usable model. Run `clawtrio setup`."
        elif _lacks_key(config, model):
            variable = PROVIDERS[model.provider].key_variables[0]
            yield f"{model.ref} has no key. Run `clawtrio setup`, or put {variable} in {config.state_dir / '.env'}."


def _lacks_key(config: Config, model: Model) -> bool:
    """Only a hosted service is sure to want one."""
    known, directory = PROVIDERS.get(model.provider), Directory(config, {})
    is_hosted = known and known.base_url.startswith("https:") and not directory.provider(model.provider).base_url
    if model.runtime or not is_hosted:
        return False
    import trio

    from clawtrio.clock import system_clock
    from clawtrio.providers.credentials import Keyring

    trio.run((keyring := Keyring(config, system_clock)).load, model.agent_id)
    return not keyring.keys(model.agent_id, model.provider, directory.provider(model.provider), None)


def _unsafe(config: Config) -> Iterator[str]:
    gateway, secret = config.gateway, find_secret(config)
    if secret.mode == "none":
        yield "gateway.auth.mode is none: every program on this machine can run commands through the agent."
    if 0 < len(secret.value) < MIN_SECRET_CHARS:
        yield f"The gateway's {secret.mode} has fewer than {MIN_SECRET_CHARS} characters."
    if gateway.bind in ("lan", "custom") and not gateway.tls.enabled:
        yield f"gateway.bind is {gateway.bind} and gateway.tls is off: the {secret.mode} travels unencrypted."
    if "*" in gateway.control_ui.allowed_origins:
        yield "gateway.controlUi.allowedOrigins has *: any web page may try to connect."
    if gateway.control_ui.dangerously_disable_device_auth:
        yield "gateway.controlUi.dangerouslyDisableDeviceAuth lets a browser on any machine in without pairing."
    if config.session.dm_scope == "main":
        yield "session.dmScope is main: everyone who may send a direct message shares the owner's conversation."
    for agent in config.agents_by_id.values():
        if agent.tools.exec.security == "full" and agent.tools.exec.ask != "always" and agent.tools.permits("exec"):
            yield f"The agent {agent.id} runs any command without approval, also one that a page or a file suggests."


def _readable_secrets(config: Config) -> Iterator[Finding]:
    state = config.state_dir
    if not state.is_dir() or not state.stat().st_mode & 0o011:
        return  # Nobody else gets in.
    folders = [path for agent in config.agents_by_id.values() for path in (agent.agent_dir, agent.sessions_dir)]
    for path in dict.fromkeys([config.path, state / ".env", state / "credentials", config.own_dir, *folders]):
        if path.exists() and (mode := stat.S_IMODE(path.stat().st_mode)) & 0o077:
            message = f"Other users can read or change {path} (mode {mode:o})."
            yield Finding("warning", "permissions", message, partial(_make_private, path, mode & 0o700))


def _make_private(path: Path, mode: int) -> str:
    path.chmod(mode)
    return f"Its mode is now {mode:o}."
