"""Stores a state directory that has one of everything in it, for later releases to open.

At each release that changes a format: `python -m tests.releases.sample`. An earlier sample is never made again.
"""

import tarfile
import tempfile
from pathlib import Path

import trio

import clawtrio
from clawtrio.testing import ScriptedModel, call
from tests.support.gateway import MAIN, READ, Device, open_served

NOW_MS = 1_799_000_000_000
ROUTE = clawtrio.Route(channel="pigeon", to="Loft/7", thread_id="t")
GUEST = clawtrio.Sender(id="shop:42", name="Ada")
IMAGE = clawtrio.Attachment(data=b"\x89PNG\r\n\x1a\nnot much of one", mime_type="image/png")
CONFIG = {"agents": {"defaults": {"compaction": {"keepRecentTokens": 1}}}}


def open_gateway(state, model):
    def look_up() -> str:
        """Find the order."""
        return "In Izmir."

    return open_served(state, CONFIG, model, tools=[look_up], clock=lambda: NOW_MS)


async def fill(state):
    model = ScriptedModel(
        "Noted.", "Noted too.", "A summary.", call("look_up"), "It is in Izmir.", "Sent.", "All well."
    )
    async with open_gateway(state, model) as served:
        engine = served.engine

        async def ask(key, text, **options):
            assert (await (await engine.submit(key, text, **options)).outcome()).status == "answered"

        await ask(MAIN, "The first thing.")
        await ask(MAIN, "The second thing.")
        assert await engine.sessions.compact(MAIN)
        await ask(MAIN, "Where is it?", run_id="answered")
        await ask("undelivered", "Write to the loft.", route=ROUTE)
        await engine.sessions.patch(MAIN, {"label": "Home"})
        await served.connect(device=Device(), scopes=[READ], signing={"signed_at": NOW_MS})
        client = await served.connect()
        job = await client.call("cron.add", name="Brief", schedule={"expr": "0 7 1 1 *"}, payload={"message": "Well?"})
        await client.call("cron.run", id=job["id"])
        await client.event("cron", lambda event: event["action"] == "finished")
        await engine.submit("waiting", "Cut short.", run_id="running", sender=GUEST, images=[IMAGE])
        await model.next_call()
        options, queue = clawtrio.TurnOptions(instructions="Be brief."), clawtrio.QueueOptions(mode="followup")
        await engine.submit("waiting", "Behind it.", run_id="queued", options=options, queue=queue)


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        trio.run(fill, Path(folder))
        with tarfile.open(Path(__file__).with_name(f"{clawtrio.__version__}.tar.xz"), "x:xz") as archive:
            archive.add(folder, ".", filter=without_owner)
