"""Background work does not give a guest's words the owner's tools unasked."""

import pytest
import trio

from clawtrio.envelope import TurnOptions
from clawtrio.testing import call
from tests.support.background import CHAT
from tests.support.world import GUEST

GROUP = "agent:main:chat:group:7"


async def use_in_group(world, tool, **arguments):
    """The tool is granted to guests, so that this first call needs no approval."""
    await world.start({"clawtrio": {"guestTools": [tool]}})
    await world.use(tool, GROUP, {"route": CHAT, "options": TurnOptions(supervised=True)}, **arguments)


async def writes_unasked(world, held):
    held.answer(call("write", path="note.txt", content="x"))
    await trio.sleep(1)
    return (world.workspace / "note.txt").exists()


@pytest.mark.parametrize(("context", "unasked"), [("fork", False), ("isolated", True)])
async def test_a_child(world, context, unasked):
    await use_in_group(world, "sessions_spawn", task="dig", context=context)
    assert await writes_unasked(world, await world.call_of("dig")) == unasked


async def test_the_turn_that_brings_a_result(world):
    await use_in_group(world, "sessions_spawn", task="dig")
    (await world.call_of("dig")).answer("found gold")
    assert not await writes_unasked(world, await world.call_of("found gold"))


@pytest.mark.parametrize(("field", "unasked"), [("text", False), ("message", True)])
async def test_a_job(world, field, unasked):
    await use_in_group(world, "cron", action="add", job={"schedule": {"everyMs": 60_000}, "payload": {field: "oven"}})
    await world.restart()
    assert await writes_unasked(world, await world.next_call(61)) == unasked


async def test_a_job_of_a_guest_stays_theirs_when_the_owner_changes_it(world):
    await world.start()
    job = await world.automation.jobs.add({"schedule": {"everyMs": 60_000}, "payload": {"message": "x"}}, GUEST)
    await world.use("cron", action="update", jobId=job.id, job={"payload": {"timeoutSeconds": 5}})
    changed = world.automation.jobs.get(job.id)
    assert (changed.payload.timeout_seconds, changed.maker) == (5, GUEST)
