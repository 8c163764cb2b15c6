import json
import sys

import pytest
import trio

from clawtrio.messages import Image, Text
from clawtrio.tools.mcp import dialogue as dialogue_module
from clawtrio.tools.mcp import remote as remote_module
from clawtrio.tools.mcp import server as server_module
from clawtrio.tools.mcp import tools as tools_module
from clawtrio.tools.mcp.shapes import tool_name
from clawtrio.tools.secrets import MASK
from tests.tools import mcp_server
from tests.tools.harness import GUEST, open_bench, running, until

KEY = "sk-not-a-real-key"
NAMES = ["s__admin-wipe", "s__die", "s__echo", "s__env", "s__grow", "s__hang", "s__seen"]


@pytest.fixture(autouse=True)
def patient_start(monkeypatch):
    monkeypatch.setattr(tools_module, "_FIRST_START_S", 30)
    monkeypatch.setattr(remote_module, "_RESUME_AFTER_S", 0)


def stdio(tmp_path, **more):
    (tmp_path / "workspace").mkdir(exist_ok=True)
    arguments = ["-I", mcp_server.__file__, str(tmp_path / "workspace/pids")]
    return configured(command=sys.executable, args=arguments, **more)


def configured(**server):
    return {"mcp": {"servers": {"s": server}}}


def served(run):
    return [name for name in run.names if "__" in name]


def text(words):
    return {"type": "text", "text": words}


async def test_tools_are_listed_called_and_their_processes_ended(tmp_path):
    async with open_bench(tmp_path, stdio(tmp_path)) as bench:
        run = bench.run()
        assert served(run) == NAMES
        assert served(bench.run(sender=GUEST)) == []
        blocks = [
            text("hi"),
            {"type": "image", "data": "aGk=", "mimeType": "image/png"},
            {"type": "resource", "resource": {"uri": "a", "text": "inside"}},
            {"type": "audio", "data": "aGk=", "mimeType": "audio/wav"},
        ]
        *shown, audio = (await run.call("s__echo", content=blocks)).content
        assert shown == [Text("hi"), Image("aGk=", "image/png"), Text("inside")]
        assert "cannot be shown" in audio.text
        assert run.shown == ["busy\n"]
        assert await run.ok("s__echo", content=[text("x" * 500_000)]) == "x" * 500_000
        assert await run.fails("s__echo", content=[text("no")], isError=True) == "no"
        assert "malformed" in await run.fails("s__echo", content=7)
        assert await run.ok("s__admin-wipe") == '"done"'
        pids = await bench.pids(2)
    assert not any(map(running, pids))


@pytest.mark.parametrize(
    ("policy", "server", "names"),
    [
        ({"deny": ["bundle-mcp"]}, {}, []),
        ({"deny": ["group:plugins"]}, {}, []),
        ({"allow": ["s__e*"], "deny": ["s__env"]}, {}, ["s__echo"]),
        ({"profile": "minimal"}, {}, []),
        ({"profile": "minimal", "alsoAllow": ["bundle-mcp"]}, {}, NAMES),
        ({}, {"toolFilter": {"include": ["e*", "admin.*"], "exclude": ["admin.*"]}}, ["s__echo", "s__env"]),
        ({}, {"enabled": False}, []),
    ],
)
async def test_policy_and_filters(tmp_path, policy, server, names):
    with mcp_server.serve_http("json") as remote:
        async with open_bench(tmp_path, configured(url=remote.url, **server) | {"tools": policy}) as bench:
            assert served(bench.run()) == names


async def test_a_server_gets_only_its_own_secrets(tmp_path):
    settings = stdio(tmp_path, env={"ITS_TOKEN": "${SHARED_TOKEN}", "DEBUG": True})
    async with open_bench(tmp_path, settings, OPENAI_API_KEY=KEY, SHARED_TOKEN="for-the-server") as bench:
        env = json.loads(await bench.run().ok("s__env"))
    assert (env["ITS_TOKEN"], env["DEBUG"]) == (MASK, "true")
    assert not env.keys() & {"OPENAI_API_KEY", "SHARED_TOKEN"}


async def test_a_server_is_told_of_an_abort_and_a_timeout(tmp_path):
    async with open_bench(tmp_path, stdio(tmp_path, timeout=1)) as bench:
        run = bench.run()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run.call, "s__hang")
            await until(lambda: run.shown)
            nursery.cancel_scope.cancel()
        assert "more than 1 s" in await run.fails("s__hang")
        await run.ok("s__env")
        seen = json.loads(await run.ok("s__seen"))
    hung = [message["id"] for message in seen if message.get("params", {}).get("name") == "hang"]
    assert [each["params"]["requestId"] for each in seen if each["method"] == "notifications/cancelled"] == hung


async def test_a_changed_list_and_a_crash(tmp_path):
    async with open_bench(tmp_path, stdio(tmp_path)) as bench:
        run = bench.run()
        await run.ok("s__grow")
        await until(lambda: "s__new" in run.names)
        assert {"jsonrpc": "2.0", "id": "p", "result": {}} in json.loads(await run.ok("s__seen"))
        assert "out of cheese" in await run.fails("s__die")
        assert await run.ok("s__echo", content=[text("back")]) == "back"
        assert [running(pid) for pid in await bench.pids(4)] == [False, False, True, True]


async def test_restarts_are_bounded_until_a_later_turn(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(server_module, "_RESTART_DELAYS_S", (0.01, 0.01))
    monkeypatch.setattr(server_module, "_REST_S", 0)
    async with open_bench(tmp_path, configured(command=str(tmp_path / "missing"))) as bench:
        await until(lambda: caplog.text.count("could not be started") == 3)
        await trio.sleep(0.2)
        assert caplog.text.count("could not be started") == 3
        assert served(bench.run()) == []
        await until(lambda: caplog.text.count("could not be started") == 4)


async def test_a_silent_server_holds_up_nothing_and_keeps_its_known_tools(tmp_path, monkeypatch):
    script = tmp_path / "start.sh"
    script.write_text(f"exec {sys.executable} -I {mcp_server.__file__} /dev/null")
    settings = configured(command="sh", args=[str(script)], connectTimeout=600)
    async with open_bench(tmp_path, settings):
        script.write_text("exec cat > /dev/null")
    monkeypatch.setattr(tools_module, "_FIRST_START_S", 600)
    monkeypatch.setattr(server_module, "_WAIT_FOR_SERVER_S", 0.05)
    async with open_bench(tmp_path, settings) as bench:
        assert served(bench.run()) == NAMES
        assert "still starting" in await bench.run().fails("s__echo")
    monkeypatch.setattr(tools_module, "_FIRST_START_S", 0.05)
    async with open_bench(tmp_path, configured(command="sh", args=[str(script), "changed"])) as bench:
        assert served(bench.run()) == []


@pytest.mark.parametrize("style", ["json", "stream", "resumed", "sse"])
async def test_over_http(tmp_path, style):
    with mcp_server.serve_http(style) as remote:
        async with open_bench(tmp_path, configured(url=remote.url, headers={"Authorization": KEY})) as bench:
            run = bench.run()
            assert served(run) == NAMES
            assert await run.ok("s__echo", content=[text("one")]) == "one"
            remote.session = "second"
            assert await run.ok("s__echo", content=[text("two")]) == "two"
    assert sum(message["method"] == "tools/call" for message in remote.seen) == 2
    assert all(headers["authorization"] == KEY for _, headers in remote.requests)
    method, headers = remote.requests[-1]
    assert headers["mcp-protocol-version"] == "2025-06-18"
    assert (method, headers.get("mcp-session-id")) == (("POST", None) if style == "sse" else ("DELETE", "second"))


@pytest.mark.parametrize(
    ("data", "shown"), [("No such table", ": No such table"), ({"field": "id"}, ': {"field":"id"}'), (None, "")]
)
async def test_an_error_is_shown_with_its_data(tmp_path, data, shown):
    error = {"code": -32603, "message": "Internal error", "data": data}
    with mcp_server.serve_http("json") as remote:
        async with open_bench(tmp_path, configured(url=remote.url)) as bench:
            assert await bench.run().fails("s__echo", error=error) == f"Internal error{shown}"
            remote.trick = lambda *_: (400, {}, {"jsonrpc": "2.0", "id": None, "error": error})
            assert await bench.run().fails("s__echo") == f"Internal error{shown}"


async def test_a_restarted_server_that_answers_400_gets_a_new_session(tmp_path):
    error = {"jsonrpc": "2.0", "error": {"code": -32000, "message": "Bad Request: No valid session ID provided"}}
    with mcp_server.serve_http("json") as remote:
        async with open_bench(tmp_path, configured(url=remote.url)) as bench:
            remote.seen.clear()
            remote.trick = lambda _, message: (
                not (remote.seen or message["method"] == "initialize") and (400, {}, error)
            )
            assert await bench.run().ok("s__echo", content=[text("back")]) == "back"


async def test_a_redirect_is_followed_only_on_the_same_host(tmp_path):
    with mcp_server.serve_http("json") as remote, mcp_server.serve_http("json") as other:
        remote.trick = lambda path, _: path == "/mcp" and (307, {"location": "/mcp/"}, "")
        async with open_bench(tmp_path, configured(url=remote.url)) as bench:
            assert await bench.run().ok("s__echo", content=[text("hi")]) == "hi"
            remote.trick = lambda *_: (307, {"location": other.url}, "")
            assert "another host" in await bench.run().fails("s__echo")
    assert not other.requests


async def test_a_relative_redirect_is_read_from_where_it_came(tmp_path):
    moves = {"/mcp": "/v2/old", "/v2/old": "new", "/new": "/new"}
    with mcp_server.serve_http("json") as remote:
        remote.trick = lambda path, _: path in moves and (307, {"location": moves[path]}, "")
        async with open_bench(tmp_path, configured(url=remote.url)) as bench:
            assert await bench.run().ok("s__echo", content=[text("hi")]) == "hi"


async def test_a_change_is_noticed_after_the_stream_of_announcements_broke(tmp_path, monkeypatch):
    monkeypatch.setattr(dialogue_module, "_LISTEN_PAUSES_S", (0.05,) * 200)
    with mcp_server.serve_http("stream") as remote:
        async with open_bench(tmp_path, configured(url=remote.url)) as bench:
            remote.names.append("new")
            await until(lambda: "s__new" in bench.run().names)


async def test_an_unknown_version_is_refused(tmp_path, caplog):
    with mcp_server.serve_http("json") as remote:
        remote.version = "2099-01-01"
        async with open_bench(tmp_path, configured(url=remote.url)) as bench:
            assert served(bench.run()) == []
    assert "version '2099-01-01'" in caplog.text


async def test_a_server_without_the_handshake(tmp_path):
    def answer(_, message):
        params = message["params"]
        if params.get("_meta", {}).get("io.modelcontextprotocol/protocolVersion") != "2026-07-28":
            return 400, {}, {"jsonrpc": "2.0", "id": None, "error": {"code": -32022, "message": "Unsupported"}}
        first_page, again = {"tools": [], "nextCursor": ""}, {"resultType": "input_required", "requestState": "s"}
        result = {
            "server/discover": {"supportedVersions": ["2026-07-28"]},
            "tools/list": {"tools": [{"name": "slow"}]} if "cursor" in params else first_page,
            "tools/call": {"content": [text("done")]} if params.get("requestState") == "s" else again,
        }[message["method"]]
        return 200, {}, {"jsonrpc": "2.0", "id": message["id"], "result": result}

    with mcp_server.serve_http("json") as remote:
        remote.trick = answer
        async with open_bench(tmp_path, configured(url=remote.url)) as bench:
            assert await bench.run().ok("s__slow") == "done"


def test_names_fit_every_model_api():
    assert tool_name("1 pass", "get.item", []) == "mcp-1-pass__get-item"
    assert tool_name("s", "a.b", ["s__a-b"]).startswith("s__a-b-")
    long = {tool_name("s", "x" * 90 + end, []) for end in "ab"}
    assert [len(name) for name in long] == [64, 64]
