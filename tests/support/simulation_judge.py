"""What must hold in a simulation, whatever happens in it."""

import functools
import json
import re
import traceback
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress

import trio
from msgspec import structs

from clawtrio import events
from tests.support.model_rules import APIS, Refusal, validate_request

MARK = re.compile(r"<(m\d+)>")
_STORED_RUN_ID = re.compile(rb'"(m\d+)"')


def while_alive(method):
    """What an engine does after its crash has not happened."""

    @functools.wraps(method)
    def guarded(self, *arguments):
        if self.life not in self._fatal_lives:
            method(self, *arguments)

    return guarded


class Judge:
    def __init__(self, widths, now):
        self.violations, self.trace, self.counts = [], [], Counter()
        self.engine, self.life = None, 0
        self.sent, self.accepted = {}, set()
        self.lending = Counter()
        """By run id, how many tools have given the run's place in its lane back."""
        self._widths, self._now = widths, now
        self._fatal_lives, self._refused, self._announced = set(), set(), {}
        self._outlived = set()
        """Accepted by one engine and ended by another."""
        self._running, self._working, self._tools_run = {}, Counter(), set()
        self._remembered = defaultdict(set)
        self._delivered, self._deleted, self._creators, self._touches = set(), set(), Counter(), Counter()

    def note(self, kind, *details):
        if self.life not in self._fatal_lives:
            self.counts[kind] += 1
            self.trace.append((self._now(), kind, *details))

    @while_alive
    def require(self, condition, complaint):
        if not condition:
            self.violations.append(complaint)
            self.note("VIOLATION", complaint)

    def raised(self, error):
        self.violations.append("".join(traceback.format_exception(error)))

    # Lives

    def life_began(self):
        self.life += 1
        self.engine, self._running = None, {}
        self._working, self.lending = Counter(), Counter()
        self.note("start")

    def crashed(self):
        self._note_what_is_open()
        self._fatal_lives.add(self.life)

    @while_alive
    def life_ended(self):
        self.require(not +self._working, f"Work outlived the engine: {+self._working}")
        self.require(self.counts["disk full"] or self.engine.turns.are_stored, "Outcomes were left unstored")
        self._note_what_is_open()

    def _note_what_is_open(self):
        self._outlived |= self.sent.keys() - self._announced.keys()

    # What actors report

    def next_run_id(self):
        self.counts["run ids"] += 1
        return f"m{self.counts['run ids']}"

    def posted(self, message):
        self.sent[message.run_id] = message
        self._touch(message.session_key)
        self.note("post", message.session_key, message.text, message.queue.mode, message.sender.id)

    def answered_sender(self, run_id, life, accepted):
        if life not in self._fatal_lives:
            (self.accepted if accepted else self._refused).add(run_id)

    @while_alive
    def repeated(self, outcome):
        first = self._announced.get(outcome.run_id, outcome)
        self.require(outcome == first, f"Sent again, {first} became {outcome}")

    @while_alive
    def aborted(self, run_ids):
        self.note("abort", *run_ids)
        for run_id in run_ids:
            self.require(run_id in self._announced, f"The abort of {run_id} was reported before its end")

    @while_alive
    def delivered(self, outgoing):
        self._delivered.add(outgoing.id)
        if message := self.sent.get(outgoing.id):
            self.require(outgoing.route == message.route, f"The reply to {outgoing.id} went to another chat")

    @contextmanager
    def may_create(self, key):
        self._touch(key)
        self._creators[key] += 1
        try:
            yield
        finally:
            self._creators[key] -= 1

    @contextmanager
    def deleting(self, key):
        touches = None if self._creators[key] else self._touches[key]
        yield
        self.note("delete", key)
        if touches == self._touches[key] and self.life not in self._fatal_lives:
            self._deleted.add(key)

    def _touch(self, key):
        self._touches[key] += 1
        self._deleted.discard(key)

    # What the engine does

    @while_alive
    def hear(self, event):
        run_id, key = event.run_id, event.session_key
        if isinstance(event, events.Ended):
            self._end(event.outcome)
            return
        self.note(type(event).__name__, key, run_id)
        if not isinstance(event, events.CompactionEnded):  # A summary may outlive the turn that asked for it.
            self.require(run_id not in self._announced, f"{type(event).__name__} of {run_id} came after its end")
        if isinstance(event, events.Started):
            self.require(key not in self._running, f"Two runs at once in {key}")
            self._running[key] = run_id
            lane = self.sent[run_id].options.lane
            holders = [r for r in self._running.values() if self.sent[r].options.lane == lane and not self.lending[r]]
            self.require(len(holders) <= self._widths[lane], f"The lane {lane} holds {holders}")

    def _end(self, outcome):
        run_id, key = outcome.run_id, outcome.session_key
        self.note(outcome.status, key, run_id, outcome.answered_by, (outcome.reason or "")[:20])
        self.require(run_id not in self._announced, f"{run_id} has two outcomes")
        self.require(not self._working[run_id], f"{run_id} ended while its model call or tool went on")
        self._announced[run_id] = outcome
        if outcome.answered_by:
            one, other = self.sent[run_id], self.sent[outcome.answered_by]
            alike = (one.route, one.sender.owner) == (other.route, other.sender.owner)
            self.require(alike, f"{run_id} shared a turn with other rights or another route")
        if self._running.get(key) == run_id:
            del self._running[key]

    @while_alive
    def writing(self, data):
        for run_id in map(bytes.decode, _STORED_RUN_ID.findall(data)):
            self.require(run_id not in self._announced, f"An entry of {run_id} was written after its end")

    @contextmanager
    def model_call(self, request, kind):
        key = trio.lowlevel.current_task().name
        run_id = self._running.get(key) if kind == "turn" else None
        self.note(kind, run_id)
        api = APIS[self.counts[kind] % len(APIS)]
        try:
            validate_request(structs.replace(request, model=structs.replace(request.model, api=api)))
        except Refusal as refusal:
            self.require(False, f"{api} would refuse a {kind} of {key}: {refusal}")
        if kind == "turn":
            self.require(run_id, f"The model was called outside a run of {key}")
            self._check_memory(key, request)
        with self._at_work(run_id):
            yield

    @while_alive
    def _check_memory(self, key, request):
        """The summaries repeat every mark, so whatever was once shown and answered must be shown for good."""
        conversation = self.engine._busy.by_key[key].run.conversation
        shown = set(MARK.findall(repr(request.messages)))
        earlier = self._remembered[conversation.claim.row.session_id]
        missing = {run_id for run_id in earlier if self._was_answered(self._announced.get(run_id))}
        missing |= {message.run_id for message in conversation.taken}
        self.require(missing <= shown, f"The model of {key} is not shown {sorted(missing - shown)}")
        earlier.update(message.run_id for message in conversation.taken)

    @contextmanager
    def tool_call(self, run_id, number):
        self.note("tool", run_id, number)
        self.require(number not in self._tools_run, f"The tool call {number} ran twice")
        if self.life not in self._fatal_lives:
            self._tools_run.add(number)
        with self._at_work(run_id):
            yield

    @contextmanager
    def _at_work(self, run_id):
        self.require(run_id not in self._announced, f"Work for {run_id} began after its end")
        self._working[run_id] += 1
        try:
            yield
        finally:
            self._working[run_id] -= 1

    # The verdict

    def leaks(self):
        core = self.engine._core
        held = {
            "turns": list(core.ledger.open),
            "sessions": list(self.engine._busy.by_key),
            "lanes": [lane for lane in self.engine.lanes() if lane.running or lane.waiting or lane.name == "side"],
            "tasks": [task.name for task in core.nursery.child_tasks if "Watchdog" not in task.name],
            "locks": list(core.storage._claims.locks._waiting),
            "replies": core.delivery.waiting,
        }
        return {name: what for name, what in held.items() if what}

    async def all_has_ended(self):
        self.require(not self.leaks(), f"At rest, the engine still holds {self.leaks()}")
        self._stored = {}
        for run_id, message in self.sent.items():
            state = await self.engine.turns.get(run_id)
            stored = self._stored[run_id] = state and state.outcome
            self.require(stored or run_id not in self.accepted, f"{run_id} was accepted and has no outcome")
            self.require(not stored or run_id not in self._refused, f"{run_id} was refused and ran all the same")
            announced = self._announced.get(run_id, stored)
            self.require(announced == stored, f"Told {announced}, but stored {stored}")
            if stored and stored.status == "answered" and message.route.to and not stored.answered_by:
                self.require(run_id in self._delivered, f"The reply to {run_id} never reached its chat")
        for key in sorted(self._deleted):
            self.require(not await self.engine.sessions.get(key), f"{key} came back after it was deleted")

    def read_transcripts(self, state):
        times_stored, calls = Counter(), set()
        for path in state.glob("agents/main/sessions/*.jsonl*"):
            if ".bak." in path.name or path.suffix == ".tmp":
                continue
            messages = stored_messages(path)
            marks = [mark for each in messages if each["role"] == "user" for mark in MARK.findall(str(each["content"]))]
            times_stored.update(marks)
            blocks = [block for each in messages if each["role"] == "assistant" for block in each["content"]]
            calls |= {block["arguments"].get("number") for block in blocks if block["type"] == "toolCall"}
            in_line = [int(mark[1:]) for mark in marks if not self._may_be_out_of_order(mark)]
            self.require(in_line == sorted(in_line), f"Out of order: {in_line}")
        self.require(self._tools_run <= calls, f"Tool calls ran and were not stored: {self._tools_run - calls}")
        for run_id, outcome in self._stored.items():
            count = times_stored[run_id]
            self.require(count <= 1, f"{run_id} is stored {count} times")
            self.require(count or not self._was_answered(outcome), f"{run_id} was answered and is in no transcript")
            # An interrupt can displace a message whose run, from before a restart, has not resumed yet.
            was_displaced = run_id in self._outlived and outcome and outcome.reason == "interrupt"
            unseen = not outcome or (outcome.status == "dropped" and not was_displaced)
            self.require(not (unseen and count), f"{run_id} is in a transcript, though it ended as {outcome}")

    def _may_be_out_of_order(self, run_id):
        message = self.sent[run_id]
        return message.options.background or message.queue.mode == "steer"

    def _was_answered(self, outcome):
        return outcome and outcome.status in ("answered", "silent") and not outcome.command


def stored_messages(path):
    """A line that a crash has torn is passed over."""
    entries = []
    for line in path.read_bytes().splitlines():
        with suppress(ValueError):
            entries.append(json.loads(line))
    return [entry["message"] for entry in entries if entry["type"] == "message"]
