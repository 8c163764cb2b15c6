"""Who gets in, and with what."""

import json
import ssl
import subprocess

import pytest
import trio

from clawtrio.config.gateway import ControlUi, GatewaySettings
from clawtrio.errors import ConfigError
from clawtrio.gateway import access, devices
from clawtrio.gateway.access import Access, Peer, WrongSecret
from clawtrio.gateway.secret import SharedSecret
from clawtrio.testing import ScriptedModel
from tests.support.gateway import (
    ADMIN,
    MAIN,
    PAIRING,
    PROXIED,
    READ,
    TOKEN,
    WRITE,
    Device,
    Refused,
    open_served,
    shown,
)

PAGE = {"id": "openclaw-control-ui", "mode": "webchat", "version": "1", "platform": "web"}


def auth(**settings):
    return {"gateway": {"auth": settings}}


async def refusal(served, headers=None, **greeting):
    client = await served.open(headers)
    with pytest.raises(Refused) as caught:
        await client.greet(**greeting)
    caught.value.close_code = await client.close_code()
    return caught.value


async def pair(served, device, scopes):
    request_id = (await refusal(served, PROXIED, device=device, scopes=scopes)).details["requestId"]
    await (await served.connect()).call("device.pair.approve", requestId=request_id)
    return await served.connect(PROXIED, device=device, scopes=scopes)


async def test_bad_handshakes_get_their_codes(serve):
    served = await serve()
    for greeting, expected in [
        ({"auth": {"token": "wrong"}}, ("INVALID_REQUEST", "AUTH_TOKEN_MISMATCH", 1008)),
        ({"auth": {"deviceToken": TOKEN}}, ("NOT_PAIRED", "DEVICE_IDENTITY_REQUIRED", 1008)),
        ({"auth": {}}, ("NOT_PAIRED", "DEVICE_IDENTITY_REQUIRED", 1008)),
        ({"auth": {}, "device": Device()}, ("INVALID_REQUEST", "AUTH_TOKEN_MISSING", 1008)),
        ({"maxProtocol": 3}, ("INVALID_REQUEST", "PROTOCOL_MISMATCH", 1002)),
        ({"role": "node"}, ("INVALID_REQUEST", None, 1008)),
        ({"client": 5}, ("INVALID_REQUEST", None, 1008)),
    ]:
        refused = await refusal(served, **greeting)
        assert (refused.code, refused.details.get("code"), refused.close_code) == expected
    stranger = await served.open()
    with pytest.raises(Refused, match="first request"):
        await stranger.call("health")


async def test_a_stranger_and_a_client_without_scopes_hear_nothing(serve):
    served = await serve(model=ScriptedModel("secret"))
    stranger, unscoped = await served.open(), await served.connect(scopes=["operator.everything"])
    await (await served.connect()).ask("hello")
    for name in unscoped.hello["features"]["methods"]:
        with pytest.raises(Refused, match="missing scope"):
            await unscoped.call(name)
    assert not stranger.events("chat") + unscoped.events("chat") + unscoped.events("agent")
    assert "stateDir" not in unscoped.hello["snapshot"]


async def test_write_implies_read_and_no_more(serve):
    served = await serve()
    reader, writer = await served.connect(scopes=[READ]), await served.connect(scopes=[WRITE])
    await writer.call("sessions.list")
    for client, method in [(reader, "chat.send"), (writer, "sessions.reset"), (writer, "exec.approval.resolve")]:
        with pytest.raises(Refused, match="missing scope"):
            await client.call(method)


async def test_a_run_is_stopped_by_its_device_or_an_admin_only(serve):
    served, device = await serve(), Device()
    first, second = [await served.connect(device=device, scopes=[WRITE]) for _ in range(2)]
    other, admin = await served.connect(scopes=[WRITE]), await served.connect()
    for stopper in (second, admin):
        run = await first.send("mine")
        with pytest.raises(Refused, match="unauthorized"):
            await other.call("chat.abort", sessionKey=MAIN, runId=run)
        assert (await other.call("sessions.abort", key=MAIN))["status"] == "no-active-run"
        assert (await stopper.call("sessions.abort", key=MAIN))["abortedRunId"] == run


async def test_a_token_is_made_up_once_and_kept_private(tmp_path):
    path, seen = tmp_path / "clawtrio/token", set()
    for _ in range(2):
        async with open_served(tmp_path, auth(token=None)) as served:
            seen.add(token := path.read_text().strip())
            assert path.stat().st_mode & 0o777 == 0o600
            await served.connect(auth={"token": token})
            await refusal(served, auth={"token": ""})
        path.chmod(0o644)
    assert len(seen) == 1


async def test_a_password_from_the_environment(serve):
    served = await serve(auth(token=None), environ={"OPENCLAW_GATEWAY_PASSWORD": "çok gizli"})
    await served.connect(auth={"password": "çok gizli"})
    assert (await refusal(served, auth={"password": "cok gizli"})).details["code"] == "AUTH_PASSWORD_MISMATCH"
    assert (await served.http("GET", "/metrics", token="çok gizli")).status == 200


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"bind": "lan", "auth": {"mode": "none"}}, "needs gateway.auth"),
        ({"bind": "custom", "customBindHost": "0.0.0.0", "auth": {"mode": "none"}}, "needs gateway.auth"),
        ({"bind": "custom"}, "customBindHost"),
        ({"auth": {"mode": "password"}}, "password is not set"),
        ({"tls": {"enabled": True}}, "gateway.tls"),
    ],
)
async def test_an_unsafe_or_incomplete_setting_refuses_to_start(tmp_path, settings, words):
    with pytest.raises(ConfigError, match=words):
        async with open_served(tmp_path, {"gateway": settings}):
            pass


async def test_guessing_locks_out_the_guesser_on_both_ways_in(serve):
    served = await serve(auth(token=TOKEN, rateLimit={"maxAttempts": 3}))
    for _ in range(5):
        await refusal(served, auth={"token": "an old token"})
    for n in range(3):
        assert (await served.http("GET", "/metrics", headers=PROXIED, token=f"guess-{n}")).status == 401
    locked = await served.http("GET", "/metrics", headers=PROXIED)
    assert (locked.status, locked.headers["retry-after"]) == (429, "300")
    assert (await refusal(served, PROXIED)).details["code"] == "AUTH_RATE_LIMITED"
    await served.connect()


async def test_a_guesser_elsewhere_gets_no_fresh_count_by_naming_a_proxy():
    guard = Access(GatewaySettings(), SharedSecret("token", TOKEN), loopback_only=False)
    for n in range(10):
        with pytest.raises(WrongSecret):
            guard.check_secret(Peer("192.0.2.7"), [f"guess-{n}"])
    with pytest.raises(WrongSecret, match="too many"):
        guard.check_secret(Peer.of("192.0.2.7", PROXIED), [TOKEN])


def test_a_name_that_begins_like_loopback_is_not_loopback():
    names = ("127.0.0.1", "127.8.9.1", "::1", "127.example", "127.0.0.1.example", "0.0.0.0")
    assert list(map(access.is_loopback, names)) == [True] * 3 + [False] * 3


async def test_failures_and_lockouts_expire_and_their_table_is_bounded(autojump_clock, monkeypatch):
    monkeypatch.setattr(access, "MAX_WATCHED_ADDRESSES", 5)
    door = Access(GatewaySettings(), SharedSecret("token", TOKEN), loopback_only=True)

    def verdict(token, address="192.0.2.1"):
        try:
            door.check_secret(Peer(address), [token])
        except WrongSecret as error:
            return error.reason

    for n in range(30):
        assert verdict(f"slow-{n}") == "AUTH_TOKEN_MISMATCH"
        await trio.sleep(7)
    verdict("one too many")
    verdict("and another")
    assert verdict(TOKEN) == "AUTH_RATE_LIMITED"
    await trio.sleep(300)
    assert verdict(TOKEN) is None
    for n in range(20):
        verdict("wrong", f"192.0.2.{n}")
    assert len(door._guesses) == 5


@pytest.mark.parametrize(
    ("mode", "loopback_only", "headers", "passes"),
    [
        ("token", True, {"host": "localhost:1"}, True),
        ("token", True, {"host": "[::1]:1", "origin": "http://[::1]:1"}, True),
        ("token", True, {"host": "127.0.0.1:1", "origin": "http://127.0.0.1:2"}, False),
        ("token", True, {"host": "127.0.0.1:1", "origin": "https://evil.example"}, False),
        ("token", True, {"host": "127.0.0.1:1", "origin": "null"}, False),
        ("token", True, {"host": "evil.example:1"}, False),
        ("token", True, {"host": "127.0.0.1.evil.example"}, False),
        ("token", True, {"host": "evil.example", "origin": "http://evil.example", **PROXIED}, False),
        ("token", True, {"host": "127.0.0.1:1", "origin": "https://chat.example"}, True),
        ("token", True, {"host": "CHAT.example"}, True),
        ("token", True, {"host": "proxy.example", **PROXIED}, True),
        ("token", False, {"host": "a-container:1"}, True),
        ("token", False, {"host": "evil.example:1", "origin": "http://evil.example:1"}, False),
        ("none", True, {"host": "localhost"}, True),
        ("none", True, {"host": "localhost", **PROXIED}, False),
    ],
)
def test_host_and_origin(mode, loopback_only, headers, passes):
    settings = GatewaySettings(control_ui=ControlUi(allowed_origins=("https://Chat.example/",)))
    door = Access(settings, SharedSecret(mode, TOKEN), loopback_only=loopback_only)
    assert (door.objection(Peer.of("127.0.0.1", headers), headers) is None) == passes


async def test_only_our_own_page_may_open_a_socket(serve):
    served = await serve()
    page = await served.connect({"origin": f"http://127.0.0.1:{served.port}"}, client=PAGE)
    await page.call("sessions.reset", key=MAIN)
    assert (await refusal(served, PROXIED, client=PAGE)).details["code"] == "DEVICE_IDENTITY_REQUIRED"
    upgrade = {"origin": "https://evil.example", "upgrade": "websocket", "connection": "upgrade, close"}
    assert (await served.http("GET", "/", headers=upgrade)).status == 403


async def test_a_page_elsewhere_may_be_excused_from_signing(serve):
    served = await serve({"gateway": {"controlUi": {"dangerouslyDisableDeviceAuth": True}}})
    await served.connect(PROXIED, client=PAGE)
    await refusal(served, PROXIED, client=PAGE, auth={})
    await refusal(served, PROXIED)


async def test_a_device_must_prove_its_key(serve):
    served, device = await serve(), Device()

    def with_device(**fields):
        return {"tamper": lambda params: {**params, "device": params["device"] | fields}}

    for change, reason in [
        (with_device(nonce=""), "NONCE_REQUIRED"),
        (with_device(nonce="replayed"), "NONCE_MISMATCH"),
        (with_device(id=Device().id), "DEVICE_ID_MISMATCH"),
        (with_device(publicKey="ç"), "PUBLIC_KEY_INVALID"),
        (with_device(signature="AAAA"), "SIGNATURE_INVALID"),
        ({"tamper": lambda params: {**params, "scopes": [ADMIN, READ]}}, "SIGNATURE_INVALID"),
        ({"signing": {"signed_at": 1000}}, "SIGNATURE_EXPIRED"),
    ]:
        assert (await refusal(served, device=device, **change)).details["code"] == f"DEVICE_AUTH_{reason}"
    await served.connect(device=device, signing={"version": "v2"})


async def test_a_device_from_elsewhere_is_paired_bounded_and_removed(serve):
    served, device = await serve(), Device()
    admin, clerk = await served.connect(), await served.connect(scopes=[PAIRING, READ])
    remote = await pair(served, device, [READ])
    assert (await admin.event("device.pair.requested"))["deviceId"] == device.id
    own = {"deviceToken": remote.hello["auth"]["deviceToken"]}
    greedy = await served.connect(PROXIED, device=device, auth=own, scopes=[ADMIN, READ])
    assert greedy.hello["auth"]["scopes"] == [READ]
    await refusal(served, device=Device(), auth=own)
    await refusal(served, auth={"token": own["deviceToken"]})

    upgrade = (await refusal(served, PROXIED, device=device)).details
    assert upgrade["reason"] == "scope-upgrade"
    with pytest.raises(Refused, match="missing scope"):
        await clerk.call("device.pair.approve", requestId=upgrade["requestId"])
    await clerk.call("device.pair.reject", requestId=upgrade["requestId"])
    listed = await admin.call("device.pair.list")
    assert (listed["pending"], [each["scopes"] for each in listed["paired"]]) == ([], [[READ]])
    assert "salt" not in listed["paired"][0]

    await admin.call("device.pair.remove", deviceId=device.id)
    assert await remote.close_code() == 1008
    await refusal(served, PROXIED, device=device, auth=own)


async def test_a_device_that_is_no_admin_manages_only_itself(serve):
    served, other = await serve(), Device()
    await served.connect(device=other)
    clerk = await served.connect(device=Device(), scopes=[PAIRING])
    assert len((await clerk.call("device.pair.list"))["paired"]) == 1
    with pytest.raises(Refused, match="missing scope"):
        await clerk.call("device.pair.remove", deviceId=other.id)


async def test_pairing_requests_are_bounded(serve, monkeypatch):
    monkeypatch.setattr(devices, "MAX_PAIRING_REQUESTS", 2)
    served = await serve()
    codes = [(await refusal(served, PROXIED, device=Device())).code for _ in range(3)]
    assert codes == ["NOT_PAIRED", "NOT_PAIRED", "UNAVAILABLE"]


async def test_after_a_restart_a_removed_devices_turn_does_not_run(tmp_path):
    kept, removed = Device(), Device()
    async with open_served(tmp_path) as served:
        clients = [await pair(served, device, [WRITE]) for device in (kept, removed)]
        runs = [await client.send("hello", f"s{n}") for n, client in enumerate(clients)]
        await (await served.connect()).call("device.pair.remove", deviceId=removed.id)
    own = {"token": clients[0].hello["auth"]["deviceToken"]}
    async with open_served(tmp_path, model=ScriptedModel(otherwise="ok")) as served:
        client = await served.connect(PROXIED, device=kept, auth=own, scopes=[WRITE])
        assert [(await client.call("agent.wait", runId=run))["status"] for run in runs] == ["ok", "error"]
    async with open_served(tmp_path, auth(token="a-new-shared-token")) as served:
        await refusal(served, PROXIED, device=kept, auth=own, scopes=[WRITE])


async def test_a_device_that_openclaw_paired_stays_paired_until_it_is_removed(tmp_path):
    device, own = Device(), {"deviceToken": "from-openclaw"}
    grant = {"token": own["deviceToken"], "role": "operator", "scopes": [READ]}
    entry = {"deviceId": device.id, "publicKey": device.public_key, "approvedAtMs": 5, "tokens": {"operator": grant}}
    (tmp_path / "devices").mkdir()
    (tmp_path / "devices/paired.json").write_text(json.dumps({device.id: entry}))
    async with open_served(tmp_path) as served:
        await served.connect(PROXIED, device=device, auth=own, scopes=[READ])
        await (await served.connect()).call("device.pair.remove", deviceId=device.id)
    async with open_served(tmp_path) as served:
        await refusal(served, PROXIED, device=device, auth=own, scopes=[READ])


async def test_tls(serve, tmp_path):
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key.pem -out cert.pem"
    names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    try:
        subprocess.run([*make.split(), *names], cwd=tmp_path, check=True, capture_output=True)
    except FileNotFoundError:
        pytest.skip("openssl is not installed")
    config = {"gateway": {"tls": {"enabled": True, "certPath": "cert.pem", "keyPath": "key.pem"}}}
    served = await serve(config, ScriptedModel("Private"))
    assert b"HTTP" not in await served.raw(served.request_bytes("GET", "/healthz"))
    client = await (await served.open(tls=ssl.create_default_context(cafile=tmp_path / "cert.pem"))).greet()
    assert shown(await client.ask("hello")) == "Private"


@pytest.mark.parametrize("header", ["Forwarded", "X-Forwarded-Port", "X-Forwarded-Server", "Via", "CF-Connecting-IP"])
async def test_any_sign_of_a_proxy_makes_a_client_one_from_elsewhere(serve, header):
    with pytest.raises(Refused, match="device identity required"):
        await (await serve()).connect({header: "1"})
