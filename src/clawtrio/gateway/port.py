"""Where a running gateway listens, which need not be where the config says. Commands find it by this."""

from __future__ import annotations

import os
from contextlib import suppress

from clawtrio.config.resolved import Config


def note_port(config: Config, port: int) -> None:
    with suppress(OSError):
        (path := config.own_dir / "port").touch(mode=0o600)
        path.write_text(f"{os.getpid()} {port}\n")


def noted_port(config: Config, pid: int) -> int | None:
    """None if that process is still starting, or is a program that embeds the engine."""
    with suppress(OSError, ValueError):
        noted_by, port = map(int, (config.own_dir / "port").read_text().split())
        if noted_by == pid:
            return port
    return None
