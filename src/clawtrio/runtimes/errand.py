"""One turn that is handed to another program: its rights, its environment, its session and its ending."""

from __future__ import annotations

import hashlib
import os
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Final

import msgspec
import trio
from msgspec import Struct, structs

from clawtrio.clock import Clock
from clawtrio.config.resolved import Config
from clawtrio.errors import ModelError, StorageError
from clawtrio.messages import ContextUsage, Cost, Image, Usage
from clawtrio.nursery import open_plain_nursery
from clawtrio.providers.catalog import priced
from clawtrio.runtimes.answers import Answers
from clawtrio.runtimes.api import Hosted, Job
from clawtrio.runtimes.choice import HANDED_OVER
from clawtrio.runtimes.handover import Binding, binding_changes, briefing, is_usable_id, known_count, stored_binding
from clawtrio.runtimes.meter import Meter, out_of_steps
from clawtrio.storage.rows import RowChanges
from clawtrio.tools.approval import verdict_on_any_command
from clawtrio.tools.processes import Processes
from clawtrio.tools.program import RpcClosed
from clawtrio.tools.secrets import child_environment, masked, refresh_secrets

_ITS_OWN_TOOLS: Final = ("read", "write", "edit", "exec")
"""What every such program can do by itself, by the names that the tool policy has for it."""


class Services(Struct, frozen=True):
    config: Config
    clock: Clock
    meter: Meter
    processes: Processes


class Errand:
    def __init__(self, services: Services, job: Job, conversation: Hosted) -> None:
        self.config, self.job, self.conversation = services.config, job, conversation
        self.model, self.context = job.models[0], conversation.tool_context()
        self.name = self.model.runtime or ""
        self.agent = self.config.agent(self.model.agent_id)
        self.answers = Answers(conversation, services.clock, self.name, self.model.id, partial(masked, self.config))
        self.marker = os.urandom(12).hex()
        self.asks_first = True
        """Whether a command needs the owner's approval."""
        self.resumed = stored_binding(self.context.row, self.name)
        self._known = known_count(conversation.branch.items, self.resumed, self.name) if self.resumed else None
        if self._known is None:
            self.resumed = None
        self.usage = Usage()
        """Of the whole turn so far. It counts towards the day's spending however the turn ends."""
        self._steps = 0
        self._services = services
        self._saving = trio.Lock()

    def fail(self, why: str) -> ModelError:
        """A failure after which a fallback may take over."""
        return ModelError(f"{self.name}: {why[-2000:]}")

    def count_call(self, call: Usage, price: Cost) -> None:
        """The program has made one model call."""
        so_far, call = self.usage, priced(call, price)
        self._steps += 1
        self.usage = Usage(
            input=so_far.input + call.input,
            output=so_far.output + call.output,
            cache_read=so_far.cache_read + call.cache_read,
            cache_write=so_far.cache_write + call.cache_write,
            cost=Cost(*map(sum, zip(structs.astuple(so_far.cost), structs.astuple(call.cost), strict=True))),
        )

    def check_limits(self) -> None:
        """Raises `LimitReached` if the program may make no further model call."""
        self._services.meter.check_run(self.usage.cost.total)
        self._services.meter.check_day(self.usage.cost.total)
        if self._steps >= self.config.own.max_steps:
            raise out_of_steps(self._steps)

    def may_use_web(self) -> bool:
        return all(self.agent.tools.permits(name, ("web",)) for name in ("web_search", "web_fetch"))

    def environment(self, own: Iterable[str], cleared: Iterable[str], given: dict[str, str]) -> dict[str, str]:
        """`own` names the secrets that are the program's."""
        environ, dropped = self.config.environ, set(cleared)
        inherited = child_environment(self.config) | {name: environ[name] for name in own if name in environ}
        return {name: value for name, value in inherited.items() if name not in dropped} | given

    async def briefing(self, *, keeps_instructions: bool) -> tuple[str, list[Image]]:
        """With `keeps_instructions`, a session holds on to its first system prompt, so a new one goes in the text."""
        known = (self._known or 0) if self.resumed else 0
        changed = keeps_instructions and self.resumed and self.resumed.instructions_hash != digest(self.job.system)
        return await trio.to_thread.run_sync(
            briefing,
            self.conversation.branch.items[known:],
            self.context.message.run_id,
            self.agent.timezone,
            self.model.context_window * 3 // 4,
            self.job.system if changed else "",
        )

    async def rebind(self, binding: Binding | None) -> None:
        """With None, the next attempt begins a session that is told the whole conversation."""
        self.resumed = binding
        await self.save(binding_changes(self.context.row, self.name, binding))

    async def note_process(self, pid: int) -> None:
        await self._services.processes.journal(self.marker, pid)

    async def save(self, changes: RowChanges | None = None) -> None:
        async with self._saving:
            with trio.CancelScope(shield=True):
                await self.conversation.save(changes)

    async def finish(
        self,
        session_id: str | None,
        last_call: Usage | None = None,
        *,
        tools_hash: str | None = None,
        cost_usd: float = 0.0,
    ) -> None:
        """Store the last answer, and with it the session that now knows the whole conversation."""
        if not self.answers.has_spoken:
            raise self.fail("It gave an empty answer.")
        usage, binding = priced(self.usage, self.model.price), None
        if last_call and last_call.prompt:
            usage = structs.replace(usage, context_usage=ContextUsage("available", last_call.prompt, last_call.context))
        self.answers.close_calls()
        self.answers.add("stop", usage=usage)
        if session_id and is_usable_id(session_id):
            seen = self.conversation.branch.items[-1].entry_id
            binding = Binding(session_id, seen, digest(self.job.system), tools_hash, cost_usd)
        await self.save({**binding_changes(self.context.row, self.name, binding), HANDED_OVER: None})

    @asynccontextmanager
    async def under_way(self, *, can_ask: bool) -> AsyncIterator[trio.Nursery]:
        """`can_ask` is whether the program asks before it runs a command."""
        await self._check_rights(can_ask)
        self.check_limits()
        await refresh_secrets(self.config)
        await self.save({HANDED_OVER: self.context.message.run_id})
        try:
            await self.note_process(0)  # Its marker alone, so that there is no moment at which a crash would lose it.
            async with open_plain_nursery() as nursery:
                nursery.start_soon(self.answers.keep_saving, self.save)
                yield nursery
        except RpcClosed as error:
            raise self.fail(str(error)) from error
        finally:
            self.answers.close_calls()
            with trio.CancelScope(shield=True), suppress(StorageError):
                await self._services.meter.count(priced(self.usage, self.model.price).cost.total)
            await self._services.processes.forget(self.marker)

    async def _check_rights(self, can_ask: bool) -> None:
        offered = {tool.name for tool in self.job.tools}
        verdict = await verdict_on_any_command(self.config, self.context, trusted=not can_ask)
        self.asks_first = verdict != "run"
        if not self.context.message.sender.owner:
            why = "it answers only the owner"
        elif self.context.message.options.supervised:
            why = "it cannot answer in a chat that guests write in"
        elif withheld := [name for name in _ITS_OWN_TOOLS if name not in offered]:
            why = f"it cannot run a turn that may not use {', '.join(withheld)}"
        elif verdict == "refuse" or (self.asks_first and not can_ask):
            why = "it cannot be held to the exec policy"
        elif not can_ask and not self.agent.tools.permits("web_fetch", ("web", "program")):
            why = "it cannot be kept from the web, as the tool policy asks"
        else:
            return
        raise self.fail(f"This program has tools of its own, so {why}. Choose another model.")


def digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:16]
