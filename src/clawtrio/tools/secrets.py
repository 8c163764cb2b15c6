"""Keeps the gateway's secrets from the programs that tools start, and out of what they print."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Final

import trio

from clawtrio.config.resolved import Config
from clawtrio.errors import ToolError

MASK: Final = "[secret hidden by the gateway]"
"""Unlike `***` it occurs nowhere else, so an attempt to write it back can be recognised."""


async def refresh_secrets(config: Config) -> None:
    """Learn those of the files that have changed. Do it before a tool or a program starts."""
    await trio.to_thread.run_sync(config.stored_secrets.refresh)


def masked(config: Config, text: str) -> str:
    return Masker(config.secret_values).feed(text, last=True)


def child_environment(config: Config) -> dict[str, str]:
    """The gateway's environment without the variables that hold its secrets, under whatever name."""
    return {
        name: value
        for name, value in config.environ.items()
        if name not in config.secret_names and not any(secret in value for secret in config.secret_values)
    }


def refuse_mask(new: str, old: str = "") -> None:
    """Stop a model that would put the mask where the secret was."""
    if new.count(MASK) > old.count(MASK):
        raise ToolError(f"{MASK} only stands in for a value that you were not shown. Leave that value as it is.")


class Masker:
    """Masks secrets in a stream of text, wherever its chunks are cut."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._secrets = sorted(secrets, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, self._secrets)) or "(?!)")
        self._held = ""

    def feed(self, chunk: str, *, last: bool = False) -> str:
        """What can be shown now. An end that could be the start of a secret waits for the next chunk."""
        text = self._held + chunk
        cut = len(text) if last else min((_partial_at(text, secret) for secret in self._secrets), default=len(text))
        present = [secret for secret in self._secrets if secret in text]
        for found in self._pattern.finditer(text) if present else ():
            if found.start() < cut < found.end():
                cut = found.end()
        self._held = text[cut:]
        return self._pattern.sub(MASK, text[:cut]) if present else text[:cut]


def _partial_at(text: str, secret: str) -> int:
    """Where an unfinished `secret` begins at the end of `text`, or else the end."""
    at = max(len(text) - len(secret), -1)
    while (at := text.find(secret[0], at + 1)) >= 0:
        if secret.startswith(text[at:]):
            return at
    return len(text)
