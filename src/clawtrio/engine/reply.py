"""What the people in a chat see of a run's answers, while they are being written."""

from __future__ import annotations

from collections.abc import Callable

from clawtrio.context.silence import SilenceFilter
from clawtrio.envelope import Inbound
from clawtrio.events import Event, TextDelta, TextReset


class Reply:
    """The visible text of each of a run's answers, with a blank line between them."""

    def __init__(self, message: Inbound, publish: Callable[[Event], None]) -> None:
        self._ids = message.session_key, message.run_id
        self._publish = publish
        self._ack_max_chars = message.options.ack_max_chars
        self._shown: list[str] = []
        self._begin_answer()

    @property
    def text(self) -> str:
        return "".join(self._shown)

    @property
    def unfinished(self) -> str:
        """The answer that is being written, as the model has sent it so far."""
        return "".join(self._received)

    def feed(self, chunk: str) -> None:
        if self._ack_max_chars is None:
            self._received.append(chunk)
            self._show(self._filter.feed(chunk))

    def end_answer(self, whole: str) -> None:
        """`whole` has the last word, since a provider need not stream."""
        if not whole.startswith(self.unfinished):
            self.take_back()
        rest = self._filter.feed(whole[len(self.unfinished) :]) + self._filter.finish()
        if self._filter.acknowledged and self._ack_max_chars is not None and len(rest) <= self._ack_max_chars:
            self._answer_from = 0  # What was said on the way, before a tool call, goes too.
            self.take_back()
        else:
            self._show(rest)
            self._begin_answer()

    def take_back(self) -> None:
        if len(self._shown) > self._answer_from:
            del self._shown[self._answer_from :]
            self._publish(TextReset(*self._ids, self.text))
        self._begin_answer()

    def _begin_answer(self) -> None:
        self._filter = SilenceFilter()
        self._received: list[str] = []
        self._answer_from = len(self._shown)

    def _show(self, text: str) -> None:
        if text:
            if self._shown and len(self._shown) == self._answer_from:
                text = f"\n\n{text}"
            self._shown.append(text)
            self._publish(TextDelta(*self._ids, text))
