"""A model of your own behind the engine, and messages from people who are not the owner.

It prints:

    customer 1: 1 messages so far, and these tools: opening_hours
    customer 2: 1 messages so far, and these tools: opening_hours
    customer 1: 3 messages so far, and these tools: opening_hours
"""

import tempfile
from collections.abc import Callable

import trio

import clawtrio
from clawtrio.messages import AssistantMessage, Text, Usage


class Counter:
    """A provider is any object with this method. It raises `clawtrio.errors.ModelError` when it has no answer."""

    context_window = 32_000

    async def complete(self, request: clawtrio.Request, on_delta: Callable[[clawtrio.Delta], None]) -> AssistantMessage:
        tools = ", ".join(tool.name for tool in request.tools)
        text = f"{len(request.messages)} messages so far, and these tools: {tools}"
        on_delta(clawtrio.Delta(text))
        model = request.model
        return AssistantMessage(
            content=(Text(text),),
            api=model.api,
            provider=model.provider,
            model=model.id,
            usage=Usage(),
            stop_reason="stop",
        )


@clawtrio.tool(owner_only=False)
async def opening_hours(day: str) -> str:
    """When the shop is open on a day of the week."""
    return "closed" if day == "Sunday" else "9 to 5"


async def main(state_dir: str) -> None:
    only_ours = {"tools": {"allow": ["opening_hours"]}}
    async with clawtrio.open_engine(state_dir, model=Counter(), tools=[opening_hours], config=only_ours) as engine:
        for customer in (1, 2, 1):
            sender = clawtrio.Sender(id=f"shop:{customer}")
            turn = await engine.submit(f"shop:direct:{customer}", "Hello", sender=sender, commands=False)
            print(f"customer {customer}:", (await turn.outcome()).text)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        trio.run(main, folder)
