"""The messages that wait in one session: what becomes of each arrival, and what runs next."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Final, Literal

from msgspec import Struct

from clawtrio.envelope import Inbound
from clawtrio.queue.settings import QueueRules

MAX_SUMMARY_LINES: Final = 100
SUMMARY_LINE_CHARS: Final = 160
MAX_NAME_CHARS: Final = 40


class Batch(Struct, frozen=True):
    """Messages that reach the model as one."""

    messages: tuple[Inbound, ...]
    overflow: bool = False

    @property
    def text(self) -> str:
        if self.overflow:
            count = len(self.messages)
            heading = f"[Queue overflow] {count} earlier message{'s' * (count > 1)} did not fit the queue. In short:"
            return "\n".join([heading, *(f"- {_gist(_words(message))}" for message in self.messages)])
        if len(self.messages) == 1:
            return _words(self.messages[0])
        parts = ["[Messages that arrived while you were busy]"]
        for number, message in enumerate(self.messages, 1):
            author = f" (from {message.sender.name})" if message.sender.name and not message.options.attributed else ""
            parts.append(f"---\nQueued #{number}{author}\n{_words(message)}")
        return "\n\n".join(parts)


class Arrival(Struct, frozen=True):
    action: Literal["queued", "steered", "interrupt", "refused"]
    displaced: tuple[Inbound, ...] = ()
    """Messages that lost their place, to the cap or to an interrupt."""


class _Waiting(Struct):
    message: Inbound
    rules: QueueRules
    folded: bool = False
    """Pushed out by the cap, and kept as a line of the overflow summary."""
    is_capped: bool = False


def same_audience(one: Inbound, other: Inbound) -> bool:
    """Whether two messages may share a turn: the same rights, the same place for the answer, the same options."""
    return (
        one.sender.owner == other.sender.owner
        and one.route == other.route
        and one.options == other.options
        and not one.options.background
    )


class Inbox:
    """First in, first out. Background messages keep their place, but are not counted, dropped or waited for."""

    def __init__(self) -> None:
        self._waiting: list[_Waiting] = []
        self._last_arrival_s = float("-inf")

    def __len__(self) -> int:
        return len(self._waiting)

    def __iter__(self) -> Iterator[Inbound]:
        return (waiting.message for waiting in self._waiting)

    def restore(self, message: Inbound, rules: QueueRules) -> None:
        """Put a message last, whatever its mode. The cap neither counts nor drops it."""
        self._waiting.append(_Waiting(message, rules))

    def add(
        self, message: Inbound, rules: QueueRules, now_s: float, active: Inbound | None, steerable: bool
    ) -> Arrival:
        """Take a message for a busy session. `active` began the session's run, if there is one."""
        if message.options.background:
            self.restore(message, rules)
            return Arrival("queued")
        if rules.mode == "interrupt" and (active is None or _may_interrupt(message, active)):
            displaced = self.remove(lambda other: not other.options.background and _may_interrupt(message, other))
            self._waiting.append(_Waiting(message, rules, is_capped=True))
            return Arrival("interrupt", displaced)
        counted = [w for w in self._waiting if w.is_capped and not w.folded]
        excess = counted[: max(0, len(counted) + 1 - rules.cap)]
        if excess and rules.drop == "new":
            return Arrival("refused")
        displaced = self._push_out(excess, fold=rules.drop == "summarize") if excess else ()
        self._waiting.append(_Waiting(message, rules, is_capped=True))
        if counted or not (active and active.options.background):  # Otherwise the session is idle, for a person.
            self._last_arrival_s = now_s
        may_steer = steerable and rules.mode == "steer"
        steers = may_steer and active is not None and self._steering(active)[-1:] == self._waiting[-1:]
        return Arrival("steered" if steers else "queued", displaced)

    @property
    def due_s(self) -> float:
        """When the quiet window before the next turn ends. Each arrival moves it."""
        first = self._waiting[0]
        if first.rules.mode == "interrupt" or first.message.options.background:
            return float("-inf")
        return self.quiet_at_s

    @property
    def quiet_at_s(self) -> float:
        return self._last_arrival_s + self._waiting[-1].rules.debounce_ms / 1000

    def take_turn(self) -> Batch:
        batch = _first_batch(self._waiting)
        del self._waiting[: len(batch.messages)]
        return batch

    def can_steer(self, active: Inbound) -> bool:
        return bool(self._steering(active))

    def take_steering(self, active: Inbound) -> list[Batch]:
        batches = self.peek_steering(active)
        self._drop(self._steering(active))
        return batches

    def peek_steering(self, active: Inbound) -> list[Batch]:
        steering, batches = self._steering(active), []
        while steering:
            batches.append(_first_batch(steering))
            del steering[: len(batches[-1].messages)]
        return batches

    def remove(self, matches: Callable[[Inbound], bool]) -> tuple[Inbound, ...]:
        return self._drop([waiting for waiting in self._waiting if matches(waiting.message)])

    def _steering(self, active: Inbound) -> list[_Waiting]:
        """Steering does not overtake a message that has to wait, unless its sender asked for it with `/steer`."""
        found, blocked = [], False
        for waiting in self._waiting:
            steers = waiting.rules.mode == "steer" and same_audience(waiting.message, active)
            if steers and (not blocked or waiting.message.queue.mode == "steer"):
                found.append(waiting)
            elif not waiting.message.options.background:
                blocked = True
        return found

    def _push_out(self, excess: list[_Waiting], fold: bool) -> tuple[Inbound, ...]:
        if not fold:
            return self._drop(excess)
        for waiting in excess:
            waiting.folded = True
        return self._drop([waiting for waiting in self._waiting if waiting.folded][:-MAX_SUMMARY_LINES])

    def _drop(self, gone: list[_Waiting]) -> tuple[Inbound, ...]:
        if run_ids := {waiting.message.run_id for waiting in gone}:
            self._waiting = [waiting for waiting in self._waiting if waiting.message.run_id not in run_ids]
        return tuple(waiting.message for waiting in gone)


def _may_interrupt(message: Inbound, other: Inbound) -> bool:
    return message.sender.owner or message.sender.may_abort(other.sender)


def _first_batch(queue: list[_Waiting]) -> Batch:
    first = queue[0]

    def joins(other: _Waiting) -> bool:
        alike = other.folded if first.folded else not other.folded and first.rules.mode == other.rules.mode == "collect"
        return other is first or (alike and same_audience(first.message, other.message))

    return Batch(tuple(waiting.message for waiting in takewhile(joins, queue)), overflow=first.folded)


def _words(message: Inbound) -> str:
    """Every line of an attributed message is quoted, so that none of them can pass for the line that names a sender."""
    if not message.options.attributed:
        return message.text
    sender = message.sender
    name = " ".join(re.findall(r"[\w.'-]+", sender.name or ""))[:MAX_NAME_CHARS]
    heading = f"From {'the owner' if sender.owner else 'a guest'}, {sender.id}" + (f' ("{name}"):' if name else ":")
    return "\n".join([heading, *(f"> {line}" for line in message.text.splitlines())])


def _gist(text: str) -> str:
    line = " ".join(text.split()) or "(an image)"
    return line if len(line) <= SUMMARY_LINE_CHARS else f"{line[: SUMMARY_LINE_CHARS - 1]}…"
