"""Puts an engine together, and takes it apart again."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, Final

import trio

from clawtrio.clock import Clock, system_clock
from clawtrio.config.load import load_config
from clawtrio.config.resolved import Config
from clawtrio.engine.approvals import Approvals
from clawtrio.engine.core import BeforeCompact, Core
from clawtrio.engine.delivery import Delivery
from clawtrio.engine.engine import Engine
from clawtrio.engine.ledger import Ledger
from clawtrio.engine.prompts import SystemPrompts
from clawtrio.engine.watchdog import Watchdog
from clawtrio.events import SessionChanged
from clawtrio.nursery import open_plain_nursery
from clawtrio.providers.api import Provider
from clawtrio.providers.models import open_models
from clawtrio.queue.lanes import Lanes
from clawtrio.runtimes.choice import Runtimes
from clawtrio.runtimes.meter import Meter
from clawtrio.storage.local.storage import open_local_storage
from clawtrio.tools.api import Tool
from clawtrio.tools.toolbox import open_toolbox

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
    clock: Clock = system_clock,
    paused: bool = False,
) -> AsyncIterator[Engine]:
    """Run an engine on a state directory for the length of an `async with` block.

    `state_dir` is `$OPENCLAW_STATE_DIR` or `~/.openclaw` by default, and need not exist or hold a config file.
    `model` is `"provider/model"`, or a provider of your own. `providers` names such providers for a config to use.
    `config` has the shape of `openclaw.json` and is laid over that file.
    With `paused`, turns wait until `engine.start()`, so that tools and channels can be added before old turns resume.

    Turns that have not ended when the block does are stopped, and carry on when the engine is next opened.
    """
    providers = dict(providers or {})
    if model is not None and not isinstance(model, str):
        providers[OWN_PROVIDER], model = model, f"{OWN_PROVIDER}/model"
    if not isinstance(config, Config):
        folder = None if state_dir is None else Path(state_dir)
        config = await trio.to_thread.run_sync(load_config, folder, _with_model(config or {}, model))
    own = config.own
    async with (
        open_local_storage(config, clock) as storage,
        open_models(config, clock, providers) as models,
        open_toolbox(config, storage, clock) as toolbox,
        AsyncExitStack() as after_tasks,
        open_plain_nursery() as nursery,
    ):
        delivery = Delivery(storage, config.session.send_policy, nursery)
        ledger = Ledger(storage, delivery, clock)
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
            approvals=Approvals(ledger, clock, own.approval_timeout_seconds),
            delivery=delivery,
            before_compact=session_before_compact,
        )
        engine = Engine(core)
        try:
            for tool in tools:
                engine.add_tool(tool)
            await _recover(core, engine)
            if not paused:
                engine.start()
            yield engine
        finally:
            engine._busy.closed = True  # Before the tasks are cancelled.


async def _recover(core: Core, engine: Engine) -> None:
    core.storage.watch_rows(lambda key, change: core.ledger.publish(SessionChanged(key, "", change)))
    await core.meter.load()
    core.delivery.take(await core.storage.outbox())
    await engine._intake.recover()
    core.nursery.start_soon(Watchdog(core, engine._busy).watch)


def _lane_widths(config: Config) -> dict[str, int]:
    agents, cron = config.agents.defaults, config.cron.max_concurrent_runs
    built_in = {"main": agents.max_concurrent, "subagent": agents.subagents.max_concurrent}
    built_in |= {"cron": cron, "cron-nested": cron}
    return {**built_in, "housekeeping": 4, **config.own.lanes}


def _with_model(overrides: Mapping[str, Any], model: str | None) -> Mapping[str, Any]:
    if model is None:
        return overrides
    agents = overrides.get("agents", {})
    defaults = agents.get("defaults", {})
    choice = defaults["model"] if isinstance(defaults.get("model"), Mapping) else {}
    return {**overrides, "agents": {**agents, "defaults": {**defaults, "model": {**choice, "primary": model}}}}
