"""A loopback server that speaks all the model APIs, as strictly as the real ones. The test decides every answer.

    async with open_model_server(lambda call: call.say("Hello")) as server:      # by a script
        config = load_config(tmp_path, server.config(), {})

    async with open_model_server() as server:                                    # or call by call
        ...
        call = await server.next_call()
        assert call.news == "hi"
        await call.part("Let me ")              # the call stays open
        await call.use("read", path="a.txt")    # or say, fail, cut_off; or `await call.hung_up.wait()`

A request that its API would refuse gets that API's error and never reaches the test. Unless it was an overflow, it
also fails the test when the server closes; a test that means to cause one clears `server.refusals`.
"""

import itertools
import json
import math
import re
from contextlib import asynccontextmanager, suppress
from urllib.parse import unquote

import h11
import trio

from clawtrio.nursery import open_plain_nursery
from tests.support.model_rules import (
    ANTHROPIC,
    APIS,
    CHAT,
    GEMINI,
    OLLAMA,
    RESPONSES,
    Refusal,
    sign,
    validate,
    validate_request,
)

__all__ = ["ANTHROPIC", "APIS", "CHAT", "GEMINI", "RESPONSES", "Refusal", "open_model_server", "validate_request"]

API_KEY = "sk-fake-0123456789"
GONE = (trio.BrokenResourceError, trio.ClosedResourceError)


@asynccontextmanager
async def open_model_server(script=None, *, window=200_000):
    async with open_plain_nursery() as nursery:
        server = ModelServer(script, window)
        listeners = await nursery.start(lambda **status: trio.serve_tcp(server.serve, 0, host="127.0.0.1", **status))
        server.url = f"http://127.0.0.1:{listeners[0].socket.getsockname()[1]}"
        yield server
    assert not server.refusals, f"A real API would have refused: {server.refusals}"


class ModelServer:
    def __init__(self, script, window):
        self.script = script
        """An async function that answers a call. While it is None, calls wait for `next_call`."""
        self.window = window
        self.url = ""
        self.calls = []
        """Every call that was accepted."""
        self.refusals = []
        self.overflows = 0
        self.connections = 0
        self._numbers = itertools.count(1)
        self._post, self._waiting = trio.open_memory_channel(math.inf)

    def config(self, api=CHAT, *, models=("m",), provider="fake", **model_settings):
        """An `openclaw.json` whose model is `fake/m`. Any further `models` are its fallbacks."""
        listed = [{"id": name, "contextWindow": self.window, "maxTokens": 4096, **model_settings} for name in models]
        base_url = self.url + {ANTHROPIC: "", OLLAMA: "", GEMINI: "/v1beta"}.get(api, "/v1")
        primary, *fallbacks = (f"{provider}/{name}" for name in models)
        return {
            "models": {"providers": {provider: {"baseUrl": base_url, "api": api, "apiKey": API_KEY, "models": listed}}},
            "agents": {"defaults": {"model": {"primary": primary, "fallbacks": fallbacks}}},
        }

    async def next_call(self, within_s=20):
        with trio.move_on_after(within_s):
            return await self._waiting.receive()
        raise AssertionError(f"The model was not called within {within_s} s. Refused: {self.refusals}")

    async def serve(self, stream):
        self.connections += 1
        http, call = h11.Connection(h11.SERVER), None
        async with stream, trio.open_nursery() as scripts:
            # Reading goes on while a call is open, so that a hang-up is seen at once.
            while request := await _receive_request(stream, http):
                call = Call(stream, http, *request, next(self._numbers))
                scripts.start_soon(self._take, call)
            if call and not call.answered.is_set():
                call.hung_up.set()

    async def _take(self, call):
        try:
            conversation = validate(call.api, call.body, model=call.model, window=self.window)
        except Refusal as refusal:
            self.overflows += refusal.is_overflow
            self.refusals += [] if refusal.is_overflow else [str(refusal)]
            await call.fail(400, str(refusal), refusal.code)
            return
        vars(call).update(vars(conversation))
        self.calls.append(call)
        await (self.script or self._post.send)(call)


async def _receive_request(stream, http):
    """The head and the body of the next request; None when the client has gone."""
    head, body = None, bytearray()
    with suppress(h11.RemoteProtocolError, *GONE):
        while data := await stream.receive_some(1 << 18):
            if http.states == {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
                http.start_next_cycle()
            http.receive_data(data)
            while (event := http.next_event()) not in (h11.NEED_DATA, h11.PAUSED):
                if isinstance(event, h11.EndOfMessage):
                    return head, json.loads(body)
                if isinstance(event, h11.Request):
                    head = event
                else:
                    body += event.data
    return None


class Call:
    """One request. `system`, `turns`, `tools` and `tokens` are those of `model_rules.Conversation`."""

    def __init__(self, stream, http, head, body, number):
        self.body = body
        self.path = head.target.decode()
        self.headers = {name.decode(): value.decode() for name, value in head.headers}
        gemini = re.fullmatch(r"/v1beta/models/([^/]+):streamGenerateContent\?alt=sse", self.path)
        paths = {
            "/v1/chat/completions": CHAT,
            "/v1/responses": RESPONSES,
            "/v1/messages": ANTHROPIC,
            "/api/chat": OLLAMA,
        }
        self.api = GEMINI if gemini else paths[self.path]
        self.model = unquote(gemini[1]) if gemini else body["model"]
        key_header = {ANTHROPIC: "x-api-key", GEMINI: "x-goog-api-key"}.get(self.api)
        self.key = self.headers.get(key_header) or self.headers.get("authorization", "").removeprefix("Bearer ")
        self.answered = trio.Event()
        self.hung_up = trio.Event()
        """Set if the client closes the connection before the answer is over."""
        self._stream, self._http = stream, http
        speaker = {CHAT: _Chat, RESPONSES: _Responses, ANTHROPIC: _Anthropic, GEMINI: _Gemini, OLLAMA: _Ollama}
        self._speaker = speaker[self.api](self.model, number)

    @property
    def news(self):
        """What the model is shown after its own last message: users' words and tools' results."""
        latest = itertools.takewhile(lambda turn: turn.role != "assistant", reversed(self.turns))
        return "\n".join(reversed([turn.text for turn in latest]))

    @property
    def text(self):
        """The whole conversation, without the system prompt."""
        return "\n".join(turn.text for turn in self.turns)

    async def part(self, text):
        await self.send(*self._speaker.text(text))

    async def think(self, text):
        """A whole block of thinking, signed where the API signs it."""
        await self.send(*self._speaker.thinking(text))

    async def add_tool_call(self, name, arguments):
        """One call of a batch, which `finish` ends. `arguments` is a dict, or the raw text."""
        raw = arguments if isinstance(arguments, str) else json.dumps(arguments)
        await self.send(*self._speaker.tool_call(name, raw))

    async def say(self, *parts, **ending):
        for text in parts:
            await self.part(text)
        await self.finish(**ending)

    async def use(self, tool, /, **arguments):
        await self.add_tool_call(tool, arguments)
        await self.finish()

    async def finish(self, *, prompt_tokens=None, cached_tokens=0, output_tokens=7, cut_short=False):
        """`prompt_tokens` includes `cached_tokens`, and is by default the size of the request."""
        prompt = self.tokens if prompt_tokens is None else prompt_tokens
        await self.send(*self._speaker.end(prompt, cached_tokens, output_tokens, cut_short), end=True)

    async def fail(self, status, message="The fake failed.", code=None, *, headers=None):
        """Answer with the API's error: as an HTTP status, or as an event if the stream has begun."""
        error = self._speaker.error(status, message, code)
        if self._http.our_state is h11.SEND_RESPONSE:
            await self.respond(status, json.dumps(error), {"content-type": "application/json", **(headers or {})})
        else:
            await self.send(error, end=True)

    async def cut_off(self):
        """Close the connection in the middle of the answer."""
        self.answered.set()
        await self._stream.aclose()

    async def keep_alive(self):
        await self.send(b": waiting\n\n", *self._speaker.nothing())

    async def respond(self, status, body, headers):
        self.answered.set()
        head = h11.Response(status_code=status, headers=list(headers.items()))
        await self._write(head, h11.Data(body.encode()), h11.EndOfMessage())

    async def send(self, *events, end=False):
        """Send events of the test's own making: dicts as server-sent events, and bytes as they are."""
        frame, media_type = (_line, "application/x-ndjson") if self.api == OLLAMA else (_frame, "text/event-stream")
        pieces = [h11.Data(frame(event)) for event in events]
        if self._http.our_state is h11.SEND_RESPONSE:
            pieces.insert(0, h11.Response(status_code=200, headers=[("content-type", media_type)]))
        if end:
            self.answered.set()
            pieces.append(h11.EndOfMessage())
        await self._write(*pieces)

    async def _write(self, *pieces):
        with suppress(*GONE):
            await self._stream.send_all(b"".join(map(self._http.send, pieces)))


def _frame(event):
    if isinstance(event, bytes):
        return event
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


def _line(event):
    return event if isinstance(event, bytes) else f"{json.dumps(event)}\n".encode()


def _halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


class _Speaker:
    """Makes the events of one answer."""

    def __init__(self, model, number):
        self.model, self.number = model, number
        self.blocks = self.calls = 0
        self.open_text = None

    def nothing(self):
        return []

    def error(self, status, message, code):
        kind = "server_error" if status >= 500 else "invalid_request_error"
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}


class _Chat(_Speaker):
    def chunk(self, delta, reason=None):
        return {"id": f"chatcmpl-{self.number}", "choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}

    def nothing(self):
        return self.text("")

    def text(self, text):
        return [self.chunk({"content": text})]

    def thinking(self, text):
        return [self.chunk({"reasoning_content": half}) for half in _halves(text)]

    def tool_call(self, name, raw):
        index, self.calls = self.calls, self.calls + 1
        head = {"id": f"call_{self.number}_{index}", "type": "function", "function": {"name": name, "arguments": ""}}
        pieces = [head, *({"function": {"arguments": half}} for half in _halves(raw))]
        return [self.chunk({"tool_calls": [{"index": index, **piece}]}) for piece in pieces]

    def end(self, prompt, cached, output, cut_short):
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        reason = "length" if cut_short else "tool_calls" if self.calls else "stop"
        return [self.chunk({}, reason), {"choices": [], "usage": usage}, b"data: [DONE]\n\n"]


class _Responses(_Speaker):
    def item(self, stage, item):
        return {"type": f"response.output_item.{stage}", "output_index": self.blocks - 1, "item": item}

    def delta(self, kind, item, text):
        return {"type": f"response.{kind}.delta", "item_id": item["id"], "output_index": self.blocks - 1, "delta": text}

    def begin(self, prefix, **fields):
        events = self.close_text()
        self.blocks += 1
        item = {"id": f"{prefix}_{self.number}_{self.blocks}", **fields}
        return item, [*events, self.item("added", dict(item))]

    def close_text(self):
        item, self.open_text = self.open_text, None
        return [self.item("done", item)] if item else []

    def text(self, text):
        events = []
        if not self.open_text:
            item, events = self.begin("msg", type="message", role="assistant", content=[])
            self.open_text = item | {"content": [{"type": "output_text", "text": ""}]}
        self.open_text["content"][0]["text"] += text
        return [*events, self.delta("output_text", self.open_text, text)]

    def thinking(self, text):
        item, events = self.begin("rs", type="reasoning", summary=[])
        item |= {"summary": [{"type": "summary_text", "text": text}], "encrypted_content": sign(self.model, text)}
        deltas = [self.delta("reasoning_summary_text", item, half) for half in _halves(text)]
        return [*events, *deltas, self.item("done", item)]

    def tool_call(self, name, raw):
        call_id = f"call_{self.number}_{self.blocks}"
        item, events = self.begin("fc", type="function_call", call_id=call_id, name=name, arguments="")
        deltas = [self.delta("function_call_arguments", item, half) for half in _halves(raw)]
        return [*events, *deltas, self.item("done", item | {"arguments": raw})]

    def end(self, prompt, cached, output, cut_short):
        usage = {"input_tokens": prompt, "output_tokens": output, "input_tokens_details": {"cached_tokens": cached}}
        usage["total_tokens"] = prompt + output
        status, details = ("incomplete", {"reason": "max_output_tokens"}) if cut_short else ("completed", None)
        response = {"id": f"resp_{self.number}", "status": status, "usage": usage, "incomplete_details": details}
        return [*self.close_text(), {"type": f"response.{status}", "response": response}]


class _Anthropic(_Speaker):
    def begin(self, block):
        events = self.close()
        self.blocks += 1
        self.open_text = block["type"] == "text"
        return [*events, {"type": "content_block_start", "index": self.blocks - 1, "content_block": block}]

    def close(self):
        if self.blocks:
            return [{"type": "content_block_stop", "index": self.blocks - 1}]
        return [{"type": "message_start", "message": {"id": f"msg_{self.number}", "usage": {"output_tokens": 1}}}]

    def delta(self, kind, **fields):
        return {"type": "content_block_delta", "index": self.blocks - 1, "delta": {"type": f"{kind}_delta", **fields}}

    def nothing(self):
        return [{"type": "ping"}]

    def text(self, text):
        return [*([] if self.open_text else self.begin({"type": "text", "text": ""})), self.delta("text", text=text)]

    def thinking(self, text):
        events = self.begin({"type": "thinking", "thinking": "", "signature": ""})
        events += [self.delta("thinking", thinking=half) for half in _halves(text)]
        return [*events, self.delta("signature", signature=sign(self.model, text))]

    def tool_call(self, name, raw):
        self.calls += 1
        events = self.begin({"type": "tool_use", "id": f"toolu_{self.number}_{self.calls}", "name": name, "input": {}})
        return events + [self.delta("input_json", partial_json=half) for half in _halves(raw)]

    def end(self, prompt, cached, output, cut_short):
        reason = "max_tokens" if cut_short else "tool_use" if self.calls else "end_turn"
        usage = {"input_tokens": prompt - cached, "cache_read_input_tokens": cached, "output_tokens": output}
        last = {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}
        return [*self.close(), last, {"type": "message_stop"}]

    def error(self, status, message, code):
        kinds = {401: "authentication", 402: "billing", 404: "not_found", 429: "rate_limit", 529: "overloaded"}
        kind = kinds.get(status, "api" if status >= 500 else "invalid_request")
        return {"type": "error", "error": {"type": f"{kind}_error", "message": message}}


class _Gemini(_Speaker):
    def chunk(self, part, **candidate):
        content = {"role": "model", "parts": [part]}
        return {"candidates": [{"content": content, **candidate}], "responseId": f"r{self.number}"}

    def text(self, text):
        return [self.chunk({"text": text})]

    def thinking(self, text):
        return [self.chunk({"text": half, "thought": True}) for half in _halves(text)]

    def tool_call(self, name, raw):
        self.calls += 1
        signature = {"thoughtSignature": sign(self.model, "")} if self.calls == 1 else {}
        return [self.chunk({"functionCall": {"name": name, "args": json.loads(raw)}, **signature})]

    def end(self, prompt, cached, output, cut_short):
        part = {"text": ""} if self.calls else {"text": "", "thoughtSignature": sign(self.model, "")}
        usage = {"promptTokenCount": prompt, "cachedContentTokenCount": cached, "candidatesTokenCount": output}
        return [self.chunk(part, finishReason="MAX_TOKENS" if cut_short else "STOP") | {"usageMetadata": usage}]

    def error(self, status, message, code):
        names = {400: "INVALID_ARGUMENT", 401: "UNAUTHENTICATED", 404: "NOT_FOUND", 429: "RESOURCE_EXHAUSTED"}
        return {"error": {"code": status, "message": message, "status": names.get(status, "INTERNAL")}}


class _Ollama(_Speaker):
    def line(self, **fields):
        return {"model": self.model, "message": {"role": "assistant", "content": "", **fields}, "done": False}

    def text(self, text):
        return [self.line(content=text)]

    def thinking(self, text):
        return [self.line(thinking=half) for half in _halves(text)]

    def tool_call(self, name, raw):
        return [self.line(tool_calls=[{"function": {"name": name, "arguments": json.loads(raw)}}])]

    def end(self, prompt, cached, output, cut_short):
        reason = "length" if cut_short else "stop"
        return [self.line() | {"done": True, "done_reason": reason, "prompt_eval_count": prompt, "eval_count": output}]

    def error(self, status, message, code):
        return {"error": message}
