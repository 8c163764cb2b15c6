"""The gateway as a process: its first lines, its limits and its signals."""

from __future__ import annotations

import gc
import logging
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import quote

import trio

from clawtrio import __version__
from clawtrio.config.resolved import Config
from clawtrio.errors import ClawtrioError
from clawtrio.gateway.hub import Gateway
from clawtrio.gateway.listener import MAX_CONNECTIONS
from clawtrio.gateway.opening import open_gateway

log = logging.getLogger("clawtrio.gateway")


async def serve(config: Config) -> None:
    """Run until a signal. Turns that have not ended by then carry on at the next start."""
    _allow_open_files(2 * MAX_CONNECTIONS)
    # Tools are in sessions of their own, and would outlive a terminal that closes. `nohup` has the signal ignored.
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, *hang_up) as signals:
        async with open_gateway(config) as gateway:
            print("\n".join(first_lines(gateway, to_terminal=sys.stdout.isatty())), flush=True)
            gc.freeze()  # What exists now stays for good, and no collection need walk it again.
            gc.enable()
            received = signal.Signals(await anext(signals))
            log.info("Stopping on %s", received.name)


def first_lines(gateway: Gateway, *, to_terminal: bool) -> Iterator[str]:
    """A pipe or a file may be a log that others read, so only a terminal is shown the token."""
    config, secret = gateway.config, gateway.access.secret
    fragment = f"#token={quote(secret.value, safe='')}" if to_terminal and secret.mode == "token" else ""
    yield f"clawtrio {__version__} is at {gateway.url}{fragment}"
    try:
        yield f"Model: {gateway.engine.models.chain(config.agent(config.default_agent))[0].ref}"
    except ClawtrioError as error:
        yield config.redact(str(error))
    yield f"State: {config.state_dir}"
    if secret.path:
        yield f"Token: in {secret.path}"
    if config.unserved:
        yield f"Not served, in {config.path.name}: {', '.join(config.unserved)}"
    for warning in (*config.warnings, *_exposure(config)):
        yield f"Warning: {config.redact(warning)}"


def _exposure(config: Config) -> Iterator[str]:
    settings = config.gateway
    if settings.bind == "tailnet":
        yield "gateway.bind tailnet listens on loopback only. Use custom, with the tailnet address as customBindHost."
    if settings.bind in ("lan", "custom") and not settings.tls.enabled:
        yield f"gateway.bind is {settings.bind} and gateway.tls is off: all traffic is unencrypted."
    if settings.auth.mode == "none":
        yield "gateway.auth.mode is none: every program on this machine can run commands through the agent."


def _allow_open_files(wanted: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
