"""`clawtrio gateway`."""

from __future__ import annotations

import gc
from pathlib import Path
from typing import Any

import click

from clawtrio.cli.options import state_dir_option
from clawtrio.errors import StateLocked


@click.group(name="gateway")
def command() -> None:
    """Run the gateway. `clawtrio status` shows whether it runs, and SIGTERM or Ctrl-C stops it."""


@command.command()
@click.option("--port", type=click.IntRange(0, 65_535), envvar="OPENCLAW_GATEWAY_PORT", help="0 takes any free one.")
@click.option("--bind", type=click.Choice(["loopback", "lan", "custom"]), help="Where to listen.")
@state_dir_option
@click.option("--verbose", is_flag=True, help="Log at the debug level.")
def run(port: int | None, bind: str | None, state_dir: Path | None, verbose: bool) -> None:
    """Serve the protocol, the web page and HTTP on one port."""
    gc.disable()  # Starting makes many objects and no garbage. `serve` switches it on again.
    import trio

    from clawtrio.cli.reach import gateway_pid
    from clawtrio.config.load import load_config
    from clawtrio.gateway.process import serve
    from clawtrio.logs import log_to_stderr

    given = {name: value for name, value in {"port": port, "bind": bind}.items() if value is not None}
    overrides: dict[str, Any] = {"gateway": given, "clawtrio": {"logLevel": "debug"} if verbose else {}}
    config = load_config(state_dir, overrides)
    if pid := gateway_pid(config):  # Or the complaint would be about its port.
        raise StateLocked(f"Another clawtrio (pid {pid}) is using {config.state_dir}. Stop it first.")
    log_to_stderr(config)
    trio.run(serve, config)
