"""The cost of a message in the lanes and the queue alone, with few sessions and many, and in a long queue.

    python bench/lanes.py

Every session has a task that waits for a lane of width four, and a message that waits in its inbox. The clock starts
once each has had one message served, so making the tasks is not counted.
"""

import time

import trio

from clawtrio.envelope import Inbound
from clawtrio.queue.inbox import Inbox
from clawtrio.queue.lanes import Lanes
from clawtrio.queue.settings import QueueRules

MESSAGES = 300_000
RULES = QueueRules("followup", 500, 20, "summarize")


async def microseconds_a_message(sessions):
    lanes, served, marks = Lanes({"main": 4}), 0, []

    async def serve(key):
        nonlocal served
        inbox = Inbox()
        while True:
            message = Inbound(run_id=f"{key}-{served}", session_key=key, text="hello", accepted_at=0)
            inbox.add(message, RULES, trio.current_time(), message, steerable=True)
            async with lanes.slot("main"):
                assert inbox.take_turn().messages == (message,)
                await trio.lowlevel.checkpoint()
            served += 1
            if served in (sessions, sessions + MESSAGES):
                marks.append(time.process_time())
            if len(marks) == 2:
                nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for number in range(sessions):
            nursery.start_soon(serve, f"agent:main:{number}")
    return (marks[1] - marks[0]) * 1e6 / MESSAGES


def microseconds_behind(waiting, mode):
    """One session, in which `waiting` messages stay ahead of each arrival."""
    inbox, rules = Inbox(), QueueRules(mode, 500, waiting + 1, "summarize")
    messages = [Inbound(run_id=str(n), session_key="k", text="hello", accepted_at=0) for n in range(waiting + MESSAGES)]
    for message in messages[:waiting]:
        inbox.add(message, rules, 0, messages[0], steerable=True)
    began = time.process_time()
    for message in messages[waiting:]:
        inbox.add(message, rules, 0, messages[0], steerable=True)
        inbox.take_turn()
    return (time.process_time() - began) * 1e6 / MESSAGES


if __name__ == "__main__":
    for sessions in (10, 1000, 100_000):
        print(f"{sessions:>7,} sessions: {trio.run(microseconds_a_message, sessions):5.1f} µs a message")
    for waiting in (10, 1000, 100_000):
        costs = ", ".join(f"{microseconds_behind(waiting, mode):.1f} µs ({mode})" for mode in ("followup", "steer"))
        print(f"{waiting:>7,} waiting in one session: {costs}")
