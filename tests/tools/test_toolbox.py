import dataclasses
import enum
import functools
import json
import random
import subprocess
import sys
import threading
from datetime import date
from typing import Annotated, Literal

import msgspec
import pytest
import trio

from clawtrio.errors import InvalidRequest, ToolError
from clawtrio.messages import Image, Text, ToolCall, text_of
from clawtrio.tools.api import ToolContext
from clawtrio.tools.function import tool
from clawtrio.tools.secrets import MASK, Masker
from tests.tools.harness import GUEST, open_bench, until

ALL = ["read", "write", "edit", "exec", "process", "memory_search", "memory_get"]


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


@dataclasses.dataclass
class Item:
    """One line of an order."""

    title: str
    size: Size | None = None


class Node(msgspec.Struct):
    children: "list[Node]"


def order(
    items: list[Item],
    context: ToolContext,
    count: Annotated[int, msgspec.Meta(description="How many", ge=1)] = 1,
    *,
    speed: Literal["slow", "fast"] | None = None,
):
    """Place an order."""
    context.progress("ordering")
    return {"items": items, "count": count, "speed": speed, "by": context.message.run_id, "on": date(2027, 1, 2)}


def test_a_schema_is_plain_and_inlined():
    made = tool(order)
    assert (made.name, made.description) == ("order", "Place an order.")
    item = {"title": {"type": "string"}, "size": {"enum": ["l", "s"], "type": "string"}}
    assert made.parameters == {
        "type": "object",
        "required": ["items"],
        "properties": {
            "items": {
                "type": "array",
                "items": {
                    "description": "One line of an order.",
                    "type": "object",
                    "properties": item,
                    "required": ["title"],
                },
            },
            "count": {"type": "integer", "description": "How many", "minimum": 1, "default": 1},
            "speed": {"enum": ["fast", "slow"], "type": "string"},
        },
    }


def test_a_recursive_type_keeps_its_definition_and_an_impossible_one_is_refused():
    @tool(name="walk", description="Walk.")
    def recursive(root: Node): ...

    def impossible(thread: threading.Thread): ...

    assert recursive.parameters["properties"]["root"]["properties"]["children"]["items"] == {"$ref": "#/$defs/Node"}
    assert "Node" in recursive.parameters["$defs"]
    with pytest.raises(InvalidRequest, match="impossible"):
        tool(impossible)


async def test_arguments_are_checked_and_converted(tmp_path):
    async with open_bench(tmp_path) as bench:
        bench.toolbox.add(order)
        run, items = bench.run(), [{"title": "çay", "size": "s"}]
        expected = {"items": items, "count": 2, "speed": None, "by": "run-1", "on": "2027-01-02"}
        assert await run.ok("order", items=items, count="2") == json.dumps(expected, ensure_ascii=False)
        assert run.shown == ["ordering"]
        assert json.loads(await run.ok("order", items=[], count=None))["count"] == 1
        text = await run.fails("order", count=0, context="me")
        for part in ["`items` is missing", "`count`: Expected `int` >= 1", "`context` is not", "items, count, speed"]:
            assert part in text
        assert "$[0].size" in await run.fails("order", items=[{"title": "x", "size": "xl"}])


def test_what_could_never_be_called_is_refused_at_once():
    def lines():
        yield "a"

    async def pieces():
        yield "a"

    class Desk:
        def look(self): ...

    for wrong, why in [
        ("read", "'read' is not a function"),
        (Item, "is not a function"),
        (lines, "must return its result"),
        (pieces, "must return its result"),
        (Desk.look, "method of an instance"),
    ]:
        with pytest.raises(InvalidRequest, match=why):
            tool(wrong)


async def test_a_dataclass_arrives_with_its_defaults(tmp_path):
    async with open_bench(tmp_path) as bench:
        bench.toolbox.add(order)
        result = json.loads(await bench.run().ok("order", items=[{"title": "tea"}]))
        assert result["items"] == [{"title": "tea", "size": None}]


async def test_text_may_stand_for_a_number_but_not_for_nan(tmp_path):
    def refund(amounts: list[float]):
        return amounts

    async with open_bench(tmp_path) as bench:
        bench.toolbox.add(refund)
        assert await bench.run().ok("refund", amounts=["1.5"]) == "[1.5]"
        assert "NaN" in await bench.run().fails("refund", amounts=["1.5", "nan"])


async def test_a_secret_is_masked_as_json_spells_it(tmp_path):
    password = 'pa"ss\\wörd'
    async with open_bench(tmp_path, DB_PASSWORD=password) as bench:
        bench.toolbox.add(tool(lambda: [password], name="settings"))
        bench.file("settings.json", json.dumps([password]))
        assert await bench.run().ok("settings") == await bench.run().ok("read", path="settings.json") == f'["{MASK}"]'


async def test_a_line_is_not_cut_in_the_middle_of_a_secret(tmp_path):
    async with open_bench(tmp_path, DB_PASSWORD="first-half/second-half") as bench:
        bench.file("bundle.js", "x" * 49_990 + "first-half/second-half")
        shown = await bench.run().ok("read", path="bundle.js")
        assert shown.lstrip("x") == " [This line is cut after 50000 characters.]\n"


async def test_any_callable_can_be_a_tool(tmp_path):
    class Counter:
        async def __call__(self, step: int, /):
            """Count."""
            return step + 1

    def greet(greeting: str, name: str):
        return f"{greeting} {name}"

    @functools.wraps(Counter().__call__)
    def wrapper(*args):
        return Counter()(*args)

    async with open_bench(tmp_path) as bench:
        for each in (tool(Counter(), name="count"), tool(wrapper, name="wrapped"), functools.partial(greet, "Hi")):
            bench.toolbox.add(each)
        run = bench.run()
        assert [await run.ok(name, step=1) for name in ("count", "wrapped")] == ["2", "2"]
        assert await run.ok("greet", name="you") == "Hi you"


@pytest.mark.parametrize(
    ("result", "content"),
    [
        (None, (Text("(no output)"),)),
        ("", (Text("(no output)"),)),
        ([], (Text("[]"),)),
        ({None: 1, (2027, 1): 2}, (Text("{None: 1, (2027, 1): 2}"),)),
        ("\ud83d" + "\ude00 \ud83d", (Text("😀 \ufffd"),)),
        ({"a": "\ud83d"}, (Text('{"a": "\ufffd"}'),)),
        (Image("aGk=", "image/png"), (Image("aGk=", "image/png"),)),
        ([Text("a"), Text("b")], (Text("a"), Text("b"))),
    ],
)
async def test_results(tmp_path, result, content):
    async with open_bench(tmp_path) as bench:
        bench.toolbox.add(tool(lambda: result, name="give"))
        assert (await bench.run().call("give")).content == content


async def test_every_failure_is_a_result(tmp_path):
    errors = [ToolError("Sold out."), KeyError("sk-not-a-real-key"), SystemExit(2), ExceptionGroup("", [OSError("x")])]

    async def fail():
        raise errors.pop(0)

    async with open_bench(tmp_path, OPENAI_API_KEY="sk-not-a-real-key") as bench:
        bench.toolbox.add(fail)
        run = bench.run()
        texts = [await run.fails("fail") for _ in range(4)]
        assert texts == ["Sold out.", f"KeyError: '{MASK}'", "The tool exited: 2", "OSError: x"]
        assert "read, write" in await run.fails("nothing")
        cut = await bench.toolbox.call(run.offered, ToolCall("7", "fail", {}, partial_args='{"a'), run)
        assert (cut.tool_call_id, cut.tool_name, cut.is_error) == ("7", "fail", True)
        assert "cut off" in text_of(cut.content)


async def test_tools_that_will_not_stop_are_abandoned(tmp_path):
    begun, release, told = [], threading.Event(), threading.Event()

    def blocking(context: ToolContext):
        begun.append(1)
        release.wait(30)
        try:
            context.progress("too late")
        except trio.Cancelled:
            told.set()

    async def shielded():
        begun.append(1)
        with trio.CancelScope(shield=True):
            await until(release.is_set)

    async def polite():
        begun.append(1)
        await trio.sleep_forever()

    async with open_bench(tmp_path) as bench:
        async with trio.open_nursery() as nursery:
            for function in (blocking, shielded, polite):
                bench.toolbox.add(function)
                nursery.start_soon(bench.run().call, function.__name__)
            await until(lambda: len(begun) == 3)
            nursery.cancel_scope.cancel()
        release.set()
        await until(told.is_set)
        assert bench.toolbox.abandoned("run-1") == ["blocking", "shielded"]
        assert bench.toolbox.abandoned("run-1") == []


async def test_names(tmp_path):
    async with open_bench(tmp_path, {"tools": {"deny": ["group:runtime"]}}) as bench:
        bench.toolbox.add(tool(lambda: "mine", name="read"))
        bench.toolbox.add(tool(lambda: "mine", name="exec"))
        assert await bench.run().ok("read") == "mine"
        assert bench.run().names == ["read", "write", "edit", "memory_search", "memory_get"]
        for clash in (tool(order, name="read"), lambda: 1, tool(order, name="a b")):
            with pytest.raises(InvalidRequest):
                bench.toolbox.add(clash)


def access(level):
    return {"agents": {"defaults": {"sandbox": {"workspaceAccess": level}}}}


@pytest.mark.parametrize(
    ("settings", "options", "names"),
    [
        ({}, {}, [*ALL, "order", "menu"]),
        ({}, {"sender": GUEST}, ["read", "menu"]),
        ({}, {"sender": GUEST, "tools": ("exec", "menu")}, ["menu"]),
        ({}, {"tools": ()}, []),
        ({"tools": {"allow": ["exec", "read"]}}, {"exec_security": "deny"}, ["read"]),
        ({"clawtrio": {"guestTools": ["group:memory"]}}, {"sender": GUEST}, ["read", *ALL[5:], "menu"]),
        ({"clawtrio": {"guestTools": ["*"]}, "tools": {"allow": ["edit"]}}, {"sender": GUEST}, ["edit"]),
        (access("ro"), {}, ["read", *ALL[5:], "order", "menu"]),
        (access("none"), {}, ["order", "menu"]),
    ],
)
async def test_what_is_offered(tmp_path, settings, options, names):
    async with open_bench(tmp_path, settings) as bench:
        bench.toolbox.add(order)
        bench.toolbox.add(tool(lambda: "tea", name="menu", owner_only=False))
        run = bench.run(**options)
        assert run.names == names
        if "exec" not in names:
            assert "no tool" in await run.fails("exec", command="true")


async def test_the_built_in_tools_take_little_of_the_window(tmp_path):
    async with open_bench(tmp_path) as bench:
        shown = msgspec.json.encode([(each.name, each.description, each.parameters) for each in bench.run().offered])
    assert len(shown) < 3000


def test_optional_parts_are_not_imported_at_start():
    code = "import sys, clawtrio.tools.toolbox; print([m for m in sys.modules if 'mcp' in m or 'memory.index' in m])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


def test_a_secret_is_masked_however_the_stream_is_cut():
    rng, secrets = random.Random(5), ["abababab", "abababab-longer", "xyzxyz12"]
    for _ in range(500):
        text = "".join(rng.choices([*secrets, "ab", "xyz", " ", "-long"], k=8))
        cuts = sorted(rng.choices(range(len(text)), k=5))
        masker = Masker(secrets)
        pieces = [masker.feed(text[start:end]) for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        shown = "".join(pieces) + masker.feed("", last=True)
        assert shown == Masker(secrets).feed(text, last=True)
        assert not any(secret in shown for secret in secrets)
