"""Puts an engine together, and takes it apart again."""

from __future__ import annotations

import logging
import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, Final

import trio

from clawtrio.clock import Clock, system_clock
from clawtrio.config.load import load_config
from clawtrio.config.resolved import Config
from clawtrio.engine.assembly import Assembly
from clawtrio.engine.core import BeforeCompact, Core
from clawtrio.engine.engine import Engine
from clawtrio.engine.prompts import SystemPrompts
from clawtrio.errors import ConfigError
from clawtrio.nursery import open_plain_nursery
from clawtrio.providers.api import Provider
from clawtrio.providers.models import open_models
from clawtrio.queue.lanes import Lanes
from clawtrio.runtimes.choice import Runtimes
from clawtrio.runtimes.meter import Meter
from clawtrio.tools.api import Tool
from clawtrio.tools.toolbox import open_toolbox

log = logging.getLogger("clawtrio.engine")

OWN_PROVIDER: Final = "embedded"


@asynccontextmanager
async def open_engine(
    state_dir: str | os.PathLike[str] | None = None,
    *,
    model: str | Provider | None = None,
    tools: Iterable[Tool | Callable[..., Any]] = (),
    config: Mapping[str, Any] | Config | None = None,
    providers: Mapping[str, Provider] | None = None,
    session_before_compact: BeforeCompact | None = None,
    database_url: str | None = None,
    clock: Clock = system_clock,
    paused: bool = False,
) -> AsyncIterator[Engine]:
    """Run an engine on a state directory for the length of an `async with` block.

    `state_dir` is `$OPENCLAW_STATE_DIR` or `~/.openclaw` by default, and need not exist or hold a config file.
    `model` is `"provider/model"`, or a provider of your own. `providers` names such providers for a config to use.
    `config` has the shape of `openclaw.json` and is laid over that file.
    With `database_url`, sessions are kept in PostgreSQL, where any number of engines can share them.
    With `paused`, turns wait until `engine.start()`, so that tools and channels can be added before old turns resume.

    Turns that have not ended when the block does are stopped, and carry on when the engine is next opened.
    """
    providers = dict(providers or {})
    if model is not None and not isinstance(model, str):
        providers[OWN_PROVIDER], model = model, f"{OWN_PROVIDER}/model"
    for name, provider in providers.items():
        if not callable(getattr(provider, "complete", None)):
            raise ConfigError(f"The provider {name!r}, a {type(provider).__name__}, has no `complete` method.")
    if not isinstance(config, Mapping | Config | None):
        raise ConfigError("`config` is a mapping in the shape of openclaw.json. That file is read from `state_dir`.")
    if not isinstance(config, Config):
        folder = None if state_dir is None else Path(state_dir)
        overrides = _with_database(_with_model(config or {}, model), database_url)
        config = await trio.to_thread.run_sync(load_config, folder, overrides)
        _report(config)
    elif database_url is not None:
        raise ConfigError("A config that is loaded already has its own database setting.")
    own = config.own
    assembly = (await trio.to_thread.run_sync(_cluster_assembly) if own.database.url else Assembly)(config, clock)
    async with (
        assembly.open_storage() as storage,
        open_models(config, clock, providers) as models,
        open_toolbox(config, storage, clock) as toolbox,
        AsyncExitStack() as after_tasks,
        open_plain_nursery() as nursery,
    ):
        delivery, ledger, approvals = assembly.outlets(storage, nursery)
        after_tasks.push_async_callback(ledger.close)
        meter = Meter(models, storage.records, clock, own.spend.per_run_usd, own.spend.per_day_usd)
        core = Core(
            config=config,
            clock=clock,
            nursery=nursery,
            storage=storage,
            models=models,
            meter=meter,
            runtimes=Runtimes(config, clock, meter, toolbox.processes),
            toolbox=toolbox,
            prompts=SystemPrompts(),
            lanes=Lanes(_lane_widths(config)),
            ledger=ledger,
            approvals=approvals,
            delivery=delivery,
            before_compact=session_before_compact,
        )
        engine = assembly.engine(core)
        try:
            for tool in tools:
                engine.add_tool(tool)
            await meter.load()
            await assembly.recover(core, engine)
            if not paused:
                engine.start()
            yield engine
        finally:
            engine._busy.closed = True  # Before the tasks are cancelled.


def _report(config: Config) -> None:
    """A key that is not served would otherwise do nothing, in silence."""
    if config.unserved:
        log.warning("These settings are not served, and have no effect: %s", ", ".join(config.unserved))
    for warning in config.warnings:
        log.warning("%s", config.redact(warning))


def _cluster_assembly() -> type[Assembly]:
    from clawtrio.engine.cluster.assembly import ClusterAssembly

    return ClusterAssembly


def _lane_widths(config: Config) -> dict[str, int]:
    agents, cron = config.agents.defaults, config.cron.max_concurrent_runs
    built_in = {"main": agents.max_concurrent, "subagent": agents.subagents.max_concurrent}
    built_in |= {"cron": cron, "cron-nested": cron}
    return {**built_in, "housekeeping": 4, **config.own.lanes}


def _with_database(overrides: Mapping[str, Any], url: str | None) -> Mapping[str, Any]:
    if url is None:
        return overrides
    own = _section(overrides, "clawtrio")
    return {**overrides, "clawtrio": {**own, "database": {**_section(own, "database"), "url": url}}}


def _with_model(overrides: Mapping[str, Any], model: str | None) -> Mapping[str, Any]:
    if model is None:
        return overrides
    agents = _section(overrides, "agents")
    defaults = _section(agents, "defaults")
    choice = defaults["model"] if isinstance(defaults.get("model"), Mapping) else {}
    return {**overrides, "agents": {**agents, "defaults": {**defaults, "model": {**choice, "primary": model}}}}


def _section(overrides: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    section = overrides.get(name) or {}
    if not isinstance(section, Mapping):
        raise ConfigError(f"In `config`, {name!r} must be a mapping.")
    return section
