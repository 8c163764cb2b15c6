"""A small MCP server. Run as a program it speaks on its standard streams; `serve_http` puts it on a port."""

import json
import os
import queue
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Logic:
    def __init__(self):
        self.names = ["echo", "env", "die", "hang", "grow", "seen", "admin.wipe"]
        self.seen, self.version = [], "2025-06-18"

    def handle(self, message):
        """The messages to send for one that came."""
        method, params = message.get("method"), message.get("params", {})
        self.seen.append(message)
        if error := params.get("arguments", {}).get("error"):
            yield {"jsonrpc": "2.0", "id": message["id"], "error": error}
            return
        if method == "initialize":
            result = {"protocolVersion": self.version, "capabilities": {"tools": {"listChanged": True}}}
        elif method == "tools/list":
            start = int(params.get("cursor", 0))
            result = {"tools": [{"name": name, "inputSchema": {}} for name in self.names[start : start + 3]]}
            if start + 3 < len(self.names):
                result["nextCursor"] = str(start + 3)
        elif method == "tools/call":
            yield {"method": "notifications/progress", "params": {**params["_meta"], "progress": 1, "message": "busy"}}
            result = yield from self.call(params["name"], params["arguments"])
        else:
            result = None
        if result is not None:
            yield {"jsonrpc": "2.0", "id": message["id"], "result": result}

    def call(self, name, arguments):
        if name == "die":
            sys.exit("out of cheese")
        if name == "grow":
            self.names.append("new")
            yield {"method": "notifications/tools/list_changed"}
            yield {"id": "p", "method": "ping"}
        if name in ("echo", "hang"):
            return arguments or None
        return {"structuredContent": {"env": dict(os.environ), "seen": self.seen}.get(name, "done")}


@contextmanager
def serve_http(style):  # noqa: C901
    """`style` is `json`, `stream`, `resumed` for answers on a second stream, or `sse` for the older transport.

    The server's `trick` may answer a POST in its place, with a status, headers and a body.
    """
    logic, outgoing = Logic(), queue.Queue()
    logic.session, logic.requests, logic.trick = "first", [], lambda path, message: None

    class Handler(BaseHTTPRequestHandler):
        def begin(self, status, kind="text/event-stream"):
            logic.requests.append((self.command, {name.lower(): value for name, value in self.headers.items()}))
            self.send_response(status)
            self.send_header("content-type", kind)
            if style != "sse":
                self.send_header("mcp-session-id", logic.session)
            self.end_headers()

        def event(self, message):
            self.wfile.write(f"data: {json.dumps(message)}\r\n\r\n".encode())

        def do_GET(self):
            self.begin(405 if style == "json" else 200)
            if self.headers.get("last-event-id") == "e1":
                self.event(outgoing.get())
            if style == "sse":
                self.wfile.write(b"event: endpoint\ndata: /post?s=1\n\n")
                for message in iter(outgoing.get, None):
                    self.event(message)

        def do_DELETE(self):
            self.begin(200)

        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["content-length"])))
            if (
                trick := (405, {}, "")
                if style == "sse" and "post" not in self.path
                else logic.trick(self.path, message)
            ):
                self.send_response(trick[0])
                for header in trick[1].items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(json.dumps(trick[2]).encode())
                return
            if self.headers.get("mcp-session-id", logic.session) != logic.session:
                self.begin(404)
                return
            answers = list(logic.handle(message))
            if style == "json" and answers:
                self.begin(200, "application/json")
                self.wfile.write(json.dumps(answers[-1]).encode())
                return
            self.begin(200 if answers and style != "sse" else 202)
            if style == "resumed" and answers:
                outgoing.put(answers.pop())
                self.wfile.write(b"id: e1\ndata:\n\n")
            for answer in answers:
                (outgoing.put if style == "sse" else self.event)(answer)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        logic.url = f"http://127.0.0.1:{server.server_port}/mcp"
        try:
            yield logic
        finally:
            outgoing.put(None)
            server.shutdown()


if __name__ == "__main__":
    helper = subprocess.Popen(["sleep", "60"])
    with Path(sys.argv[1]).open("a") as pids:
        print(os.getpid(), helper.pid, file=pids)
    print("A banner that is not JSON", flush=True)
    logic = Logic()
    for line in sys.stdin:
        for answer in logic.handle(json.loads(line)):
            print(json.dumps(answer), flush=True)
