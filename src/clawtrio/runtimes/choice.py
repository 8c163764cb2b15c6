"""Gives each job to the runtime that its model names, and to the next model's if that fails."""

from __future__ import annotations

from itertools import groupby
from typing import Final

from msgspec import structs

from clawtrio.clock import Clock
from clawtrio.config.models import CliBackend
from clawtrio.config.resolved import Config
from clawtrio.config.tools import PluginEntry
from clawtrio.errors import ClawtrioError, ModelError
from clawtrio.providers.api import Model
from clawtrio.providers.directory import CLAUDE_CLI, CODEX
from clawtrio.runtimes.api import Hosted, Job, Runtime
from clawtrio.runtimes.embedded import EmbeddedRuntime
from clawtrio.runtimes.meter import Meter
from clawtrio.storage.rows import SessionRow
from clawtrio.tools.processes import Processes

HANDED_OVER: Final = "cliSessionRunId"
"""The row's note of the run that another program is working on."""


class Runtimes:
    def __init__(self, config: Config, clock: Clock, meter: Meter, processes: Processes) -> None:
        self.embedded = EmbeddedRuntime(meter, config.own.max_steps)
        self._config, self._clock, self._meter, self._processes = config, clock, meter, processes
        self._made: dict[tuple[str, str], Runtime] = {}

    def keeps_context(self, job: Job) -> bool:
        try:
            return self._of(job.models[0]).keeps_context
        except ModelError:
            return False

    def holds_session(self, row: SessionRow) -> bool:
        """Whether the last answer came from a session of a CLI backend."""
        sessions = row.stored.get("cliSessionIds")
        return isinstance(sessions, dict) and row.model_provider != CODEX and row.model_provider in sessions

    async def run(self, job: Job, conversation: Hosted) -> None:
        context = conversation.tool_context()
        if context.row.stored.get(HANDED_OVER) == context.message.run_id:
            raise ClawtrioError(
                "The gateway went down while another program was working on this message. It was not run again, "
                "since part of it may have been done. Send a message to carry on."
            )
        failures: list[ModelError] = []
        # The embedded loop does its own failover, so it gets neighbouring models together.
        for _, models in groupby(job.models, lambda model: model.runtime and model.ref):
            part = structs.replace(job, models=list(models), fast_mode=context.row.stored.get("fastMode"))
            if failures:
                conversation.take_back()
            try:
                runtime = self._of(part.models[0])
                if not runtime.steerable:
                    conversation.refuse_steering()
                return await runtime.run(part, conversation)
            except ModelError as error:
                failures.append(error)
                if error.fault == "overflow":
                    break
        if len(failures) == 1:
            raise failures[0]
        raise ModelError("\n".join(map(str, failures)), failures[0].fault)

    def _of(self, model: Model) -> Runtime:
        if model.runtime is None:
            return self.embedded
        key = model.agent_id, model.runtime
        if key not in self._made:
            self._made[key] = self._make(*key)
        return self._made[key]

    def _make(self, agent_id: str, name: str) -> Runtime:
        from clawtrio.runtimes.errand import Services

        config = self._config
        services = Services(config, self._clock, self._meter, self._processes)
        backends = {each.lower(): backend for each, backend in config.agent(agent_id).settings.cli_backends.items()}
        if name == CLAUDE_CLI:
            from clawtrio.runtimes.claude import ClaudeRuntime

            return ClaudeRuntime(services, backends.get(name, CliBackend()))
        if name in backends and backends[name].command:
            from clawtrio.runtimes.cli import CliRuntime

            return CliRuntime(services, backends[name])
        if name == CODEX:
            from clawtrio.runtimes.codex import CodexRuntime

            if not config.plugins.permits(CODEX):
                raise ModelError("Codex is switched off under plugins in the config.", "not_found")
            return CodexRuntime(services, config.plugins.entries.get(CODEX, PluginEntry()).config.app_server)
        raise ModelError(f"There is no runtime {name!r}: set agents.defaults.cliBackends.{name}.command.", "not_found")
