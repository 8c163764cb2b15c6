"""The secret that operators share with the gateway."""

from __future__ import annotations

import os
import secrets
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from clawtrio.config.resolved import Config
from clawtrio.errors import ConfigError
from clawtrio.storage.local import disk

if TYPE_CHECKING:
    from clawtrio.storage.api import Records


class SharedSecret(Struct, frozen=True):
    mode: Literal["token", "password", "none"]
    value: str = ""
    path: Path | None = None
    """Where it is kept, if the gateway made it up."""

    def __repr__(self) -> str:
        return f"<SharedSecret {self.mode}>"


def find_secret(config: Config) -> SharedSecret:
    """From the config, the environment or the token file. The value is empty if the file is still to be made."""
    auth = config.gateway.auth
    if auth.mode == "none":
        return SharedSecret("none")
    token = auth.token or config.environ.get("OPENCLAW_GATEWAY_TOKEN", "").strip()
    password = auth.password or config.environ.get("OPENCLAW_GATEWAY_PASSWORD", "")
    if auth.mode == "password" or (auth.mode is None and password and not token):
        if not password:
            raise ConfigError(f"{config.path}: gateway.auth.mode is password, but gateway.auth.password is not set.")
        return SharedSecret("password", password)
    if token:
        return SharedSecret("token", token)
    path = config.own_dir / "token"
    return SharedSecret("token", path.read_text("utf-8-sig", "replace").strip() if path.exists() else "", path)


def ensure_secret(config: Config) -> SharedSecret:
    """`find_secret`, making up a token if there is none. The caller holds the state directory's lock."""
    secret = find_secret(config)
    if secret.path is None:
        return secret
    if secret.value:
        if secret.path.stat().st_mode & 0o077 and os.access(secret.path, os.W_OK):
            secret.path.chmod(0o600)
        return secret
    return _saved(secret.path, secrets.token_hex(24))


async def agree_on_secret(secret: SharedSecret, records: Records) -> SharedSecret:
    """Among several nodes, a token that was made up gives way to that of the first."""
    if secret.path is None:
        return secret
    from clawtrio.storage.local.threads import on_disk  # Commands that only find the secret do without Trio.

    token = await records.update("gateway", "token", lambda first: first or secret.value)
    return secret if token == secret.value else await on_disk(_saved, secret.path, token)


def _saved(path: Path, token: str) -> SharedSecret:
    disk.put_in_place(disk.write_draft(path, [f"{token}\n".encode()]), path)
    return SharedSecret("token", token, path)
