import base64
import random
import shutil
import ssl
import subprocess
from contextlib import asynccontextmanager, suppress

import pytest
import trio

from clawtrio.http import MAX_EVENT_BYTES, Event, EventParser, HttpClient, HttpError, TooLarge, Unsendable, proxy_for
from clawtrio.nursery import open_plain_nursery

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nX-Name: Value\r\n\r\nok"
STREAM = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


class Server:
    """Answers each request with the next of `answers`: bytes to send, or None to close. `b"...CLOSE"` does both."""

    def __init__(self, answers):
        self.answers, self.requests = list(answers), []
        self.connections, self.closed = 0, trio.Event()

    async def serve(self, stream):
        self.connections += 1
        with suppress(trio.BrokenResourceError):
            while request := await stream.receive_some():
                self.requests.append(request)
                if (answer := self.answers.pop(0)) is None:
                    return
                await stream.send_all(answer.removesuffix(b"CLOSE"))
                if answer.endswith(b"CLOSE"):
                    return
        self.closed.set()


@asynccontextmanager
async def listening(handler):
    async with open_plain_nursery() as nursery:
        listeners = await nursery.start(lambda **status: trio.serve_tcp(handler, 0, host="127.0.0.1", **status))
        yield f"127.0.0.1:{listeners[0].socket.getsockname()[1]}"


@asynccontextmanager
async def serving(*answers):
    server = Server(answers)
    async with listening(server.serve) as address, HttpClient({}) as client:
        yield server, client, f"http://{address}"


async def test_requests_share_a_connection():
    async with serving(OK, OK) as (server, client, url):
        response = await client.request("POST", f"{url}/a?b=c", headers={"User-Agent": "mine\n"}, body=b"hello")
        await client.request("GET", url)
    assert (response.status, response.headers["x-name"], response.body) == (200, "Value", b"ok")
    assert server.requests[0].startswith(b"POST /a?b=c HTTP/1.1\r\nhost: %s\r\nuser-agent: mine\r\n" % url[7:].encode())
    assert server.requests[0].endswith(b"content-length: 5\r\n\r\nhello")
    assert server.connections == 1


async def test_a_request_is_sent_again_when_a_kept_connection_dies():
    async with serving(OK, None, OK) as (server, client, url):
        await client.request("GET", url)
        assert (await client.request("GET", url)).body == b"ok"
    assert server.connections == 2


@pytest.mark.parametrize(
    "answers",
    [
        [None],
        [OK, None, None],
        [OK, b"HTTP/1.1 2CLOSE"],
        [OK, STREAM + chunk(b"half") + b"CLOSE"],
        [b"SSH-2.0\r\n\r\n"],
    ],
    ids=["new connection", "only once", "part of a head", "part of a body", "not HTTP"],
)
async def test_no_other_failure_sends_it_again(answers):
    async with serving(*answers) as (server, client, url):
        if answers[0] == OK:
            await client.request("GET", url)
        with pytest.raises(HttpError, match=url[7:]) as caught:
            await client.request("POST", f"{url}/bot-secret")
    assert len(server.requests) == len(answers)
    assert "secret" not in str(caught.value)


async def test_a_refused_connection_is_a_plain_error():
    with trio.socket.socket() as deaf:
        await deaf.bind(("127.0.0.1", 0))
        async with HttpClient({}) as client:
            with pytest.raises(HttpError, match="refused"):
                await client.request("GET", f"http://127.0.0.1:{deaf.getsockname()[1]}")


@pytest.mark.parametrize(
    "url", ["", "localhost:1/secret", "ftp://localhost/", "{url}x/secret", "{url}/secret ş", "{url}/a b"]
)
async def test_a_malformed_url_is_refused_without_being_shown(url):
    async with serving() as (server, client, good):
        with pytest.raises(Unsendable) as caught:
            await client.request("GET", url.format(url=good))
    assert "secret" not in str(caught.value)
    assert not server.requests


async def test_a_line_break_cannot_add_a_header():
    async with serving() as (server, client, url):
        with pytest.raises(Unsendable) as caught:
            await client.request("GET", url, headers={"authorization": "secret\r\nx-more: 1"})
    assert "secret" not in str(caught.value)
    assert not server.requests


async def test_a_body_over_the_limit_is_refused():
    async with serving(STREAM + chunk(b"x" * 101)) as (_, client, url):
        with pytest.raises(TooLarge):
            await client.request("GET", url, limit=100)


@pytest.mark.parametrize("how", ["cancel before the head", "cancel in the body", "leave", "skip the rest"])
async def test_giving_up_closes_the_socket(how):
    answer = b"" if how == "cancel before the head" else STREAM + chunk(b"data: 1\n\ndata: 2\n\n")
    async with serving(answer) as (server, client, url):

        async def fetch():
            async with client.stream("GET", url) as response:
                assert await response.receive_events() == [Event(b"1"), Event(b"2")]
                if how != "leave":
                    await (response.skip_rest if how == "skip the rest" else response.receive_events)()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(fetch)
            if how.startswith("cancel"):
                while not server.requests:
                    await trio.sleep(0.001)
                await trio.testing.wait_all_tasks_blocked(0.01)
                nursery.cancel_scope.cancel()
        with trio.fail_after(10):
            await server.closed.wait()


async def test_a_last_event_needs_no_blank_line():
    answer = STREAM + chunk(b"data: [DONE]") + chunk(b"")
    async with serving(answer) as (_, client, url), client.stream("GET", url) as response:
        assert [await response.receive_events() for _ in range(2)] == [[Event(b"[DONE]")], []]


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_events_are_the_same_wherever_the_stream_is_cut(newline):
    text = "\ufeffdata: a\u2028b\x85\n\n: comment\n\nevent: ping\n\n"
    text += "event: e\nid: 7\ndata:x\ndata\ndata:  y:z\n\ndata: \rq\n\n"
    stream = text.encode().replace(b"\n", newline)
    expected = [Event("a\u2028b\x85".encode()), Event(b"x\n\n y:z", "e", "7"), Event(b"\rq", "message", "7")]
    rng = random.Random(1)
    for _ in range(200):
        cuts = [0, *sorted(rng.sample(range(len(stream)), rng.randrange(40))), len(stream)]
        parser = EventParser()
        assert [
            event for at in range(1, len(cuts)) for event in parser.feed(stream[cuts[at - 1] : cuts[at]])
        ] == expected


@pytest.mark.parametrize("piece", [b"x" * 65536, b"data: " + b"x" * 65536 + b"\n"], ids=["one line", "many lines"])
def test_an_endless_event_is_refused(piece):
    parser = EventParser()
    with pytest.raises(TooLarge):
        any(parser.feed(piece) for _ in range(MAX_EVENT_BYTES // 65536 + 1))


@pytest.mark.parametrize(
    ("host", "no_proxy", "is_direct"),
    [
        ("api.example.test", "", False),
        ("localhost", "", True),
        ("127.0.0.2", "", True),
        ("::1", "", True),
        ("api.example.test", "*", True),
        ("api.example.test", "other.test, Example.TEST", True),
        ("api.example.test", ".example.test", True),
        ("api.example.test", "*.example.test:443", True),
        ("api.example.test", "example.test:80", False),
        ("api.badexample.test", "example.test", False),
        ("192.0.2.7", "192.0.2.0/24", True),
        ("198.51.100.7", "192.0.2.0/24", False),
    ],
)
def test_which_hosts_go_through_the_proxy(host, no_proxy, is_direct):
    environ = {"HTTPS_PROXY": "proxy.test:3128", "no_proxy": no_proxy}
    assert proxy_for("https", host, 443, environ) == ("" if is_direct else "http://proxy.test:3128")
    assert proxy_for("http", host, 80, environ) == ""


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("openssl makes the certificate")
    file = tmp_path_factory.mktemp("tls") / "server.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=test"
    names = "subjectAltName=IP:127.0.0.1,DNS:api.example.test"
    subprocess.run([*command.split(), "-addext", names, "-keyout", file, "-out", file], check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(file)
    return str(file), lambda stream: trio.SSLStream(stream, context, server_side=True, https_compatible=True)


async def test_tls_needs_a_trusted_certificate(certificate):
    file, secured = certificate
    server = Server([OK, None, OK])
    async with listening(lambda stream: server.serve(secured(stream))) as address:
        async with HttpClient({"SSL_CERT_FILE": file}) as client:
            assert [(await client.request("GET", f"https://{address}")).body for _ in range(2)] == [b"ok", b"ok"]
        async with HttpClient({}) as client:
            with pytest.raises(HttpError, match="certificate verify failed"):
                await client.request("GET", f"https://{address}")


async def test_https_is_tunnelled_through_the_proxy(certificate):
    file, secured = certificate
    server, connects = Server([OK]), []

    async def proxy(stream):
        connects.append(await stream.receive_some())
        await stream.send_all(b"HTTP/1.1 200 OK\r\n\r\n")
        await server.serve(secured(stream))

    async with listening(proxy) as address:
        environ = {"SSL_CERT_FILE": file, "HTTPS_PROXY": f"http://me:p%40ss@{address}"}
        async with HttpClient(environ) as client:
            assert (await client.request("GET", "https://api.example.test/v1")).body == b"ok"
    assert connects[0].startswith(b"CONNECT api.example.test:443 ")
    assert base64.b64encode(b"me:p@ss") in connects[0]
    assert b"authorization" not in server.requests[0].lower()
