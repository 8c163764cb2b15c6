"""The MCP client against a server made with the official SDK, over each transport."""

import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest
import trio

from clawtrio.messages import Image
from clawtrio.tools.jsonrpc import METHOD_NOT_FOUND, Peer, RpcError
from tests.tools.harness import open_bench, until

pytestmark = [pytest.mark.peers, pytest.mark.timeout(300)]

SERVER = '''
import pathlib, sys
from typing import Annotated
import anyio
from pydantic import Field
from mcp.server.mcpserver import Context, Image, MCPServer

server = MCPServer("sums")

@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b

@server.tool()
def picture() -> Image:
    return Image(data=b"hi", format="png")

@server.tool()
async def wait(note: str, context: Context) -> str:
    try:
        await context.report_progress(1, message="waiting")
        await anyio.sleep(600)
    finally:
        pathlib.Path(note).touch()

@server.tool()
def greet(city: Annotated[str, Field(json_schema_extra={"x-mcp-header": "City"})], context: Context) -> str:
    return f"{city} {context.protocol_version}"

@server.tool()
async def grow(context: Context) -> str:
    server.add_tool(lambda: "here", name="new")
    await context.notify_tools_changed()
    return "grown"

server.run(sys.argv[1], **({"host": "127.0.0.1", "port": int(sys.argv[2])} if sys.argv[2:] else {}))
'''


@pytest.fixture(scope="module")
def sdk_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mcp")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "--quiet", "mcp>=2,<3"], check=True)
    (folder / "sums.py").write_text(SERVER)
    return [str(folder / "bin/python"), str(folder / "sums.py")]


@contextmanager
def serving(command, transport):
    """The settings of a server, which has been started if it is a remote one."""
    if transport == "stdio":
        yield {"command": command[0], "args": [command[1], transport]}
        return
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([*command, transport, str(port)], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("running on" in line for line in process.stderr)
            yield {"url": f"http://127.0.0.1:{port}/{'sse' if transport == 'sse' else 'mcp/'}"}
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("transport", "version"),
    [
        *((transport, "2025-11-25") for transport in ("stdio", "streamable-http", "sse")),
        *((transport, "2026-07-28") for transport in ("stdio", "streamable-http")),
    ],
)
async def test_list_call_and_cancel(tmp_path, monkeypatch, sdk_server, transport, version):
    async def without_handshake(peer, method, *params, request=Peer.request, **options):
        if method == "initialize":  # The SDK's server would accept it.
            raise RpcError("Method not found", METHOD_NOT_FOUND)
        return await request(peer, method, *params, **options)

    if version == "2026-07-28":
        monkeypatch.setattr(Peer, "request", without_handshake)
    with serving(sdk_server, transport) as settings:
        async with open_bench(tmp_path, {"mcp": {"servers": {"sums": settings}}}) as bench:
            run = bench.run()
            await until(lambda: "sums__add" in run.names)
            add = next(tool for tool in run.offered if tool.name == "sums__add")
            assert (add.description, add.parameters["required"]) == ("Add two numbers.", ["a", "b"])
            assert await run.ok("sums__add", a=2, b=3) == "5"
            assert "integer" in await run.fails("sums__add", a="two", b=3)
            assert (await run.call("sums__picture")).content == (Image("aGk=", "image/png"),)

            cancelled = tmp_path / "cancelled"
            async with trio.open_nursery() as nursery:
                nursery.start_soon(lambda: run.call("sums__wait", note=str(cancelled)))
                await until(lambda: run.shown == ["waiting\n"])
                nursery.cancel_scope.cancel()
            await until(cancelled.exists)
            assert await run.ok("sums__add", a=1, b=1) == "2"
            assert await run.ok("sums__greet", city="İzmir") == f"İzmir {version}"
            if version == "2026-07-28":
                await run.ok("sums__grow")
                await until(lambda: "sums__new" in run.names)
