"""Some servers leave a model's reasoning at the start of its answer, in `<think>` tags. This tells the two apart."""

from __future__ import annotations

from typing import Final, Literal

from clawtrio.providers.draft import Draft

_OPEN: Final = "<think>"
_CLOSE: Final = "</think>"
_LONGEST_HOLD: Final = 64


class TaggedText:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._place: Literal["before", "inside", "just after", "answer"] = "before"
        self._held = ""
        """What may yet turn out to be a tag."""

    def add(self, text: str) -> None:
        text, self._held = self._held + text, ""
        if self._place == "before":
            start = text.lstrip()
            if start.startswith(_OPEN):
                self._place, text = "inside", start.removeprefix(_OPEN)
            elif _OPEN.startswith(start) and len(text) < _LONGEST_HOLD:
                self._held = text
                return
            else:
                self._place = "answer"
        if self._place == "inside":
            thought, closed, text = text.partition(_CLOSE)
            if closed:
                self._place = "just after"
            elif (at := thought.rfind("<")) >= 0 and _CLOSE.startswith(thought[at:]):
                thought, self._held = thought[:at], thought[at:]
            self._draft.add(self._draft.part("thinking"), thought)
        if self._place == "just after" and (text := text.lstrip()):
            self._place = "answer"
        if text:
            self._draft.add(self._draft.part("text"), text)

    def flush(self) -> None:
        if self._held:
            self._draft.add(self._draft.part("thinking" if self._place == "inside" else "text"), self._held)
            self._held = ""
