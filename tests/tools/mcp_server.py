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
        self.seen = []

    def handle(self, message):
        """The messages to send for one that came."""
        method, params = message.get("method"), message.get("params", {})
        self.seen.append(message)
        if method == "initialize":
            result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {"listChanged": True}}}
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
    """`style` is `json`, `stream`, or `sse` for the older transport."""
    logic, outgoing = Logic(), queue.Queue()
    logic.session, logic.requests = "first", []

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
            self.begin(200 if style == "sse" else 405)
            if style == "sse":
                self.wfile.write(b"event: endpoint\ndata: /post?s=1\n\n")
                for message in iter(outgoing.get, None):
                    self.event(message)

        def do_DELETE(self):
            self.begin(200)

        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["content-length"])))
            if self.headers.get("mcp-session-id", logic.session) != logic.session:
                self.begin(404)
                return
            answers = list(logic.handle(message))
            if style == "json" and answers:
                self.begin(200, "application/json")
                self.wfile.write(json.dumps(answers[-1]).encode())
                return
            self.begin(200 if answers and style == "stream" else 202)
            for answer in answers:
                (outgoing.put if style == "sse" else self.event)(answer)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        logic.url = f"http://127.0.0.1:{server.server_port}/{style}"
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
