"""Codex's app-server, played by a puppet. tests/peers has the real one."""

import pytest

from clawtrio import events
from tests.runtimes.stage import FULL
from tests.support.world import MAIN, ended
from tests.tools.harness import until

IDS = {"threadId": "th", "turnId": "tu"}


async def serve(codex, method, result=None):
    """Expect a request, and refuse it if there is no `result`."""
    request = await codex.hear()
    assert request["method"] == method
    assert "jsonrpc" not in request
    answer = {"error": {"code": -32600, "message": "no"}} if result is None else {"result": result}
    await codex.write({"id": request["id"], **answer})
    return request["params"]


async def open_turn(codex, method="thread/start", lost=False):
    await serve(codex, "initialize", {})
    assert await codex.hear() == {"method": "initialized"}
    if lost:
        await serve(codex, "thread/resume")
    codex.thread = await serve(codex, method, {"thread": {"id": "th"}})
    codex.prompt = (await serve(codex, "turn/start", {"turn": {"id": "tu"}}))["input"][0]["text"]
    await codex.write(news("turn/started", turn={"id": "tu"}))
    return codex


async def begin(stage, text, *arguments, **options):
    turn, codex = await stage.begin(text)
    return turn, await open_turn(codex, *arguments, **options)


def news(method, **params):
    return {"method": method, "params": IDS | params}


def message(text, phase=None, **params):
    return news("item/completed", item={"type": "agentMessage", "id": text, "text": text, "phase": phase}, **params)


async def complete(codex, *earlier, status="completed", **fields):
    await codex.write(*earlier, news("turn/completed", turn={"id": "tu", "status": status, **fields}))
    assert await codex.whole_input() == ""
    await codex.exit()


async def test_a_turn_a_resumed_one_and_one_whose_thread_is_gone(stage):
    await stage.start("codex/gpt", **FULL)
    turn, codex = await begin(stage, "I am Ada.")
    assert (codex.thread["model"], codex.thread["approvalPolicy"]) == ("gpt", "never")
    counts = {"last": {"inputTokens": 100, "cachedInputTokens": 40, "outputTokens": 7}}
    await codex.write(news("item/agentMessage/delta", delta="Hel"))
    await until(lambda: stage.world.seen(events.TextDelta))
    usage = news("thread/tokenUsage/updated", tokenUsage=counts)
    await complete(codex, message("Hello."), message("A subagent.", threadId="other"), usage)
    outcome = await ended(turn)
    assert (outcome.text, outcome.input_tokens, outcome.output_tokens) == ("Hello.", 100, 7)
    assert (await stage.row())["cliSessionIds"] == {"codex": "th"}

    turn, codex = await begin(stage, "Hush.", "thread/resume")
    assert "Ada" not in codex.prompt
    await complete(codex, message("NO_REPLY"))
    assert (await ended(turn)).status == "silent"

    turn, codex = await begin(stage, "Who am I?", lost=True)
    assert "I am Ada." in codex.prompt
    await complete(codex, status="failed", error={"message": "Out of credit."})
    assert (await ended(turn)).reason == "codex: Out of credit."


async def test_messages_within_the_quiet_window_are_one_steer(stage):
    await stage.start("codex/gpt", messages={"queue": {"debounceMs": 700}})
    first, codex = await begin(stage, "first")
    later = await stage.world.send_all("second", "third")
    steer = await serve(codex, "turn/steer", {})
    assert steer["expectedTurnId"] == "tu"
    assert [item["text"].split()[-1] for item in steer["input"]] == ["second", "third"]
    await complete(codex, message("NO_REPLY"), message("All three."))
    assert (await ended(first)).text == "All three."
    assert [(await ended(turn)).answered_by for turn in later] == [first.run_id] * 2
    assert await stage.stored("user") == ["first", "second", "third"]


@pytest.mark.parametrize("how", ["refused", "too late"])
async def test_a_steer_that_is_not_delivered_follows_and_its_sender_is_told(stage, how):
    await stage.start("codex/gpt", messages={"queue": {"debounceMs": 0 if how == "refused" else 700}})
    _, codex = await begin(stage, "first")
    second = await stage.world.send("second")
    if how == "refused":
        await serve(codex, "turn/steer")
        await until(lambda: stage.world.seen(events.Queued))
    await complete(codex, message("One."))
    codex = await open_turn(await stage.next_start(), "thread/resume")
    assert codex.prompt.endswith("] second")
    await complete(codex, message("Two."))
    assert (await ended(second)).text == "Two."
    told = stage.world.seen(events.Steered | events.Queued | events.Started, second)
    assert list(map(type, told)) == [events.Steered, events.Queued, events.Started]
    assert await stage.stored("user") == ["first", "second"]


async def test_an_abort_interrupts_the_turn_and_withdraws_its_question(stage, nursery):
    engine = await stage.start("codex/gpt")
    turn, codex = await begin(stage, "hi")
    await codex.write({"id": 0, **news("item/commandExecution/requestApproval", command="ls")})
    await until(engine.approvals.pending)
    nursery.start_soon(engine.abort, MAIN)
    heard = {each.get("method"): each for each in (await codex.hear(), await codex.hear())}
    assert heard["turn/interrupt"]["params"] == IDS
    assert "error" in heard[None]
    assert (await ended(turn)).status == "aborted"
    assert codex.is_gone
    assert not engine.approvals.pending()


@pytest.mark.parametrize(
    ("last", "status"),
    [([], "failed"), ([message("Done.")], "answered"), ([message("So far", phase="partial_answer")], "failed")],
)
async def test_a_turn_that_goes_quiet_is_interrupted(stage, last, status):
    await stage.start("codex/gpt", server={"turnCompletionIdleTimeoutMs": 400})
    turn, codex = await begin(stage, "hi")
    await codex.write(*last)
    assert await serve(codex, "turn/interrupt", {}) == IDS
    await complete(codex, status="interrupted")
    assert (await ended(turn)).status == status


async def test_restrictions_of_its_own_hold_under_an_open_exec_policy(stage):
    engine = await stage.start("codex/gpt", server={"sandbox": "read-only"}, **FULL)
    _, codex = await begin(stage, "hi")
    assert (codex.thread["approvalPolicy"], codex.thread["sandbox"]) == ("untrusted", "read-only")
    await codex.write({"id": 0, **news("item/commandExecution/requestApproval", command="rm a")})
    await until(engine.approvals.pending)
    assert "rm a" in engine.approvals.pending()[0].action


async def test_its_death_fails_the_turn_with_its_last_words(stage):
    await stage.start("codex/gpt")
    turn, codex = await begin(stage, "hi")
    await codex.exit(code=101, stderr="panicked")
    assert "panicked" in (await ended(turn)).reason


async def test_approvals_and_the_engines_tools(stage):
    async def look_up(order: int) -> str:
        """Find an order."""
        return f"Order {order} has left."

    engine = await stage.start("codex/gpt", server={"turnCompletionIdleTimeoutMs": 5000})
    engine.add_tool(look_up)
    turn, codex = await begin(stage, "hi")
    assert (codex.thread["approvalPolicy"], codex.thread["sandbox"]) == ("untrusted", "workspace-write")
    assert {"look_up", "exec", "write"} & {tool["name"] for tool in codex.thread["dynamicTools"]} == {"look_up"}

    async def ask(method, owner_says=None, **params):
        await codex.write({"id": 0, **news(method, **params)})
        if owner_says is not None:
            await until(engine.approvals.pending)
            engine.approvals.answer(engine.approvals.pending()[0].approval_id, owner_says)
        return (await codex.hear())["result"]

    assert await ask("item/commandExecution/requestApproval", True, command="ls") == {"decision": "accept"}
    assert await ask("item/commandExecution/requestApproval", False, command="ls") == {"decision": "decline"}
    for path, owner_says, decision in (
        ("a", None, "accept"),
        ("../a", False, "decline"),
        (".codex/a", False, "decline"),
    ):
        item = {"type": "fileChange", "id": path, "changes": [{"path": path, "kind": {"type": "add"}}]}
        await codex.write(news("item/started", item=item))
        assert await ask("item/fileChange/requestApproval", owner_says, itemId=path) == {"decision": decision}
    result = await ask("item/tool/call", callId="c", tool="look_up", arguments={"order": 7})
    assert result == {"contentItems": [{"type": "inputText", "text": "Order 7 has left."}], "success": True}
    await complete(codex, message("Done."))
    assert (await ended(turn)).text == "Done."
    assert len(await stage.stored("toolResult")) == 4


def used(step, tokens=100_000, **params):
    counts = {"last": {"inputTokens": tokens, "outputTokens": 0}, "total": {"inputTokens": step * tokens}}
    return news("thread/tokenUsage/updated", tokenUsage=counts, **params)


@pytest.mark.parametrize("elsewhere", [{}, {"threadId": "subagent", "turnId": "its own"}])
@pytest.mark.parametrize(
    ("limits", "name"),
    [
        ({"maxSteps": 2}, "maxSteps"),
        ({"spend": {"perRunUsd": 0.3}}, "perRunUsd"),
        ({"spend": {"perDayUsd": 0.3}}, "perDayUsd"),
    ],
)
async def test_it_is_interrupted_at_a_limit_and_no_fallback_goes_on(stage, limits, name, elsewhere):
    await stage.start("codex/gpt-6-sol", fallbacks=["own/m"], clawtrio=limits)
    turn, codex = await begin(stage, "hi")
    await codex.write(used(1), used(2, **elsewhere))
    await serve(codex, "turn/interrupt", {})
    await complete(codex, status="interrupted")
    assert name in (await ended(turn)).reason
    assert not stage.world.model.requests


async def test_an_answer_that_crosses_a_limit_stands(stage):
    await stage.start("codex/gpt-6-sol", clawtrio={"maxSteps": 1, "spend": {"perRunUsd": 0.1}})
    turn, codex = await begin(stage, "hi")
    counts = {"last": {"inputTokens": 300_000, "cachedInputTokens": 100_000, "cacheWriteInputTokens": 100_000}}
    await complete(codex, message("Done."), news("thread/tokenUsage/updated", tokenUsage=counts))
    outcome = await ended(turn)
    assert (outcome.text, outcome.cost_usd) == ("Done.", pytest.approx(0.2 + 0.02 + 0.25))


async def test_a_failed_turn_counts_towards_the_day(stage):
    await stage.start("codex/gpt-6-sol", clawtrio={"spend": {"perDayUsd": 0.1}})
    turn, codex = await begin(stage, "hi")
    await complete(codex, message("So"), used(1), status="failed")
    await ended(turn)
    assert "perDayUsd" in (await ended(await stage.world.send("again"), 5)).reason


@pytest.mark.parametrize(("cause", "method"), [("badRequest", "thread/start"), ("serverOverloaded", "thread/resume")])
async def test_a_thread_that_the_model_refuses_is_given_up(stage, cause, method):
    await stage.start("codex/gpt")
    turn, codex = await begin(stage, "one")
    await complete(codex, message("One."))
    await ended(turn)
    turn, codex = await begin(stage, "two", "thread/resume")
    await complete(codex, status="failed", error={"message": "No.", "codexErrorInfo": cause})
    await ended(turn)
    await begin(stage, "three", method)


async def test_an_answer_from_before_a_steer_is_stored_before_it(stage):
    await stage.start("codex/gpt")
    turn, codex = await begin(stage, "first")
    await codex.write(message("One."))
    await until(lambda: stage.world.seen(events.TextDelta))
    await stage.world.send("second")
    await serve(codex, "turn/steer", {})
    await until(lambda: len(stage.world.seen(events.MessageAdded)) == 2)
    await complete(codex, message("Two."))
    assert (await ended(turn)).text == "One.\n\nTwo."
    roles = [entry["message"]["role"] for entry in await stage.world.entries() if "message" in entry]
    assert roles == ["user", "assistant"] * 2
