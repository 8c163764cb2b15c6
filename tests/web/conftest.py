from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from tests.support.browser import CHROMIUM, open_browser, open_site

expect.set_options(timeout=15_000)


@pytest.fixture(scope="module")
def browser():
    """Not for the session: while Playwright is open, its thread looks like an asyncio program to other tests."""
    if CHROMIUM is None:
        pytest.skip("The web page is tested in Chromium, and there is no `chromium` on PATH.")
    with open_browser() as browser:
        yield browser


@pytest.fixture
def start(browser, tmp_path):
    with ExitStack() as stack:
        yield lambda *settings: stack.enter_context(open_site(tmp_path, *settings))


@pytest.fixture
def visit(browser):
    """Opens a page in a fresh profile. An error, a breach of policy or an outside request fails the test."""
    contexts, complaints = [], []

    def on_console(message):
        is_refused_socket = message.text.startswith(
            "WebSocket connection to"
        )  # The browser's, while a gateway is down.
        if message.type in ("error", "warning") and not is_refused_socket:
            complaints.append(message.text)

    def visit(url, prepare=lambda page: None, **options):
        contexts.append(browser.new_context(**options))
        page, own = contexts[-1].new_page(), (url.partition("#")[0], "data:")
        page.set_default_timeout(15_000)
        page.on("console", on_console)
        page.on("pageerror", complaints.append)
        page.on("request", lambda request: request.url.startswith(own) or complaints.append(request.url))
        prepare(page)
        page.goto(url)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert not complaints
