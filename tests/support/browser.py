"""Chromium, and what it talks to: a gateway process and a model server.

Playwright has no Trio API, so its user is a plain function and the servers run on a Trio loop in a thread.
"""

import json
import shutil
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import trio
from playwright.sync_api import sync_playwright

from tests.support.gateway import TOKEN, merged, open_process
from tests.support.model_servers import open_model_server
from tests.support.transcripts import HEADER, jsonl

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
DEFAULTS = {"agents": {"defaults": {"skipBootstrap": True}}, "messages": {"queue": {"debounceMs": 0}}}


@contextmanager
def open_browser():
    with sync_playwright() as playwright:
        # Playwright's default is a flag that hides scrollbars, which users have.
        browser = playwright.chromium.launch(executable_path=CHROMIUM, ignore_default_args=["--hide-scrollbars"])
        yield browser
        browser.close()


class Blocking:
    """An object of the Trio loop, with methods that block."""

    def __init__(self, target, token):
        self.target, self.token = target, token

    def __getattr__(self, name):
        value = getattr(self.target, name)
        if not callable(value):
            return value
        return lambda *args, **named: trio.from_thread.run(partial(value, *args, **named), trio_token=self.token)


@contextmanager
def in_thread(manager):
    """Enter an async context manager on a loop of its own."""
    entered, leave = Future(), trio.Event()

    async def hold():
        try:
            async with manager as value:
                entered.set_result(Blocking(value, trio.lowlevel.current_trio_token()))
                await leave.wait()
        except Exception as error:
            if entered.done():
                raise
            entered.set_exception(error)

    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(trio.run, hold)
        value = entered.result()
        try:
            yield value
        finally:
            value.token.run_sync_soon(leave.set)
            held.result()


class Site:
    """A gateway that can be killed and started again on its port. Its model waits for the test to answer."""

    def __init__(self, state_dir, model, config):
        self.state_dir, self.model, self.port = state_dir, model, 0
        models = model.target.config(input=["text", "image"], cost={"input": 3, "output": 15})
        self._config = merged(merged(models, DEFAULTS), config)
        self._running = ExitStack()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/"

    @property
    def link(self):
        return f"{self.url}#token={TOKEN}"

    def start(self):
        gateway = self._running.enter_context(in_thread(open_process(self.state_dir, self._config, self.port)))
        self.port = gateway.port
        self.client = Blocking(gateway.connect(), gateway.token)

    def kill(self):
        self._running.close()

    def next_call(self):
        return Blocking(self.model.next_call(), self.model.token)


@contextmanager
def open_site(state_dir, config=None, database_url=None):
    if database_url:
        (state_dir / "clawtrio").mkdir()
        database = {"url": database_url, "leaseSeconds": 1}
        (state_dir / "clawtrio/config.json5").write_text(json.dumps({"database": database}))
    with in_thread(open_model_server()) as model:
        site = Site(state_dir, model, config or {})
        site.start()
        try:
            yield site
        finally:
            site.kill()


def say(page, text):
    field = page.get_by_role("textbox", name="Message")
    field.fill(text)
    field.press("Enter")


def store_sessions(state_dir, transcripts, **rows):
    """`transcripts` are lists of entries by short key. `rows` are more fields of some of the sessions."""
    folder = state_dir / "agents/main/sessions"
    folder.mkdir(parents=True)
    store = {}
    for age, (key, entries) in enumerate(transcripts.items()):
        store[f"agent:main:{key}"] = {"sessionId": key, "updatedAt": int(time.time() - age) * 1000, **rows.get(key, {})}
        if entries:
            (folder / f"{key}.jsonl").write_bytes(jsonl({**HEADER, "id": key}, *entries))
    (folder / "sessions.json").write_text(json.dumps(store))
    return folder
