"""The built-in agent loop: ask the model, run its tools, and go round until it answers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final

import trio

from clawtrio.errors import ModelError
from clawtrio.messages import AssistantMessage, ToolCall
from clawtrio.providers.api import Request
from clawtrio.runtimes.api import Conversation, Job
from clawtrio.runtimes.meter import Meter, out_of_steps

FAST_AUTO_S: Final = 60


class EmbeddedRuntime:
    steerable, keeps_context = True, False

    def __init__(self, meter: Meter, max_steps: int) -> None:
        self._meter, self._max_steps = meter, max_steps

    async def run(self, job: Job, conversation: Conversation) -> None:
        spent_usd, began_s = 0.0, trio.current_time()
        for steps_left in reversed(range(self._max_steps)):
            self._meter.check_run(spent_usd)
            answer = await self._ask(job, conversation, _is_fast(job, trio.current_time() - began_s))
            spent_usd += answer.usage.cost.total
            conversation.add(answer)
            if calls := answer.tool_calls:
                # Saved before, so that a crash cannot run a tool twice, and after, so that it cannot lose a result.
                await conversation.save()
                await _call_tools(job, conversation, calls)
                if steps_left:
                    conversation.take_steering()
                await conversation.save()
            elif not steps_left or not conversation.take_steering(closing=True):
                return
        raise out_of_steps(self._max_steps)

    async def _ask(self, job: Job, conversation: Conversation, fast: bool | None) -> AssistantMessage:
        while True:  # `make_room` gives up after a few attempts.
            prompt = await conversation.prompt()
            request = Request(
                model=job.models[0],
                system=job.system,
                messages=prompt.messages,
                tools=job.tools,
                thinking=job.thinking,
                max_tokens=prompt.max_tokens,
                fast=fast,
            )
            try:
                return await self._meter.complete(
                    job.models, request, conversation.show, on_retry=conversation.take_back, profile=job.auth_profile
                )
            except ModelError as refusal:
                if refusal.fault != "overflow":
                    raise
                said = str(refusal)
            try:
                await conversation.make_room()
            except ModelError as error:
                raise ModelError(f"{error} The provider said: {said}", error.fault) from None


def _is_fast(job: Job, elapsed_s: float) -> bool | None:
    params = job.models[0].params
    mode = params.get("fastMode") if job.fast_mode is None else job.fast_mode
    if mode == "auto":
        cutoff_s = params.get("fastAutoOnSeconds")
        return elapsed_s < (cutoff_s if isinstance(cutoff_s, int | float) else FAST_AUTO_S)
    return mode if isinstance(mode, bool) else None


async def _call_tools(job: Job, conversation: Conversation, calls: Sequence[ToolCall]) -> None:
    sequential = {tool.name for tool in job.tools if tool.sequential}
    if len(calls) == 1 or any(call.name in sequential for call in calls):
        for call in calls:
            await conversation.call_tool(call)
    else:
        async with trio.open_nursery() as batch:
            for call in calls:
                batch.start_soon(conversation.call_tool, call)
