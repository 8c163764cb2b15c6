"""Compaction and the memory flush."""

import pytest
import trio

from clawtrio import events
from clawtrio.context.estimate import estimate, estimate_text
from clawtrio.envelope import TurnOptions
from clawtrio.errors import ModelError, Unavailable
from clawtrio.messages import text_of
from clawtrio.testing import call as tool_call
from tests.support.world import GUEST, MAIN, defaults, ended, queue, used

WINDOW = 100_000  # With the reserve's floor of 20,000: a flush from 76,000, a summary above 80,000.
OVERFLOW = ModelError("too long", "overflow")


def compaction(flush=False, agent=None, **options):
    settings = {"keepRecentTokens": 2000, "memoryFlush": {"enabled": flush, "prompt": "flush-now"}, **options}
    return defaults(compaction=settings, **agent or {})


def kind(call):
    return "summary" if not call.request.tools else "flush" if "flush-now" in call.news else "chat"


async def long_session(world, config=None, window=WINDOW, **options):
    world.model.context_window = window
    await world.start(config or compaction(), **options)
    await world.turn("the-oldest-question")
    for number in range(6):
        await world.turn(f"question {number} " + "word " * 400, f"answer {number} " + "word " * 400)


async def expect(world, expected):
    call = await world.next_call()
    assert kind(call) == expected
    return call


async def compactions(world):
    return [entry for entry in await world.entries() if entry["type"] == "compaction"]


async def settle_housekeeping(world):
    kinds = []
    while call := await world.maybe_call():
        kinds.append(kind(call))
        call.answer("the-summary" if kinds[-1] == "summary" else "NO_REPLY")
    return kinds


@pytest.mark.parametrize(
    ("tokens", "options", "compacts"),
    [
        (79_000, {}, False),
        (81_000, {}, True),
        (81_000, {"enabled": False}, False),
        (81_000, {"reserveTokens": 10_000}, True),
        (81_000, {"reserveTokens": 10_000, "reserveTokensFloor": 0}, False),
        (71_000, {"reserveTokens": 30_000}, True),
    ],
)
async def test_the_threshold_is_the_window_less_the_reserve(world, tokens, options, compacts):
    await long_session(world, compaction(**options))
    await world.turn("one", tokens=tokens)
    assert await settle_housekeeping(world) == ["summary"] * compacts
    text = (await world.turn("two")).text
    assert ("the-summary" in text, "the-oldest-question" in text) == (compacts, not compacts)
    assert "answer 5" in text
    assert (await world.engine.sessions.get(MAIN)).compaction_count == compacts


async def test_a_greeting_does_not_compact_a_small_window(world):
    world.model.context_window = 16_000
    await world.start()
    await world.turn("hi", tokens=3000)
    assert not await world.maybe_call()


async def test_nobody_waits_for_a_slow_summary_and_its_stale_usage_does_not_repeat_it(world):
    await long_session(world, compaction(agent={"verboseDefault": "on"}))
    await world.turn("one", tokens=85_000)
    summary = await expect(world, "summary")
    began = trio.current_time()
    for number in range(3):
        await world.turn(f"meanwhile {number}", tokens=86_000)
    assert trio.current_time() == began
    turn, call = await world.begin("in flight")
    summary.answer("the-summary")
    await trio.sleep(1)
    assert not await compactions(world)  # Not during a model call.
    call.answer("ok", used(87_000))
    await ended(turn)
    assert not await world.maybe_call()
    text = (await world.turn("after")).text
    assert all(word in text for word in ("the-summary", "meanwhile 0", "in flight"))
    assert not await world.maybe_call()
    assert len(await compactions(world)) == 1
    assert [event.text for event in world.seen(events.Notice)] == ["🧹 Auto-compaction complete (count 1)."]
    assert [event.trigger for event in world.seen(events.CompactionStarted)] == ["threshold"]
    assert [event.completed for event in world.seen(events.CompactionEnded)] == [True]


async def test_an_overflow_after_a_tool_compacts_and_carries_on_without_repeating_anything(world):
    runs = []

    def pay() -> str:
        """Pay."""
        runs.append(1)
        return "paid-once"

    await long_session(world, compaction() | queue(mode="followup"), tools=[pay])
    turn, call = await world.begin("the-new-question")
    call.answer(tool_call("pay"))
    (await expect(world, "chat")).answer(OVERFLOW)
    summary = await expect(world, "summary")
    waiting = await world.send_all("a", "b", "c")
    summary.answer("the-summary")
    retry = await expect(world, "chat")
    assert [retry.text.count(word) for word in ("the-summary", "the-new-question", "paid-once")] == [1, 1, 1]
    retry.answer("the-answer")
    assert ((await ended(turn)).text, runs) == ("the-answer", [1])
    assert [call.news[-1] for call in await world.drain()] == ["a", "b", "c"]
    assert all(turn.ended for turn in waiting)
    assert world.seen(events.CompactionEnded, turn)[0].will_retry


async def test_a_turn_that_overflows_uses_the_summary_that_is_being_written(world):
    await long_session(world)
    await world.turn("one", tokens=85_000)
    summary = await expect(world, "summary")
    _, call = await world.begin("two")
    call.answer(OVERFLOW)
    assert not await world.maybe_call()
    summary.answer("the-summary")
    assert "the-summary" in (await expect(world, "chat")).text


async def test_a_request_that_cannot_fit_is_not_sent(world):
    await long_session(world, compaction(enabled=True))
    turn, call = await world.begin("one")
    call.answer(tool_call("missing"), used(WINDOW))
    (await expect(world, "summary")).answer("the-summary")
    (await expect(world, "chat")).answer("ok")
    assert (await ended(turn)).status == "answered"
    assert not await world.maybe_call()


async def test_a_model_that_always_overflows_gets_a_few_attempts(world):
    await long_session(world)
    world.model.requests.clear()
    world.model.otherwise = lambda request: OVERFLOW if request.tools else "the-summary"
    outcome = await world.ask("hello")
    assert outcome.status == "failed"
    assert "does not fit" in outcome.reason
    assert len(world.model.requests) <= 6


@pytest.mark.parametrize("reply", [ModelError("HTTP 400", "bad_request"), "", " \n", "NO_REPLY", "## \n---", None])
async def test_a_failed_blank_or_hung_summary_drops_nothing(world, reply):
    await long_session(world, compaction(timeoutSeconds=30))
    world.model.otherwise = reply
    assert (await world.ask("/compact")).status == "failed"
    world.model.otherwise = None
    while world.model.held_calls:
        assert (await world.next_call()).hung_up.is_set()
    assert not await compactions(world)
    assert "the-oldest-question" in (await world.turn("go on")).text
    assert [event.completed for event in world.seen(events.CompactionEnded)] == [False]


async def test_a_turn_that_cannot_go_on_without_a_summary_says_so(world):
    await long_session(world)
    world.model.otherwise = lambda request: OVERFLOW if request.tools else ModelError("summariser-down", "bad_request")
    assert "summariser-down" in (await world.ask("hello")).reason
    assert not await compactions(world)


async def test_compact_passes_its_focus_on_builds_on_the_last_summary_and_does_not_repeat(world):
    await long_session(world)
    command, summary = await world.begin("/compact keep-the-dates")
    assert all(word in summary.text for word in ("keep-the-dates", "the-oldest-question"))
    await world.turn("meanwhile")
    summary.answer("first-summary")
    assert "Compacted" in (await ended(command)).text
    assert "nothing to compact" in (await world.ask("/compact")).text
    await world.turn("more")
    command, summary = await world.begin("/compact")
    assert "first-summary" in summary.text
    summary.answer("second-summary")
    await ended(command)
    ids = {entry["id"] for entry in await world.entries()}
    assert [entry["firstKeptEntryId"] in ids for entry in await compactions(world)] == [True, True]
    assert await world.engine.sessions.compact("never-used") is None


@pytest.mark.parametrize("how", ["/stop", "/new"])
async def test_a_stop_or_a_reset_cancels_housekeeping(world, how):
    await long_session(world)
    await world.turn("one", tokens=85_000)
    summary = await expect(world, "summary")
    await world.ask(how)
    await trio.sleep(1)
    assert summary.hung_up.is_set()
    assert "the-summary" not in (await world.turn("go on")).text


async def test_a_stopped_compaction_raises_a_plain_error(world):
    await long_session(world)

    async def stop_it():
        await world.next_call()
        await world.engine.abort(MAIN)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(stop_it)
        with pytest.raises(Unavailable, match="stopped"):
            await world.engine.sessions.compact(MAIN)


def strict_model(window, shown):
    """Refuses what is over its real window, which the engine may not know."""

    def reply(request):
        if sum(map(estimate, request.messages)) > window:
            return OVERFLOW
        if request.tools:
            return "ok"
        shown.append(text_of(request.messages[0].content))
        return "the-summary"

    return reply


@pytest.mark.parametrize("real_window", [8000, 3000])
async def test_a_message_of_twice_the_window_fails_alone_and_is_summarised_in_pieces(world, real_window):
    shown = []
    world.model.context_window, world.model.otherwise = 8000, strict_model(real_window, shown)
    await world.start()
    assert (await world.ask(" ".join(f"fact{n}." for n in range(8000)))).status == "failed"
    assert (await world.ask("are you there?")).text == "ok"
    assert all(any(f"fact{n}." in piece for piece in shown) for n in range(0, 8000, 37))


@pytest.mark.parametrize("real_window", [16_000, 3000])
async def test_five_results_of_a_third_of_the_window_do_not_wedge_a_turn(world, real_window):
    def dump() -> str:
        """Return a lot."""
        return "line\n" * 4300

    world.model.context_window, world.model.otherwise = 16_000, strict_model(real_window, [])
    world.model.steps.append([tool_call("dump") for _ in range(5)])
    await world.start(tools=[dump])
    assert (await world.ask("dump it all")).text == "ok"


async def test_a_separate_summary_model_is_asked_first_and_cannot_wedge_the_session(world):
    cheap = type(world.model)("cheap-summary", otherwise=ModelError("gone", "not_found"))
    await long_session(world, compaction(model="cheap/m"), providers={"cheap": cheap})
    await world.ask("/compact")
    assert "cheap-summary" in (await world.turn("more")).text
    command, summary = await world.begin("/compact")
    summary.answer("own-summary")
    assert (await ended(command)).status == "answered"


@pytest.mark.parametrize(
    ("verdict", "summary"), [(None, "by-model"), ("by-hook", "by-hook"), (False, None), (KeyError(), "by-model")]
)
async def test_the_hook_can_watch_veto_or_supply_the_summary(world, verdict, summary):
    seen = []

    async def hook(compaction):
        seen.append(compaction)
        if isinstance(verdict, Exception):
            raise verdict
        return verdict

    await long_session(world, session_before_compact=hook)
    world.model.otherwise = "by-model"
    await world.ask("/compact dates")
    assert (seen[0].trigger, seen[0].focus, seen[0].messages[0].content) == ("manual", "dates", "the-oldest-question")
    assert [entry["summary"] for entry in await compactions(world)] == ([summary] if summary else [])


async def test_each_cycle_has_one_flush_before_its_summary(world):
    await long_session(world, compaction(flush=True))
    for cycle, steps in enumerate([(77_000, 78_000, 85_000), (85_000,), (77_000, 85_000)]):
        kinds = []
        for tokens in steps:
            await world.turn("word " * 3000, tokens=tokens)
            kinds += await settle_housekeeping(world)
        assert kinds == ["flush", "summary"]
        row = await world.engine.sessions.get(MAIN)
        assert (row.memory_flush_compaction_count, row.compaction_count) == (cycle, cycle + 1)


async def test_the_flush_writes_notes_unseen_while_the_conversation_goes_on(world):
    await long_session(world, compaction(flush=True))
    await world.turn("one", tokens=77_000)
    flush = await expect(world, "flush")
    assert sorted(tool.name for tool in flush.request.tools) == ["read", "write"]
    await world.turn("meanwhile", tokens=85_000)
    flush.answer(tool_call("write", path="memory/2027-01-04.md", content="the cat is Pamuk"))
    (await world.next_call()).answer("I-saved-it")
    assert await settle_housekeeping(world) == ["summary"]
    assert "Pamuk" in (world.workspace / "memory/2027-01-04.md").read_text()
    assert "I-saved-it" not in str(world.events) + str(await world.entries())
    assert (await world.engine.sessions.get(MAIN)).memory_flush_at


async def test_the_flush_follows_the_effective_reserve_and_its_own_settings(world):
    flush = {"softThresholdTokens": 10_000, "prompt": "flush-now", "systemPrompt": "be-thorough"}
    await long_session(world, compaction(reserveTokens=60_000, memoryFlush=flush))
    await world.turn("one", tokens=31_000)
    assert "be-thorough" in (await expect(world, "flush")).request.system


async def test_a_configured_file_size_triggers_the_flush(world):
    await world.start(compaction(memoryFlush={"prompt": "flush-now", "forceFlushTranscriptBytes": "2kb"}))
    await world.turn("short")
    assert await settle_housekeeping(world) == []
    await world.turn("word " * 500)
    assert await settle_housekeeping(world) == ["flush"]


@pytest.mark.parametrize(
    ("agent", "options"),
    [
        ({"sandbox": {"workspaceAccess": "ro"}}, {}),
        ({"sandbox": {"workspaceAccess": "none"}}, {}),
        ({}, {"sender": GUEST}),
    ],
)
async def test_no_flush_for_a_read_only_workspace_or_a_guest(world, agent, options):
    await long_session(world, compaction(flush=True, agent=agent))
    await world.turn("one", tokens=77_000, **options)
    assert not await world.maybe_call()


async def test_a_failing_flush_is_given_up_and_holds_nothing_back(world):
    await long_session(world, compaction(flush=True))
    flushes = 0
    for _ in range(5):
        await world.turn("more", tokens=77_000)
        if flush := await world.maybe_call():
            flushes += 1
            flush.answer(ModelError("no", "bad_request"))
            await trio.sleep(1)
    assert flushes == 3
    await world.turn("over", tokens=85_000)
    assert await settle_housekeeping(world) == ["summary"]


async def test_what_compaction_removed_can_still_be_searched(world):
    await long_session(world)
    world.model.steps.append("the-summary")
    await world.ask("/compact")
    _, call = await world.begin("what did I ask first?")
    assert "the-oldest-question" not in call.text
    call.answer(tool_call("memory_search", query="oldest question"))
    assert "the-oldest-question" in (await world.next_call()).news


async def test_no_flush_in_a_chat_that_guests_write_in(world):
    await long_session(world, compaction(flush=True))
    await world.turn("more", tokens=81_000, options=TurnOptions(supervised=True))
    assert await settle_housekeeping(world) == ["summary"]


@pytest.mark.parametrize("words", ["他喜欢喝绿茶。", "🍵🎉 ", "likes green tea. "])
async def test_a_memory_file_that_outgrows_a_small_window_leaves_room_to_talk(world, words):
    world.workspace.mkdir()
    (world.workspace / "SOUL.md").write_text("Be kind.")
    for name in ("AGENTS.md", "MEMORY.md"):
        (world.workspace / name).write_text(f"first {words * 3000} last")
    world.model.context_window = 16_000
    await world.start(compaction())
    system = (await world.turn("hi")).request.system
    assert estimate_text(system) < 6000
    assert "Be kind." in system
    assert system.count("first ") == system.count(" last\n") == 2
    assert await settle_housekeeping(world) == []
