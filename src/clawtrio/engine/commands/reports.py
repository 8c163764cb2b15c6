"""Commands that only report."""

from __future__ import annotations

from datetime import timedelta

import trio

from clawtrio import __version__
from clawtrio.context.compaction import reserve_tokens
from clawtrio.context.estimate import context_tokens, estimate_text
from clawtrio.context.silence import visible_text
from clawtrio.context.view import model_messages
from clawtrio.engine.choices import job_for, models_for, rules_for, thinking_for
from clawtrio.engine.commands.call import Call
from clawtrio.engine.commands.settings import level
from clawtrio.engine.supervision import mark_of
from clawtrio.errors import InvalidRequest, ModelError
from clawtrio.messages import UserMessage, text_of
from clawtrio.providers.api import Request


async def status(call: Call) -> str:
    row, session = call.row, call.session
    uptime = timedelta(seconds=round(trio.current_time() - call.core.started_s))
    doing = "running" if session.run and session.run.is_active else "waiting" if session.has_turns else "idle"
    lines = [f"clawtrio {__version__}, up {uptime}", f"Session: {session.key} ({doing})"]
    try:
        model = models_for(call.core, call.agent, row)[0]
    except ModelError as error:
        lines.append(f"Model: none. {error}")
    else:
        used = row.total_tokens if row else 0
        lines.append(f"Model: {model.ref}")
        lines.append(f"Context: {used:,} of {model.context_window:,} tokens ({used / model.context_window:.0%})")
    if row:
        cost = row.stored.get("estimatedCostUsd")
        price = f", ${cost:.4f}" if isinstance(cost, float) and cost else ""
        lines.append(f"Last run: {row.input_tokens:,} tokens in, {row.output_tokens:,} out{price}")
        lines.append(f"Compactions: {row.compaction_count}")
    if mark := mark_of(row):
        lines.append(f"Supervised until /new: others wrote here, so the owner's tools need approval in {mark} turns")
    verbose = (row and row.verbose_level) or call.agent.verbose_default or "off"
    lines.append(f"Thinking: {thinking_for(call.agent, row)}. Verbose: {verbose}")
    lines.append(f"Queue: {rules_for(call.core, call.message, row)}; {len(session.inbox)} waiting")
    return "\n".join(lines)


async def context(call: Call) -> str:
    async with call.session.transcript() as claim:
        job = await job_for(call.core, call.message, claim.row)
        total, count = context_tokens(claim.branch, job.overhead_tokens), len(claim.branch.items)
    system, window = estimate_text(job.system), job.models[0].context_window
    threshold = window - reserve_tokens(call.agent.compaction, window)
    return (
        f"Context: about {total:,} of {window:,} tokens. It is compacted above {threshold:,}.\n"
        f"System prompt with workspace files: {system:,}\n"
        f"Tools ({', '.join(tool.name for tool in job.tools) or 'none'}): {job.overhead_tokens - system:,}\n"
        f"{count} messages: {max(0, total - job.overhead_tokens):,}"
    )


async def usage(call: Call) -> str:
    if call.arguments.lower() not in ("", "cost"):
        return await level("responseUsage", "The usage line under replies")(call)
    if call.row is None:
        return "This session has used nothing yet."
    totals = await call.core.storage.usage(call.row)
    return (
        f"This session: {totals.input:,} tokens in, {totals.output:,} out, {totals.cache_read:,} read from the cache "
        f"and {totals.cache_write:,} written to it; ${totals.cost:.4f}.\n"
        "/usage tokens or /usage full adds a line to each reply, and /usage off removes it."
    )


async def side_question(call: Call) -> str:
    """Asks the model about the conversation without adding to it, or waiting for its running turn."""
    if not call.arguments:
        raise InvalidRequest("Say what you want to know: /btw <question>.")
    now = call.core.clock()
    async with call.session.transcript() as claim:
        job = await job_for(call.core, call.message, claim.row)
        earlier = model_messages(claim.branch, call.agent, job.models[0].context_window, now)
    question = UserMessage(f"A side question. Answer it briefly, and call no tool: {call.arguments}", now)
    request = Request(model=job.models[0], system=job.system, messages=[*earlier, question], tools=job.tools)
    answer = await call.core.meter.complete(job.models, request, lambda _: None, profile=job.auth_profile)
    return visible_text(text_of(answer.content)) or "The model could not answer that without a tool."


async def whoami(call: Call) -> str:
    sender = call.message.sender
    return f"You are {sender.id} on {call.message.route.channel}, {'the owner' if sender.owner else 'a guest'}."
