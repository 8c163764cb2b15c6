"""Commands that show or change a session's settings."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Final

from clawtrio.engine.choices import LEVELS, models_for, rules_for
from clawtrio.engine.commands.call import Call
from clawtrio.errors import InvalidRequest
from clawtrio.queue.directive import USAGE, find_directive
from clawtrio.queue.settings import as_row_fields

LISTED_MODELS: Final = 40


def level(field: str, title: str) -> Callable[[Call], Awaitable[str]]:
    async def show_or_set(call: Call) -> str:
        if call.arguments:
            row = await call.choose(**{field: call.arguments})
            return f"{title} is now {row.stored.get(field, 'the default')}."
        current = call.row.stored.get(field) if call.row else None
        return f"{title} is {current or 'the default'}. The choices: {', '.join(LEVELS[field])}, default."

    return show_or_set


async def model(call: Call) -> str:
    if call.arguments.lower() not in ("", "list", "status"):
        row = await call.choose(model=call.arguments)
        return f"The model is now {models_for(call.core, call.agent, row)[0].ref}."
    current = models_for(call.core, call.agent, call.row)[0]
    choices = [model.ref for model in call.core.models.available(call.agent)]
    more = [f"and {len(choices) - LISTED_MODELS} more"] if len(choices) > LISTED_MODELS else []
    heading = f"The model is {current.ref}. Change it with /model <name>, or /model default:"
    return "\n".join([heading, *choices[:LISTED_MODELS], *more])


async def queue(call: Call) -> str:
    directive = find_directive(f"/queue {call.arguments}")
    if directive is None or directive.rest:
        raise InvalidRequest(f"That is not a queue setting. Use {USAGE}.")
    if directive.is_empty:
        return f"Queue: {rules_for(call.core, call.message, call.row)}.\nChange it with {USAGE}."
    fields = as_row_fields(directive.options)
    changes = {name: value for name, value in fields.items() if value is not None or directive.reset}
    row = await call.sessions.annotate(call.session.key, changes)
    return f"Queue: {rules_for(call.core, call.message, row)}."
