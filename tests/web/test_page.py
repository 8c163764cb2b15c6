"""The web page as a user meets it. Starting a gateway and a browser profile is dear, so each test is a whole visit."""

import base64
import json
import math
import random
import re
import socket
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect

from clawtrio import open_engine
from clawtrio.channels.pairing import Pairing
from clawtrio.envelope import Route
from tests.support.browser import Blocking, in_thread, say, store_sessions
from tests.support.gateway import MAIN, PROXIED, TOKEN
from tests.support.transcripts import entry, reply, said

FOLLOWUP = {"messages": {"queue": {"mode": "followup"}}}
IMPATIENT = {"agents": {"defaults": {"maxConcurrent": 1}}, "diagnostics": {"stuckSessionWarnMs": 1000}}
MARKUP = '<img src="x" onerror="document.title=1"><script>document.title=2</script> <b>plain</b>'
PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def choose(page, action):
    press(page, "Session actions")
    press(page, action)


def test_signing_in_and_out(start, visit):
    site = start()
    page = visit(site.url)
    page.get_by_label("Gateway token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("not the gateway")
    page.keyboard.type(f" {TOKEN} \n")
    expect(page.get_by_text("No sessions yet")).to_be_visible()
    assert TOKEN not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")
    page.reload()
    press(page, "Sign out")
    press(page.get_by_role("dialog"), "Sign out")
    expect(page.get_by_label("Gateway token")).to_be_focused()
    assert site.client.call("device.pair.list")["paired"] == []
    page.goto(site.link)
    expect(page.get_by_text("Start a conversation")).to_be_visible()
    assert page.url == site.url


def test_a_browser_elsewhere_waits_to_be_paired(start, visit):
    site = start()
    page = visit(site.link, extra_http_headers=PROXIED)
    expect(page.get_by_role("heading", name="Waiting for approval")).to_be_visible()
    [request] = site.client.call("device.pair.list")["pending"]
    expect(page.locator("pre")).to_have_text(f"clawtrio devices approve {request['requestId']}")
    site.client.call("device.pair.approve", requestId=request["requestId"])
    expect(page.get_by_text("Start a conversation")).to_be_visible()


def test_a_turn_streams_calls_a_tool_and_asks_for_approval(start, visit):
    site = start()
    page = visit(site.link)
    expect(page.get_by_text("Start a conversation")).to_be_visible()
    page.locator("[type=file]").set_input_files({"name": "dot.png", "mimeType": "image/png", "buffer": PIXEL})
    expect(page.get_by_label("Remove dot.png")).to_be_visible()
    say(page, MARKUP)
    call = site.next_call()
    assert base64.b64encode(PIXEL).decode() in json.dumps(call.body)
    call.part("Let me **look**.")
    expect(page.locator(".live strong")).to_have_text("look")
    call.use("exec", command="echo '<i>'$((6*7)) # \u202e")
    expect(page.get_by_label("Approval")).to_contain_text("# \\u202e")
    expect(page).to_have_title("(1) main · clawtrio")
    press(page, "Allow once")
    expect(page.get_by_role("textbox", name="Message")).to_be_focused()
    call = site.next_call()
    call.part("It is ")
    expect(page.locator(".markdown:visible")).to_have_text(["Let me look.", "It is"])

    page.reload()
    expect(page.locator(".markdown:visible")).to_have_text(["Let me look.", "It is"])
    call.say(f"42. {MARKUP} [a](javascript:alert(1)) ![b]({site.model.url}/b.png)", prompt_tokens=50_000)
    expect(page.get_by_role("meter")).to_have_attribute("aria-valuenow", "25")
    expect(page.locator(".markdown:visible")).to_have_text(
        ["Let me look.", f"It is 42. {MARKUP} [a](javascript:alert(1)) Image: b"]
    )
    expect(page.locator(".bubble")).to_have_text([MARKUP])
    assert page.locator(".timeline img").evaluate_all("all => all.map(image => image.naturalWidth)") == [1]
    page.locator(".tool[data-state=done] summary").click()
    expect(page.locator(".tool-output")).to_contain_text("<i>42")

    say(page, "Go on")
    call = site.next_call()
    call.part("Same")
    say(page, "Steer")
    expect(page.locator(".queue li")).to_have_text(["1SteerJoins this turn"])
    call.finish()
    call = site.next_call()
    call.part("Same again")
    latest = page.locator("article:nth-last-child(-n+3), .live").locator(".bubble, .markdown")
    expect(latest).to_have_text(["Go on", "Same", "Steer", "Same again"])
    call.fail(400, "<b>No</b> such luck")
    expect(page.locator(".problem")).to_have_text([re.compile("<b>No</b> such luck")])


def test_queueing_stopping_and_commands_by_keyboard(start, visit):
    site = start({"messages": {"queue": {"mode": "followup", "cap": 2, "drop": "new"}}})
    page = visit(site.link)
    field = page.get_by_role("textbox", name="Message")
    expect(field).to_be_focused()
    page.keyboard.type("one")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("more\ntwo\nthree\nfour\n")
    call = site.next_call()
    assert call.news.endswith("one\nmore")
    expect(page.locator(".queue li")).to_have_text(["1two", "2three"])
    expect(page.locator(".problem")).to_contain_text("queue was full")
    page.get_by_label("Cancel message 1").press("Enter")
    expect(page.locator(".queue li")).to_have_text(["1three"])
    call.part("Half an answer")
    expect(page.get_by_text("Half an answer")).to_be_visible()
    field.press("Escape")
    stopped = page.locator("article", has_text="Stopped before it ran.")
    expect(stopped).to_contain_text("three")
    stopped.get_by_role("button", name="Send again").press("Enter")
    site.next_call().say("Third answer")
    expect(page.locator(".markdown:visible")).to_have_text(["Half an answer", "Third answer"])
    expect(page.get_by_text("Stopped", exact=True)).to_be_visible()
    press(page, "Edit")
    expect(field).to_have_value("four")

    field.fill("/who")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".note")).to_contain_text("device:")
    page.keyboard.press("Control+Shift+O")
    expect(page.get_by_role("heading", name="New chat")).to_be_visible()
    page.keyboard.type("Plan the move\n")
    expect(page.locator(".session-title")).to_have_count(2)
    expect(page.get_by_role("heading", name="Plan the move")).to_be_visible()
    page.keyboard.press("Control+k")
    page.keyboard.insert_text("agent:main:main")
    page.keyboard.press("Enter")  # Before the list has caught up.
    expect(page.get_by_text("Third answer")).to_be_visible()
    expect(page.locator(".note")).to_contain_text("device:")
    expect(field).to_be_focused()


def test_a_message_that_meets_a_stopping_gateway_is_sent_again(start, visit):
    site, refused = start(), []

    def stop_at_the_first_send(socket):
        server = socket.connect_to_server()

        def pass_on(text):
            if (request := json.loads(text))["method"] != "chat.send" or refused:
                server.send(text)
                return
            refused.append(request)
            error = {"code": "UNAVAILABLE", "message": "Stopping.", "details": {"code": "CLOSING"}}
            socket.send(json.dumps({"type": "res", "id": request["id"], "ok": False, "error": error}))
            socket.close()

        socket.on_message(pass_on)

    page = visit(site.link, lambda page: page.route_web_socket("**", stop_at_the_first_send))
    say(page, "first")
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    assert refused
    assert site.next_call().news.endswith("first")


def test_no_message_is_lost_or_doubled_when_the_connection_breaks(start, visit):
    site, sends = start(FOLLOWUP), []

    def lose_the_first_acknowledgement(socket):
        server = socket.connect_to_server()

        def pass_on(text):
            payload = json.loads(text).get("payload")
            is_ack = isinstance(payload, dict) and payload.get("status") in ("started", "in_flight")
            sends.extend([text] * is_ack)
            socket.close() if is_ack and len(sends) == 1 else socket.send(text)

        server.on_message(pass_on)

    page = visit(site.link, lambda page: page.route_web_socket("**", lose_the_first_acknowledgement))
    say(page, "first")
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    expect(page.locator(".banner")).to_be_empty()
    site.next_call().say("One")
    expect(page.get_by_label("Copy")).to_be_visible()
    assert len(sends) == 2

    site.kill()
    expect(page.locator(".banner")).to_contain_text("Reconnecting")
    say(page, "second")
    expect(page.get_by_text("Will be sent when the gateway is back")).to_be_visible()
    page.goto("about:blank")
    site.start()
    page.goto(site.url)
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    site.next_call().say("Two")
    expect(page.locator(".bubble, .markdown:visible")).to_have_text(["first", "One", "second", "Two"])
    assert len(site.model.calls) == 2


def test_a_reply_is_shown_once_when_its_turn_ends_while_the_history_is_asked_for(start, visit):
    site, held, allowed = start(), [], math.inf

    def let_through(count=0):
        nonlocal allowed
        allowed += count
        while held and allowed:
            allowed -= 1
            held.pop(0)()

    def hold_requests_for_history(socket):
        server = socket.connect_to_server()

        def pass_on(text):
            if json.loads(text)["method"] == "chat.history":
                held.append(lambda: server.send(text))
                let_through()
            else:
                server.send(text)

        socket.on_message(pass_on)

    page = visit(site.link, lambda page: page.route_web_socket("**", hold_requests_for_history))
    expect(page.get_by_text("Start a conversation")).to_be_visible()
    allowed = 0
    run_id, first = site.client.send("hello"), site.next_call()
    first.part("One. ")
    expect(page.locator(".markdown:visible")).to_have_text(["One."])
    first.use("sessions_list")
    site.next_call().say("Two.")
    site.client.end_of(run_id)
    let_through(2)  # One look, which asks again since the session is new.
    expect(page.locator(".bubble, .markdown:visible")).to_have_text(["hello", "One.", "Two."])


def test_a_call_and_its_result_are_one_card_across_pages(start, visit, tmp_path):
    calls = [{"type": "toolCall", "id": f"c{number}", "name": "read", "arguments": {}} for number in range(45)]
    messages = [{"role": "assistant", "content": calls}]
    messages += ({"role": "toolResult", "toolCallId": call["id"], "content": "Found"} for call in calls)
    entries = [entry("message", f"m{at + 1}", f"m{at}", message=message) for at, message in enumerate(messages)]
    store_sessions(tmp_path, {"main": [said("m0", None), *entries, said("last", entries[-1]["id"])]})
    page = visit(start().link, viewport={"width": 1000, "height": 4000})
    expect(page.get_by_text("m0", exact=True)).to_be_attached()
    expect(page.locator(".tool[data-state=done]")).to_have_count(45)
    expect(page.locator(".tool")).to_have_count(45)


def test_long_lists_marks_and_branches(start, visit, tmp_path):
    long = [said(f"m{number}", f"m{number - 1}" if number else None) for number in range(400)]
    long.append(entry("compaction", "c", "m399", summary="The gist", firstKeptEntryId="m398", tokensBefore=9000))
    long[398]["message"]["provenance"] = {"kind": "inter_session"}
    forked = [said("root", None), said("left", "root"), said("right", "root")]
    others = {f"s{number}": [] for number in range(500)}
    store_sessions(tmp_path, {"main": long, "forked": forked, **others}, forked={"label": MARKUP})
    site = start()
    page = visit(site.link)
    page.get_by_text("Compacted from 9K tokens").click()
    expect(page.get_by_text("The gist")).to_be_visible()
    page.get_by_text("Message from another session").click()
    expect(page.locator(".note")).to_have_text("m398")
    read_all = """async (scroller, [step, last]) => {
        const seen = new Set(), deadline = Date.now() + 30000;
        const isInView = ({ top, bottom }) => top < innerHeight && bottom > 0;
        const isLoading = () => [...scroller.querySelectorAll(".page:empty")]
            .some((page) => isInView(page.getBoundingClientRect()));
        while (!seen.has(last) && Date.now() < deadline) {
            if (step < 0 || !isLoading()) scroller.scrollTop += step;
            await new Promise((resolve) => setTimeout(resolve, 20));
            scroller.querySelectorAll(".bubble").forEach((bubble) => seen.add(bubble.textContent));
        }
        return seen.size;
    }"""
    site.kill()
    page.get_by_label("Conversation").evaluate("scroller => scroller.scrollTop = 0")
    site.start()
    assert page.get_by_label("Conversation").evaluate(read_all, [-1000, "m0"]) == 399
    expect(page.get_by_text("m300", exact=True)).to_have_count(0)
    page.get_by_label("Conversation").evaluate("scroller => scroller.scrollTop = 0")
    expect(page.get_by_text("m0", exact=True)).to_be_in_viewport()
    assert page.get_by_label("Conversation").evaluate(read_all, [600, "m379"]) == 399

    page.get_by_role("navigation").evaluate("list => list.scrollTop = list.scrollHeight")
    expect(page.get_by_role("link", name="s499")).to_be_in_viewport()
    assert page.locator(".session").count() <= 80
    expect(page.locator(".session[tabindex='0']")).to_have_count(1)
    page.get_by_role("searchbox").fill("nothing like it")
    expect(page.get_by_text("No message matches")).to_be_visible()
    page.get_by_role("searchbox").fill("<B>plain")
    page.get_by_text(MARKUP).click()
    expect(page.locator(".bubble")).to_have_text(["root", "right"])
    press(page, "Show the branches")
    expect(page.locator(".entry:not([data-active])")).to_have_text(["Userleft"])
    page.keyboard.press("ArrowUp")
    page.keyboard.press("Enter")
    press(page, "Continue from here")
    expect(page.get_by_text("Working.")).to_be_visible()
    site.next_call().say("Went right")
    expect(page.locator(".bubble")).to_have_text(["root", "left"])

    press(page, "Show the branches")
    page.get_by_role("button", name="root").click()
    press(page, "Fork into a new session")
    expect(page.locator(".bubble")).to_have_text(["root"])
    choose(page, "Rename")
    page.get_by_label("Name", exact=True).fill("A fork")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="A fork")).to_be_visible()
    choose(page, "Choose the model")
    page.get_by_role("combobox").select_option("fake/m")
    press(page, "Choose")
    choose(page, "Start over")
    press(page.get_by_role("dialog"), "Start over")
    expect(page.get_by_text("Start a conversation")).to_be_visible()
    [fork] = site.client.call("sessions.list", search="A fork")["sessions"]
    assert fork["modelOverride"] == "m"
    choose(page, "Compact now")
    expect(page.get_by_role("alert")).to_have_text("There is nothing to compact.")
    choose(page, "Delete")
    press(page.get_by_role("dialog"), "Delete")
    expect(page.get_by_text("m399", exact=True)).to_be_visible()
    assert site.client.call("sessions.describe", key=fork["key"])["session"] is None


def test_operations(start, visit, tmp_path):
    now = datetime.now(UTC).isoformat()
    store_sessions(tmp_path, {"old": [reply(991, time=now), reply(1991, model="n", time=now), reply(5)]})
    with in_thread(open_engine(tmp_path, config={})) as engine:
        stranger = Route(channel="telegram", to="1002")
        code = Blocking(Pairing(engine.target, "telegram", "default"), engine.token).ask("1002", MARKUP, stranger).code
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        telegram = {"botToken": "1:secret", "apiRoot": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        site = start({**FOLLOWUP, **IMPATIENT, "channels": {"telegram": telegram}})
        page = visit(site.link)
        page.get_by_role("link", name="Operations").click()
        expect(page.get_by_label("Channels")).to_contain_text(re.compile("Telegram.*Last error"))
    pairing = page.get_by_label("Chat pairing")
    expect(pairing).to_contain_text(re.compile(f"{re.escape(MARKUP)}.*1002.*{code}"))
    expect(page.locator(".counter")).to_have_text("1")
    press(pairing, "Let in")
    expect(page.locator(".counter")).to_have_count(0)
    press(pairing, "Revoke")
    press(page.get_by_role("dialog"), "Revoke")
    expect(pairing).to_be_hidden()
    expect(page.locator("figcaption strong")).to_have_text(["3K", "$1.00"])
    expect(page.locator("tbody th")).to_have_text(["p/n", "p/m"])

    for text, key in (("runs", MAIN), ("follows", MAIN), ("waits", "other")):
        site.client.send(text, key)
    steps = page.locator(".chain li")
    expect(steps).to_contain_text(["runsModel", "followsQueued #1", "waitsWaits for a slot"])
    expect(page.locator(".tile").first).to_contain_text("1 of 1 running, 1 waiting")
    steps.last.get_by_label("Stop this turn").click()
    expect(steps).to_have_count(2)
    site.next_call().use("exec", command="sleep 30")
    press(page, "Allow once")
    expect(steps.first).to_contain_text("Stalled")
    steps.first.get_by_label("Stop this turn").click()
    expect(steps).to_contain_text(["followsModel"])

    job = site.client.call("cron.add", name=MARKUP, schedule={"everyMs": 9_000_000}, payload={"message": "Report"})
    expect(page.get_by_label("Cron jobs")).to_contain_text(re.compile(f"{re.escape(MARKUP)}.*Next in 2 h"))
    site.client.call("cron.run", id=job["id"])
    press(page.get_by_label("Background tasks"), "Cancel")
    expect(page.get_by_label("Background tasks").locator(".badge")).to_have_text("cancelled")


@pytest.mark.parametrize("storage", ["files", "postgres"])
def test_a_day_of_searching_commands_and_a_restart(start, visit, request, storage):
    site = start(
        {"agents": {"list": [{"id": "main"}, {"id": "ops"}]}},
        storage == "postgres" and request.getfixturevalue("database_url"),
    )
    page, shown = visit(site.link), ".timeline :is(.bubble, .markdown:visible, .note)"
    say(page, "/whoami")
    expect(page.locator(".note")).to_be_visible()
    say(page, f"Where is the ferry? {MARKUP}")
    site.next_call().part("At the")
    expect(page.get_by_text("At the")).to_be_visible()
    site.kill()
    site.start()
    site.next_call().say("At the old harbour.")
    expect(page.get_by_label("Copy")).to_be_visible()
    say(page, "/queue")
    day = ["/whoami", "device:", "Where is", "At the old harbour.", "/queue", "steer"]
    expect(page.locator(shown)).to_have_text([re.compile(each) for each in day])
    page.reload()
    expect(page.locator(shown)).to_have_text([re.compile(each) for each in day])
    choose(page, "Start over")
    press(page.get_by_role("dialog"), "Start over")
    expect(page.get_by_text("Start a conversation")).to_be_visible()

    page.keyboard.press("Control+Shift+O")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(page.locator(".title small")).to_contain_text("agent:ops:dashboard")
    page.keyboard.press("Control+k")
    page.keyboard.type("ferry (")
    page.keyboard.press("ArrowDown")
    expect(page.locator(".hit:focus mark")).to_have_text("ferry")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text(re.compile(f"{re.escape(MARKUP)}.*old harbour.*began anew"))
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="main", exact=True)).to_be_visible()
    page.get_by_role("link", name="Operations").click()
    expect(page.locator("tbody th")).to_have_text(["fake/m"])
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_phone_without_web_crypto(start, visit):
    site = start()
    phone = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True, "color_scheme": "dark"}
    page = visit(site.link, lambda page: page.add_init_script("delete Crypto.prototype.subtle"), **phone)
    overflow = "Math.max(...[...document.querySelectorAll('html, .scroller')].map(e => e.scrollWidth - e.clientWidth))"
    page.get_by_role("textbox", name="Message").fill("x" * 300)
    press(page, "Send")
    site.next_call().say(
        f"{'y' * 300}\n\n```\n{'z' * 300}\n```\n\n{'|wide ' * 30}\n{'|-' * 30}\n\n" + "Line\n\n" * 40, "End"
    )
    expect(page.get_by_text("End", exact=True)).to_be_in_viewport()
    assert page.evaluate(overflow) == 0
    expect(page.get_by_role("searchbox")).to_be_hidden()
    press(page, "Show the sessions")
    expect(page.locator("body")).to_have_css("background-color", "rgb(24, 24, 26)")
    press(page, "Switch between light and dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    page.get_by_role("link", name="Operations").click()
    expect(page.locator("tbody th")).to_have_text(["fake/m"])
    expect(page.get_by_text("No device is paired")).to_be_visible()
    expect(page.get_by_role("searchbox")).to_be_hidden()
    assert page.evaluate(overflow) == 0


RENDERED = {
    "a *b* `<c>` \\* &amp; &#65; &no; 1 < 2": "<p>a <em>b</em> <code>&lt;c&gt;</code> * &amp; A &amp;no; 1 &lt; 2</p>",
    "3. a\n   - b": '<ol start="3"><li><span>a</span><ul><li><span>b</span></li></ul></li></ol>',
    "a<BR>b<br x>": '<p>a<br>b<span class="plain">&lt;br x&gt;</span></p>',
    "- [x] a": '<ul><li><input type="checkbox" disabled="" checked=""><span>a</span></li></ul>',
    "<div>\n*a*\n</div>": '<p class="plain">&lt;div&gt;\n*a*\n&lt;/div&gt;</p>',
    "[a](data:text/html,b) [c](/d) <JavaScript:e>": "<p>[a](data:text/html,b) [c](/d) &lt;JavaScript:e&gt;</p>",
    "[a](mailto:b)": '<p><a href="mailto:b" title="mailto:b" target="_blank" rel="noopener noreferrer">a</a></p>',
}
BLOCKS = [
    "# h",
    "text *em*",
    "- a",
    "  b",
    "1. c",
    "> q",
    "```",
    "|a|b|\n|-|-|",
    "===",
    "[r]",
    "[r]: http://e.test",
    "<p>",
]


def test_markdown_is_the_same_streamed_or_whole(start, visit):
    page, rng = visit(start().url), random.Random(1)
    render = """async ([texts, step]) => {
        const { Markdown } = await import("./web/markdown.js");
        return texts.map((text) => {
            const markdown = new Markdown();
            for (let end = step; end < text.length + step; end += step) markdown.show(text.slice(0, end));
            return markdown.element.innerHTML;
        });
    }"""
    assert page.evaluate(render, [list(RENDERED), 1000]) == list(RENDERED.values())
    texts = ["".join(rng.choice(BLOCKS) + rng.choice(("\n", "\n\n", "\r\n")) for _ in range(10)) for _ in range(100)]
    assert page.evaluate(render, [texts, 3]) == page.evaluate(render, [texts, 1000])
    [deep] = page.evaluate(render, [["> " * 20_000 + "bottom"], 100_000])
    assert "bottom" in deep
    cells, addresses = (
        f"{'|a' * 3000}\n{'|-' * 3000}\n" + "|x\n" * 1000,
        f"[a]: http://e.test/{'x' * 99_000}\n\n" + "[a] " * 2000,
    )
    assert page.evaluate(render, [[cells, addresses], 200_000]) == [
        f'<p class="plain">{text}</p>' for text in (cells, addresses)
    ]
