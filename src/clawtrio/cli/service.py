"""`clawtrio service`."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Final

import click

from clawtrio.cli import EXIT_CODES
from clawtrio.cli.options import json_option, with_config
from clawtrio.cli.output import print_result
from clawtrio.config.resolved import Config
from clawtrio.errors import InvalidRequest

_UNIT: Final = """\
[Unit]
Description=clawtrio gateway

[Service]
ExecStart={command}
{environment}
SyslogIdentifier=clawtrio
Restart=on-failure
RestartSec=2
# A wrong config does not mend itself.
RestartPreventExitStatus={config_error}
# The gateway stops its own tools, and leaves their turns to carry on at the next start.
KillMode=mixed
# A tool that runs out of memory must not take the gateway with it.
OOMPolicy=continue

[Install]
WantedBy=default.target
"""


@click.group("service")
def command() -> None:
    """Run the gateway as a systemd user service."""


@command.command()
@json_option
@with_config
def show(config: Config, as_json: bool) -> None:
    """Print the unit that `install` would write."""
    print_result({"path": _path(), "unit": _unit(config)}, as_json, _unit(config).rstrip())


@command.command()
@click.option("--force", is_flag=True, help="Replace a unit that differs.")
@json_option
@with_config
def install(config: Config, force: bool, as_json: bool) -> None:
    """Write the unit. It holds no secret: keys belong in the state directory's .env."""
    path, unit = _path(), os.fsencode(_unit(config))
    if path.exists() and path.read_bytes() != unit and not force:
        raise InvalidRequest(f"{path} exists and differs. Give --force to replace it.")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(unit)
    steps = ["systemctl --user daemon-reload", "systemctl --user enable --now clawtrio", "loginctl enable-linger"]
    words = "\n  ".join([f"Wrote {path}. To start it now and at every boot:", *steps])
    words += f"\nIt does not see your shell's variables: put keys in {config.state_dir / '.env'}."
    print_result({"path": path, "next": steps}, as_json, words)


def _path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "systemd/user/clawtrio.service"


def _unit(config: Config) -> str:
    variables = {"OPENCLAW_STATE_DIR": config.state_dir, "PATH": os.environ.get("PATH", os.defpath)}
    if config.path != config.state_dir / "openclaw.json":
        variables["OPENCLAW_CONFIG_PATH"] = config.path
    return _UNIT.format(
        # Without -P, Python would import whatever lies in the home directory, where a service starts.
        command=f"{_quoted(sys.executable)} -P -m clawtrio gateway run",
        environment="\n".join(f"Environment={_quoted(f'{name}={value}')}" for name, value in variables.items()),
        config_error=EXIT_CODES["ConfigError"],
    )


def _quoted(text: str) -> str:
    return '"{}"'.format(text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n").replace("%", "%%"))
