"""Commands that act on the conversation."""

from __future__ import annotations

from contextlib import suppress
from itertools import pairwise
from typing import Final

from clawtrio.engine.commands.call import Call, Forward
from clawtrio.errors import InvalidRequest
from clawtrio.keys import name_of
from clawtrio.messages import UserMessage, text_of

LISTED_ENTRIES: Final = 10


async def stop(call: Call) -> str:
    stopped = await call.session.abort(call.message.sender)
    return f"Stopped {len(stopped)} message{'s' * (len(stopped) > 1)}." if stopped else "There was nothing to stop."


async def steer(call: Call) -> str:
    """With a text, the message is no command: it is queued in steer mode."""
    raise InvalidRequest("Say what the running turn should be told: /steer <message>.")


async def reset(call: Call) -> str | Forward:
    await call.session.reset(keep_choices=False)
    prompt, news = call.arguments, "Started a new session."
    if prompt and call.message.sender.owner:
        first = prompt.split(maxsplit=1)[0]
        with suppress(InvalidRequest):  # Then the first word is not a model, but the start of the prompt.
            row = await call.choose(model=call.core.models.resolve(first, call.agent).ref)
            prompt = prompt.removeprefix(first).lstrip()
            news = f"Started a new session on {row.provider_override}/{row.model_override}."
    return Forward(prompt) if prompt else news


async def compact(call: Call) -> str:
    result = await call.session.compact(call.arguments or None)
    if result is None:
        return "There is nothing to compact."
    return f"Compacted the context from about {result.tokens_before:,} to {result.tokens_after:,} tokens."


async def approve(call: Call) -> str:
    words = call.arguments.lower().split()
    verdicts = {"allow": True, "allow-once": True, "yes": True, "deny": False, "no": False}
    allow = verdicts[words.pop()] if words and words[-1] in verdicts else True
    here = [asked for asked in call.core.approvals.pending() if asked.session_key == call.session.key]
    ids = words or [asked.approval_id for asked in here]
    if len(ids) != 1:
        waiting = "".join(f"\n{asked.approval_id}: {asked.action}" for asked in here) or " Nothing waits for approval."
        raise InvalidRequest(f"Answer /approve <id> or /approve <id> deny.{waiting}")
    call.core.approvals.answer(ids[0], allow, by=call.message.sender)
    return "Approved." if allow else "Denied."


async def branch(call: Call) -> str:
    if call.arguments:
        await call.sessions.branch(call.session.key, call.arguments)
        return f"Went back to {call.arguments}, with a summary of what came after it."
    async with call.session.transcript() as claim:
        items = claim.branch.items.copy()
    places = [
        f'{before.entry_id}  before "{" ".join(text_of(item.message.content).split())[:60]}"'
        for before, item in pairwise(items)
        if isinstance(item.message, UserMessage)
    ]
    if not places:
        return "There is no earlier point to go back to."
    return "\n".join(["Go back with /branch <id>:", *places[-LISTED_ENTRIES:]])


async def fork(call: Call) -> str:
    name = call.arguments or f"{name_of(call.session.key)}:fork:{call.message.run_id[:8]}"
    row = await call.sessions.fork(call.session.key, f"agent:{call.agent.id}:{name}")
    return f"Forked this conversation as {row.key}."
