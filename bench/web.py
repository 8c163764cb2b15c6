"""How smooth the web page stays: with 10,000 sessions, a 1 GB transcript and a 100 KB reply.

Run from the checkout, with Chromium on PATH: `.venv/bin/python -m bench.web`. Times are CPU time of the page's main
thread, which other load on the machine changes little.
"""

import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.browser import open_browser, open_site, say, store_sessions
from tests.support.transcripts import HEADER, jsonl, reply, said

SECTION = (
    "## A heading\n\nSome **bold** words, `code` and a [link](https://example.com) in a sentence. "
    + "Plain words follow it. " * 8
    + "\n\n- One item\n- Another item\n\n```sh\nls -l\n```\n\n| a | b |\n|---|---|\n| 1 | 2 |\n\n"
)
PAGES = 50
SCROLL_UP = """async (scroller, pages) => {
    const goal = scroller.querySelectorAll(".page").length + pages;
    while (scroller.querySelectorAll(".page").length < goal) {
        scroller.scrollTop = 0;
        await new Promise(requestAnimationFrame);
    }
}"""


def write_transcript(path, size):
    answer = jsonl({**reply(text=SECTION * 10), "id": "a@", "parentId": "q@"})
    pair = jsonl(said("q@", "a!", "Tell me more.")) + answer
    with path.open("wb") as file:
        file.write(jsonl({**HEADER, "id": "long"}, said("a0", None)))
        for number in range(1, size // len(pair)):
            file.write(pair.replace(b"@", b"%d" % number).replace(b"!", b"%d" % (number - 1)))


@contextmanager
def measured(page, name, steps=1):
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})
    yield
    metrics = {metric["name"]: metric["value"] for metric in session.send("Performance.getMetrics")["metrics"]}
    elements = page.evaluate("document.querySelectorAll('*').length")
    print(f"{name:46} {1000 * metrics['TaskDuration'] / steps:7.1f} ms {elements:8,} elements")
    session.detach()


def measure_sessions(page):
    jump = "(list, share) => list.scrollTop = share * list.scrollHeight"
    with measured(page, "10,000 sessions: a jump in the list", 9):
        for tenth in range(1, 10):
            page.get_by_role("navigation").evaluate(jump, tenth / 10)
            page.wait_for_selector(f"[data-key$=':s{tenth * 1000}']")
    with measured(page, "10,000 sessions: a search"):
        page.get_by_role("searchbox").fill("s9999")
        page.wait_for_selector("[data-key$=':s9999']")
    page.get_by_role("searchbox").fill("")  # Or the gateway would go on to index the long transcript.


def measure_reply(page, site):
    text = SECTION * (100_000 // len(SECTION)) + "The end"
    say(page, "Write a lot.")
    call, pieces = site.next_call(), range(0, len(text), 500)
    # The browser's work for a turning spinner is not the page's, and would be counted for each frame.
    page.emulate_media(reduced_motion="reduce")
    with measured(page, "100 KB reply over 10 s: in all"):
        for start in pieces:
            call.part(text[start : start + 500])
            time.sleep(10 / len(pieces))
        page.wait_for_selector(".live p:last-child:text('The end')")
    with measured(page, "100 KB reply: its end"):
        call.finish()
        page.wait_for_selector(".assistant > footer")


def measure_history(page, site):
    with measured(page, "1 GB transcript: opening it"):
        page.goto(f"{site.url}#/chat/agent:main:long")
        page.wait_for_selector(".bubble:text('Tell me more.')")
    for first in range(1, 4 * PAGES, PAGES):
        with measured(page, f"1 GB transcript: each of pages {first} to {first + PAGES - 1}", PAGES):
            page.locator(".scroller").evaluate(SCROLL_UP, PAGES)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = store_sessions(Path(name), {"long": [], **{f"s{number}": [] for number in range(10_000)}})
        write_transcript(folder / "long.jsonl", 2**30)
        with open_browser() as browser, open_site(Path(name)) as site:
            page = browser.new_page()
            page.goto(site.link)
            page.wait_for_selector(".session")
            measure_sessions(page)
            measure_reply(page, site)
            measure_history(page, site)


if __name__ == "__main__":
    main()
