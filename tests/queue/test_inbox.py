import sys

import pytest

from clawtrio.envelope import Attachment, Inbound
from clawtrio.queue.inbox import Inbox
from clawtrio.queue.settings import QueueRules


def lines_run(work):
    lines = 0

    def count(*_):
        nonlocal lines
        lines += 1
        return count

    before = sys.gettrace()
    sys.settrace(count)
    try:
        work()
    finally:
        sys.settrace(before)
    return lines


@pytest.mark.parametrize("drop", ["summarize", "old", "new"])
@pytest.mark.parametrize("mode", ["steer", "followup"])
def test_a_message_takes_the_same_steps_however_many_wait(mode, drop):
    def steps_behind(waiting):
        inbox, rules = Inbox(), QueueRules(mode, 500, waiting, drop)
        active, *earlier, last = (
            Inbound(run_id=str(n), session_key="k", text="hi", accepted_at=0) for n in range(waiting + 2)
        )
        for message in earlier:
            inbox.add(message, rules, 0, active, steerable=True)

        def work():
            inbox.add(last, rules, 0, active, steerable=True)
            inbox.can_steer(active)
            inbox.remove(inbox.find([earlier[-1].run_id]))
            inbox.take_turn()

        return lines_run(work)

    assert steps_behind(1000) == steps_behind(10)


@pytest.mark.parametrize(("mode", "cap"), [("collect", 20), ("followup", 1), ("steer", 1)])
def test_messages_too_large_for_one_entry_are_not_joined(mode, cap):
    inbox, rules = Inbox(), QueueRules(mode, 0, cap, "summarize")
    photo = Attachment(data=bytes(8 * 2**20), mime_type="image/png")
    active, *sent = (
        Inbound(run_id=str(n), session_key="k", text="hi", images=(photo,), accepted_at=0) for n in range(5)
    )
    for message in sent:
        inbox.add(message, rules, 0, active, steerable=True)
    batches = inbox.take_steering(active)
    while inbox:
        batches.append(inbox.take_turn())
    run_ids = ["".join(message.run_id for message in batch.messages) for batch in batches]
    assert run_ids == (["12", "34"] if mode == "collect" else ["12", "3", "4"])
