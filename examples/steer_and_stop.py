"""Steering a turn while it runs, stopping one, and sharing a lane with the engine.

It prints:

    The model now reads: Make it Friday.
    The first turn: Booked for Thursday. / Moved to Friday.
    The second was answered by the first: True
    Stopped: aborted by user
"""

import tempfile

import trio

import clawtrio
from clawtrio.testing import ScriptedModel


async def main(state_dir: str) -> None:
    model = ScriptedModel()  # With no script, each call waits until it is answered below.
    async with clawtrio.open_engine(state_dir, model=model) as engine:
        first = await engine.submit("trip", "Book a table for Thursday.")
        call = await model.next_call()
        second = await engine.submit("trip", "Make it Friday.")
        call.answer("Booked for Thursday.")
        call = await model.next_call()
        print("The model now reads:", call.news.partition("] ")[2])  # After the time stamp.
        call.answer("Moved to Friday.")
        print("The first turn:", (await first.outcome()).text.replace("\n\n", " / "))
        print("The second was answered by the first:", (await second.outcome()).answered_by == first.run_id)

        async with engine.lane("reports"):  # A lane that is not configured has one place, and now it is taken.
            report = await engine.submit("weekly", "Write the report.", options=clawtrio.TurnOptions(lane="reports"))
            await engine.abort("weekly", report.run_id)
        outcome = await report.outcome()
        print(f"Stopped: {outcome.status} by {outcome.reason}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        trio.run(main, folder)
