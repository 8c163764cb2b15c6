"""The messages that wait in one session: what becomes of each arrival, and what runs next."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice, takewhile
from typing import Final, Literal

from msgspec import Struct

from clawtrio.envelope import Inbound, Route, TurnOptions
from clawtrio.queue.batch import Batch, joined
from clawtrio.queue.settings import QueueRules

MAX_SUMMARY_LINES: Final = 100

_Audience = tuple[bool, Route, TurnOptions]
"""Messages may share a turn if they have the same rights, the same place for the answer and the same options."""


class Arrival(Struct, frozen=True):
    action: Literal["queued", "steered", "interrupt", "refused"]
    displaced: tuple[Inbound, ...] = ()
    """Messages that lost their place, to the cap or to an interrupt."""


class _Waiting(Struct):
    message: Inbound
    rules: QueueRules
    audience: _Audience
    folded: bool = False
    """Pushed out by the cap, and kept as a line of the overflow summary."""

    def steers(self, audience: _Audience) -> bool:
        return self.rules.mode == "steer" and self.audience == audience


_ByRunId = OrderedDict[str, _Waiting]  # Unlike a dict, it finds its first item at once however many have left it.


class Inbox:
    """First in, first out. Background messages keep their place, but are not counted, dropped or waited for.

    What a message costs does not depend on how many wait: each question has an index of the messages that it is about.
    """

    def __init__(self) -> None:
        self._waiting, self._from_people, self._urgent = _ByRunId(), _ByRunId(), _ByRunId()
        self._counted, self._folded, self._restored = _ByRunId(), _ByRunId(), _ByRunId()
        self._in_steer_mode: Counter[_Audience] = Counter()
        self._last_arrival_s = float("-inf")

    def __len__(self) -> int:
        return len(self._waiting)

    def __iter__(self) -> Iterator[Inbound]:
        return (waiting.message for waiting in self._waiting.values())

    def find(self, run_ids: Iterable[str]) -> list[Inbound]:
        return [self._waiting[run_id].message for run_id in run_ids if run_id in self._waiting]

    def restore(self, message: Inbound, rules: QueueRules) -> None:
        """Put a message from before a restart last, whatever its mode. The cap neither counts nor drops it."""
        self._restored[message.run_id] = self._append(message, rules)

    def newly_restored(self) -> list[Inbound]:
        """Those that `restore` has put back since this was last asked."""
        restored, self._restored = self._restored, _ByRunId()
        return [waiting.message for waiting in restored.values()]

    def add(
        self, message: Inbound, rules: QueueRules, now_s: float, active: Inbound | None, steerable: bool
    ) -> Arrival:
        """Take a message for a busy session. `active` began the session's run, if there is one."""
        if message.options.background:
            self._append(message, rules)
            return Arrival("queued")
        if rules.mode == "interrupt" and (active is None or _may_interrupt(message, active)):
            others = (waiting.message for waiting in self._from_people.values())
            displaced = self.remove(other for other in others if _may_interrupt(message, other))
            self._counted[message.run_id] = self._append(message, rules)
            return Arrival("interrupt", displaced)
        excess = len(self._counted) + 1 - rules.cap
        if excess > 0 and rules.drop == "new":
            return Arrival("refused")
        if self._counted or not (active and active.options.background):  # Otherwise the session is idle, for a person.
            self._last_arrival_s = now_s
        displaced = self._push_out(excess, fold=rules.drop == "summarize") if excess > 0 else ()
        waiting = self._counted[message.run_id] = self._append(message, rules)
        steers = (
            steerable
            and active is not None
            and waiting.steers(_audience(active))
            and (message.run_id in self._urgent or self._in_steer_mode[waiting.audience] == len(self._from_people))
        )
        return Arrival("steered" if steers else "queued", displaced)

    @property
    def due_s(self) -> float:
        """When the quiet window before the next turn ends. Each arrival moves it."""
        first = next(iter(self._waiting.values()))
        if first.rules.mode == "interrupt" or first.message.options.background:
            return float("-inf")
        return self.quiet_at_s

    @property
    def quiet_at_s(self) -> float:
        return self._last_arrival_s + next(reversed(self._waiting.values())).rules.debounce_ms / 1000

    def take_turn(self) -> Batch:
        queue = iter(self._waiting.values())
        first = next(queue)

        def joins(other: _Waiting) -> bool:
            collects = not other.folded and first.rules.mode == other.rules.mode == "collect"
            is_alike = other.folded if first.folded else collects
            return is_alike and other.audience == first.audience and not first.message.options.background

        batch = next(joined((each.message for each in chain([first], takewhile(joins, queue))), first.folded))
        self.remove(batch.messages)
        return batch

    def can_steer(self, active: Inbound) -> bool:
        return next(self._steering(active), None) is not None

    def take_steering(self, active: Inbound) -> list[Batch]:
        batches = self.peek_steering(active)
        self.remove(message for batch in batches for message in batch.messages)
        return batches

    def peek_steering(self, active: Inbound) -> list[Batch]:
        batches: list[Batch] = []
        for folded, group in groupby(self._steering(active), lambda waiting: waiting.folded):
            messages = tuple(waiting.message for waiting in group)
            batches += joined(messages, overflow=True) if folded else [Batch((message,)) for message in messages]
        return batches

    def remove(self, messages: Iterable[Inbound]) -> tuple[Inbound, ...]:
        """Returns those of them that were waiting."""
        gone = tuple(message for message in messages if message.run_id in self._waiting)
        for message in gone:
            waiting = self._waiting.pop(message.run_id)
            for index in (self._urgent, self._counted, self._folded, self._restored):
                index.pop(message.run_id, None)
            if self._from_people.pop(message.run_id, None) and waiting.rules.mode == "steer":
                self._in_steer_mode[waiting.audience] -= 1
                if not self._in_steer_mode[waiting.audience]:
                    del self._in_steer_mode[waiting.audience]
        return gone

    def _append(self, message: Inbound, rules: QueueRules) -> _Waiting:
        waiting = self._waiting[message.run_id] = _Waiting(message, rules, _audience(message))
        if not message.options.background:
            self._from_people[message.run_id] = waiting
            if rules.mode == "steer":
                self._in_steer_mode[waiting.audience] += 1
            if message.queue.mode == "steer":
                self._urgent[message.run_id] = waiting
        return waiting

    def _steering(self, active: Inbound) -> Iterator[_Waiting]:
        """Steering does not overtake a message that has to wait, unless its sender asked for it with `/steer`."""
        audience, urgent_so_far = _audience(active), 0
        for run_id, waiting in self._from_people.items():
            if not waiting.steers(audience):
                break
            urgent_so_far += run_id in self._urgent
            yield waiting
        yield from (each for each in islice(self._urgent.values(), urgent_so_far, None) if each.steers(audience))

    def _push_out(self, excess: int, fold: bool) -> tuple[Inbound, ...]:
        if not fold:
            return self.remove(waiting.message for waiting in islice(self._counted.values(), excess))
        for _ in range(excess):
            run_id, waiting = self._counted.popitem(last=False)
            waiting.folded, self._folded[run_id] = True, waiting
        too_many = max(0, len(self._folded) - MAX_SUMMARY_LINES)
        return self.remove(waiting.message for waiting in islice(self._folded.values(), too_many))


def _audience(message: Inbound) -> _Audience:
    return message.sender.owner, message.route, message.options


def _may_interrupt(message: Inbound, other: Inbound) -> bool:
    return message.sender.owner or message.sender.may_abort(other.sender)
