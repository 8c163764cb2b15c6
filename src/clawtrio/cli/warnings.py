"""What the engine logs while it works for a command."""

from __future__ import annotations

import logging
from typing import Final

from clawtrio.cli.benchmark.display import printable
from clawtrio.config.resolved import Config

_REPORTED: Final = ("clawtrio.gateway", "clawtrio.turns")
"""These warn of failed turns and requests, which the command reports itself."""


class _Brief(logging.Formatter):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self._config = config

    def format(self, record: logging.LogRecord) -> str:
        return printable(self._config.redact(f"{record.levelname.lower()}: {super().format(record)}"))


def show_warnings(config: Config) -> None:
    """Python's own last resort would print secrets and control characters as they are."""
    handler = logging.lastResort = logging.StreamHandler()
    handler.setLevel(logging.WARNING)
    handler.setFormatter(_Brief(config))
    handler.addFilter(lambda record: record.levelno > logging.WARNING or not record.name.startswith(_REPORTED))
