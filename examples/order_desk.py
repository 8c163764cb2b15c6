"""An agent with one tool of its own, and its events as they happen.

A scripted model plays the part, unless you name a real one: `python order_desk.py anthropic/claude-sonnet-5`.
It prints:

    [look_up_order {'number': 7}]
    Order 7 is in Izmir and arrives on Tuesday.
    answered
"""

import sys
import tempfile

import trio

import clawtrio
from clawtrio.testing import ScriptedModel, call


def look_up_order(number: int) -> dict[str, str]:
    """Find where an order is and when it arrives."""
    return {"order": str(number), "place": "Izmir", "arrives": "Tuesday"}


async def main(state_dir: str) -> None:
    script = ScriptedModel(call("look_up_order", number=7), ["Order 7 is in Izmir ", "and arrives on Tuesday."])
    model = sys.argv[1] if len(sys.argv) > 1 else script
    async with clawtrio.open_engine(state_dir, model=model, tools=[look_up_order]) as engine:
        turn = await engine.submit("agent:main:main", "Where is order 7?")
        async for event in turn.events():
            match event:
                case clawtrio.events.ToolStarted():
                    print(f"[{event.name} {event.arguments}]")
                case clawtrio.events.TextDelta():
                    print(event.text, end="", flush=True)
        outcome = await turn.outcome()
        print(f"\n{outcome.status}", outcome.reason or "")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        trio.run(main, folder)
