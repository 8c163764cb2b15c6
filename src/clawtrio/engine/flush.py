"""The memory flush: before a summary, an unseen run in which the model writes down what should outlast it."""

from __future__ import annotations

import logging
from datetime import datetime
from typing import Final

import trio
from msgspec import Struct, structs

from clawtrio.context.compaction import needs_flush
from clawtrio.context.summary import flush_prompts
from clawtrio.context.view import model_messages
from clawtrio.engine.core import Core
from clawtrio.engine.pulse import Pulse
from clawtrio.engine.summaries import preferring
from clawtrio.engine.supervision import mark_of
from clawtrio.engine.tool_context import CallContext
from clawtrio.envelope import Inbound
from clawtrio.errors import ClawtrioError, ModelError
from clawtrio.messages import AssistantMessage, ModelMessage, ToolCall, UserMessage
from clawtrio.providers.api import Delta
from clawtrio.queue.lanes import Slot
from clawtrio.runtimes.api import Job, Prompt
from clawtrio.storage.rows import RowChanges, SessionRow
from clawtrio.tools.api import Tool
from clawtrio.tools.toolbox import Toolbox
from clawtrio.transcript.branch import Branch

log = logging.getLogger("clawtrio.engine")

MAX_FAILURES: Final = 3


class Snapshot(Struct, frozen=True):
    """A session as its last run left it. Housekeeping works on this while the conversation goes on."""

    message: Inbound
    job: Job
    row: SessionRow
    branch: Branch
    tokens: int
    transcript_bytes: int


def flush_is_due(core: Core, snapshot: Snapshot) -> bool:
    agent, window = core.agent(snapshot.row.key), snapshot.job.models[0].context_window
    return (
        needs_flush(snapshot.tokens, snapshot.row, agent.compaction, window, transcript_bytes=snapshot.transcript_bytes)
        and not mark_of(snapshot.row)  # A stranger's words must not be written into the owner's memory.
        and agent.workspace_access == "rw"
        and agent.tools.permits("memory_search", ("memory",))
    )


async def flush_memory(core: Core, snapshot: Snapshot, slot: Slot) -> RowChanges:
    """Returns what the row should say about it. A failure is only counted."""
    row, now = snapshot.row, core.clock()
    agent = core.agent(row.key)
    today = datetime.fromtimestamp(now / 1000, agent.timezone).date().isoformat()
    question, instructions = flush_prompts(agent.compaction, today)
    job = structs.replace(
        snapshot.job,
        models=preferring(core, agent, agent.compaction.memory_flush.model, snapshot.job.models),
        system=f"{snapshot.job.system}\n\n{instructions}",
        tools=core.toolbox.flush_tools(agent, today),
    )
    messages = [*model_messages(snapshot.branch, agent, job.models[0].context_window, now), UserMessage(question, now)]
    context = CallContext(core, snapshot.message, row, slot, Pulse(), lambda _: None)
    done = {"memoryFlushCompactionCount": row.compaction_count, "memoryFlushFailureCount": None}
    try:
        with trio.fail_after(agent.compaction.timeout_seconds):
            await core.runtimes.embedded.run(job, _Aside(core.toolbox, job.tools, context, messages))
    except (ClawtrioError, trio.TooSlowError) as error:
        log.warning("The memory flush of %s failed: %s", row.key, str(error) or "it took too long")
        earlier = row.stored.get("memoryFlushFailureCount")
        failures = earlier + 1 if isinstance(earlier, int) else 1
        return done if failures >= MAX_FAILURES else {"memoryFlushFailureCount": failures}
    return {**done, "memoryFlushAt": core.clock()}


class _Aside:
    """A `Conversation` that nobody sees and nothing stores."""

    def __init__(
        self, toolbox: Toolbox, tools: tuple[Tool, ...], context: CallContext, messages: list[ModelMessage]
    ) -> None:
        self._toolbox, self._tools, self._context, self._messages = toolbox, tools, context, messages

    async def prompt(self) -> Prompt:
        return Prompt(tuple(self._messages))

    def add(self, answer: AssistantMessage) -> None:
        self._messages.append(answer)

    async def call_tool(self, call: ToolCall) -> None:
        self._messages.append(await self._toolbox.call(self._tools, call, self._context))

    async def make_room(self) -> None:
        raise ModelError("The conversation is too long for it.", "overflow")

    def take_steering(self, closing: bool = False) -> list[str]:
        return []

    def show(self, delta: Delta) -> None: ...
    def take_back(self) -> None: ...
    async def save(self) -> None: ...
