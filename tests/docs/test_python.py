"""The manual's Python runs. The blocks of a page run in order, and share their names.

Every known provider leads to one model server on loopback. A fragment may use the names of `prelude` without defining
them, and may `await` at its top level.
"""

import ast
import importlib.util
import inspect
import re
from contextlib import AsyncExitStack
from operator import attrgetter
from pathlib import Path

import pytest
import trio

import clawtrio
from clawtrio.providers.catalog import PROVIDERS
from clawtrio.testing import ScriptedModel
from tests.docs.manual import pages_with, pieces
from tests.support.gateway import COMPLETIONS, TOKEN, open_served
from tests.support.model_servers import ANTHROPIC, GEMINI, open_model_server
from tests.support.transcripts import HEADER, jsonl, reply

KNOWN_MODULES = (
    "typing",
    "collections.abc",
    "contextlib",
)
"""A fragment uses their names without importing them."""


def look_up_order(number: int) -> str:
    """Find where an order is."""
    return "In Izmir."


class MyChannel(clawtrio.Channel):
    name = "mine"

    async def listen(self):
        await trio.sleep_forever()

    async def send(self, route, part, key):
        return key


def prelude(home, served):
    modules = map(importlib.import_module, KNOWN_MODULES)
    return {
        **{name: value for module in modules for name, value in vars(module).items() if not name.startswith("_")},
        "clawtrio": clawtrio,
        "trio": trio,
        "look_up_order": look_up_order,
        "MyChannel": MyChannel,
        "state": home / "state",
        "state_dir": home / "state",
        "token": TOKEN,
        "engine": served.engine,
        "gateway": served.gateway,
        "__name__": "__main__",
    }


def write_transcript(text, home):
    """With a reply by the model and on the day that a block looks up."""
    provider, _, model = next(iter(re.findall(r'by_model\["(.+?)"\]', text)), "p/m").partition("/")
    day = next(iter(re.findall(r'by_day\["(.+?)"\]', text)), "2026-07-01")
    entry = reply(100) | {"timestamp": f"{day}T12:00:00.000Z"}
    entry["message"] |= {"provider": provider, "model": model, "timestamp": None}
    (home / "sessions").mkdir(exist_ok=True)
    (home / "sessions/a.jsonl").write_bytes(jsonl(HEADER, entry))


async def run_block(block, names, home, port):
    text = block.text.replace("trio.sleep_forever()", "trio.sleep(0)").replace(":18789", f":{port}")
    if "openai." in text:
        if not importlib.util.find_spec("openai"):  # It is no dependency. tests/peers runs it.
            return
        names["openai"] = importlib.import_module("openai")
    if "read_usage" in text:
        write_transcript(text, home)
    for name in re.findall(r"\bclawtrio\.([\w.]*\w)(?![\w.]* import)", text):  # Also those in a function's body.
        attrgetter(name)(clawtrio)
    code = compile("\n" * (block.line - 1) + text, block.path, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if code.co_flags & inspect.CO_COROUTINE:
        await eval(code, names)
    else:
        await trio.to_thread.run_sync(exec, code, names)  # It may call `trio.run`, or block.


@pytest.mark.parametrize("path", pages_with("python"), ids=lambda path: path.name)
async def test_a_pages_python(path, home, monkeypatch):
    async with AsyncExitStack() as stack:
        server = await stack.enter_async_context(open_model_server(lambda call: call.say("Hello.")))
        for name, known in PROVIDERS.items():
            url = server.url + {ANTHROPIC: "", GEMINI: "/v1beta"}.get(known.api, "/v1")
            monkeypatch.setitem(PROVIDERS, name, known._replace(base_url=url))
            monkeypatch.setenv(known.key_variables[0], "sk-0123456789")
        model = ScriptedModel(otherwise="Hello.")
        served = await stack.enter_async_context(open_served(home / "served", COMPLETIONS, model))
        names = prelude(home, served)
        for block in pieces("python", path=path):
            await run_block(block, names, home, served.port)
            if outcome := "turn" in names and await names.pop("turn").outcome():
                assert outcome.status != "failed", f"{block} {outcome.reason}"
        for name, test in names.items():
            if name.startswith("test_"):
                await test(Path(home, name))
