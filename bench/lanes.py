"""The cost of a message in the lanes and the queue alone, with few sessions and with many.

    python bench/lanes.py

Every session has a task that waits for a lane of width four, and a message that waits in its inbox.
"""

import gc
import time

import trio

from clawtrio.envelope import Inbound
from clawtrio.queue.inbox import Inbox
from clawtrio.queue.lanes import Lanes
from clawtrio.queue.settings import QueueRules

MESSAGES = 300_000
RULES = QueueRules(mode="followup")


async def serve(lanes, key, count):
    inbox = Inbox()
    for number in range(count):
        message = Inbound(run_id=f"{key}-{number}", session_key=key, text="hello", accepted_at=0)
        inbox.add(message, RULES, trio.current_time(), message, steerable=True)
        async with lanes.slot("main"):
            assert inbox.take_turn().messages == (message,)
            await trio.lowlevel.checkpoint()


async def microseconds_a_message(sessions):
    lanes, began = Lanes({"main": 4}), time.process_time()
    async with trio.open_nursery() as nursery:
        for number in range(sessions):
            nursery.start_soon(serve, lanes, f"agent:main:{number}", MESSAGES // sessions)
    return (time.process_time() - began) * 1e6 / MESSAGES


if __name__ == "__main__":
    for sessions in (10, 1000, 100_000):
        gc.collect()
        print(f"{sessions:>7,} sessions: {trio.run(microseconds_a_message, sessions):5.1f} µs a message")
