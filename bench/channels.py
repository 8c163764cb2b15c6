"""What a chat message costs, from its arrival to the sent reply, on the fake of each service and an instant model.

Run from the checkout: `.venv/bin/python -m bench.channels [service ...]`. A row gives the gateway's CPU time without
the fake's, the time on the clock with it, and the longest step for which the gateway held the event loop. The second
table is splitting and markup alone, on hostile text: a ratio far above 10 means that the cost is not linear.
"""

import logging
import re
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import trio

from clawtrio.channels.markup import with_spans
from clawtrio.channels.splitting import Limit, into_parts, last_paragraph_end
from clawtrio.nursery import open_plain_nursery
from clawtrio.testing import call
from tests.channels.scene import Scene
from tests.channels.services import SERVICES

SECTION = (
    "## A heading\n\nSome **bold** words, `code` and a [link](https://example.com) in a *sentence*. Ünïcödé 😀.\n\n"
    "- One item\n- Another ~~item~~\n\n```sh\nls -l\n```\n\n| a | b |\n|---|---|\n| 1 | 2 |\n\n"
)
CHATS = 100
HOSTILE = {
    "prose": "Plain words follow it. ",
    "heavy markup": SECTION,
    "one word": "x",
    "stars": "*",
    "open emphasis": "*a _b ",
    "open brackets": "[",
    "open links": "[a](",
    "backticks": "`a``b",
    "quotes": "> ",
    "ampersands": "&",
    "accents": "\u0301",
    "flags": "🇹🇷",
    "blank code blocks": "```\n\n```\n",
}


class Meter(trio.abc.Instrument):
    """Tells the steps of the fake's tasks, and of the one that drives it, from the gateway's."""

    def __init__(self, fakes_nursery):
        self._nursery = fakes_nursery
        self._fake_s = self._longest_s = self._began_s = 0

    def before_task_step(self, task):
        self._began_s = time.thread_time()

    def after_task_step(self, task):
        took_s = time.thread_time() - self._began_s
        is_driver = task is self._nursery.parent_task
        while task and task.parent_nursery is not self._nursery:
            task = task.parent_nursery and task.parent_nursery.parent_task
        if task or is_driver:
            self._fake_s += took_s
        else:
            self._longest_s = max(self._longest_s, took_s)

    @contextmanager
    def row(self, name, count=1):
        self._fake_s = self._longest_s = 0
        self._began_s = time.thread_time()
        cpu_s, wall_s = time.process_time(), time.perf_counter()
        yield
        cpu_s, wall_s = time.process_time() - cpu_s - self._fake_s, time.perf_counter() - wall_s
        print(f"  {name:34}{1000 * cpu_s / count:9.1f}{1000 * wall_s / count:9.1f}{1000 * self._longest_s:9.1f}")


def reply_to(request):
    content = request.messages[-1].content
    text = content if isinstance(content, str) else content[0].text
    if text.endswith("Send the file"):
        return call("message", media="b.zip")
    asked = re.search(r"sections (\d+)", text)
    return SECTION * int(asked[1] if asked else 0) + "The end"


async def answered(fake, people, text="Hello", **options):
    """Each of `people` writes at once."""
    fake.shown.clear()
    for who in people:
        fake.say(who, text, **options)
    with trio.fail_after(60):
        await fake.wait_for(lambda: sum(shown.text.endswith("The end") for shown in fake.shown) == len(people))


async def measure_service(service, folder):
    fake = service()
    fake.folder, fake.PAGE = folder, 100
    fake.add_people(CHATS)
    scene = Scene(fake, folder / "state")
    config = {"messages": {"queue": {"mode": "followup", "cap": 1000}}}
    async with open_plain_nursery() as nursery:
        await fake.start(nursery)
        trio.lowlevel.add_instrument(meter := Meter(nursery))
        async with scene.running(config, dmPolicy="open", allowFrom=["*", fake.users["owner"]]):
            scene.model.otherwise = reply_to
            with meter.row("the first message"):
                await answered(fake, ["owner"])
            with meter.row("a short message", 20):
                for _ in range(20):
                    await answered(fake, ["owner"])
            for size in (1, 10):
                with meter.row(f"a reply of {4 * size} KB of markup"):
                    await answered(fake, [f"p{size}"], f"sections {4000 * size // len(SECTION)}")
                with meter.row(f"each of {10 * size} chats at once", 10 * size):
                    await answered(fake, [f"p{number}" for number in range(CHATS)][-10 * size :])
                with meter.row(f"each of a backlog of {10 * size}", 10 * size):
                    await answered(fake, ["ann"] * 10 * size)
                file = ("a.zip", "application/zip", bytes(2_000_000 * size))
                with meter.row(f"receiving a file of {2 * size} MB"):
                    await answered(fake, ["bob"], file=file)
                (scene.state / "workspace" / "b.zip").write_bytes(file[2])
                with meter.row(f"sending a file of {2 * size} MB"):
                    await answered(fake, ["owner"], "Send the file")
                assert fake.uploads.pop()[2] == file[2]
            if fake.can_edit:
                await measure_drafts(scene, meter)
            await scene.settled()
        trio.lowlevel.remove_instrument(meter)
    assert fake.violations == []


async def measure_drafts(scene, meter):
    fake, scene.model.otherwise = scene.fake, None
    fake.shown.clear()
    held = await scene.begin("owner", "Hello")
    held.stream(SECTION * (40_000 // len(SECTION)) + "The end")
    await fake.wait_for(lambda: fake.shown and fake.shown[-1].text.endswith("The end"))
    with meter.row("ending a draft of 40 KB"):
        held.answer(".")
        await fake.wait_for(lambda: fake.shown[-1].text.endswith("The end."))


def measure_text():
    def cost_ms(text):
        began_s = time.process_time()
        list(into_parts(text, Limit(4096), partial(with_spans, links=True)))
        last_paragraph_end(text, 0)
        return 1000 * (time.process_time() - began_s)

    print(f"{'CPU ms for characters':36}{'10,000':>9}{'100,000':>9}{'ratio':>9}")
    for name, piece in HOSTILE.items():
        small, large = (cost_ms(piece * (size // len(piece)) + "a") for size in (10_000, 100_000))
        print(f"  {name:34}{small:9.1f}{large:9.1f}{large / small:9.1f}")


def main():
    logging.disable(logging.WARNING)  # A fake hangs up at the end of its scene.
    for service in SERVICES:
        if service.name in sys.argv[1:] or not sys.argv[1:]:
            print(f"{service.name:36}{'CPU ms':>9}{'clock':>9}{'step':>9}")
            with tempfile.TemporaryDirectory() as folder:
                trio.run(measure_service, service, Path(folder))
    measure_text()


if __name__ == "__main__":
    main()
