"""The one filter between a model's words and a person: it hides `NO_REPLY` and `HEARTBEAT_OK`.

A reply whose first word is `NO_REPLY` is silent. Either token is taken off the end of a reply, and `HEARTBEAT_OK`
off its start. Text is held back only while it could still turn out to be one of these.
"""

from __future__ import annotations

import re
from typing import Final

NO_REPLY: Final = "NO_REPLY"
HEARTBEAT_OK: Final = "HEARTBEAT_OK"

# What may stand before the first word: white space, punctuation, and these words after a `<` or inside a `{`.
_LEAD: Final = re.compile(r"[\s!-/:-@\[-`{-~“”‘’«»…—–。！\u200b\ufeff]*")
_WRAPPERS: Final = {"<": ("b>", "i>", "p>", "em>", "code>", "strong>", "final>"), "{": ('action"',)}
_THINK, _END_THINK = "think>", "</think>"
_LONGEST_WORD: Final = len(HEARTBEAT_OK) + 2

# The end of a reply is matched backwards, which keeps the cost linear.
_ENDINGS: Final = (NO_REPLY, f"{HEARTBEAT_OK}.", f"{HEARTBEAT_OK}!", HEARTBEAT_OK)
_WHOLE: Final = "(?a:(?i:YLPER_ON)|[.!]?KO_TAEBTRAEH)"
_PARTS: Final = "|".join(re.escape(token[:size][::-1]) for token in _ENDINGS for size in range(len(token), 0, -1))
_UNDECIDED_END: Final = re.compile(rf"((?ai:{_PARTS})(?![^\s*]))?(?:[\s*]|{_WHOLE}(?![^\s*]))*+")
_TOKENS_AT_END: Final = re.compile(rf"(?:[\s*]*+{_WHOLE}(?=[\s*]))+(?:\**\s+)?")


class SilenceFilter:
    """Filters one reply. What `feed` and `finish` return adds up to the same text however the reply was split."""

    def __init__(self) -> None:
        self.silent = False
        """Whether the reply asked for nothing to be shown. Final after `finish`. An empty reply is not silent."""
        self.acknowledged = False
        """Whether a `HEARTBEAT_OK` was taken off."""
        self._opening = True
        self._thinking = False
        self._in_object = False
        self._before_word = ""
        self._held: list[str] = []
        self._unread = ""

    def feed(self, chunk: str) -> str:
        """What may be shown now."""
        return self._read(chunk, last=False)

    def finish(self) -> str:
        """What was held back and may be shown after all."""
        shown = self._read("", last=True)
        held = "".join(self._held) + self._unread
        self._held, self._unread = [], ""
        if found := _TOKENS_AT_END.match(held[::-1]):
            self.acknowledged |= HEARTBEAT_OK in held[-found.end() :]
            held = held[: -found.end()]
        return shown + held

    def _read(self, chunk: str, last: bool) -> str:
        if self.silent:
            return ""
        text, self._unread = self._unread + chunk, ""
        if self._opening:
            text = self._read_opening(text, last)
            if self._opening or self.silent:
                return ""
        found = _UNDECIDED_END.match(text[::-1])
        assert found  # The pattern matches nothing, too.
        shown_to, partial_from = len(text) - found.end(), len(text) - len(found[1] or "")
        shown = ""
        if shown_to:
            shown, self._held = "".join(self._held) + text[:shown_to], []
        self._held.append(text[shown_to:partial_from])
        self._unread = text[partial_from:]
        return shown

    def _read_opening(self, text: str, last: bool) -> str:
        """Hold text until its first word is known. Returns all of it once that word proves to be an ordinary one."""
        at = 0
        while True:
            at = self._hold_lead(text, at, last)
            word = text[at : at + _LONGEST_WORD]
            if not last and (self._thinking or self._could_grow(word)):
                self._unread = text[at:]
                return ""
            if _is_silence(word) or (self.acknowledged and not word):
                self.silent, self._held = True, []
                return ""
            if not (skipped := self._skip(word)):
                break
            at += skipped
        lead = "".join(self._held)
        self._opening, self._held = False, []
        return (re.split(r"\s", lead)[-1] if self.acknowledged else lead) + text[at:]

    def _hold_lead(self, text: str, at: int, last: bool) -> int:
        """Hold everything up to the next word, and return where that starts."""
        start = at
        if self._thinking:
            if (end := text.find(_END_THINK, at)) < 0:
                at = len(text) if last else max(at, len(text) - len(_END_THINK))
                self._held.append(text[start:at])
                return at
            at, self._thinking = end + len(_END_THINK), False
        lead = _LEAD.match(text, at)
        assert lead
        self._held.append(text[start : lead.end()])
        self._in_object |= "{" in lead[0]
        self._before_word = (self._before_word + text[start : lead.end()])[-2:]
        return lead.end()

    def _wrappers(self) -> tuple[str, ...]:
        if self._before_word.endswith("<"):
            return (_THINK, *_WRAPPERS["<"])
        return _WRAPPERS["<"] if self._before_word == "</" else _WRAPPERS["{"] if self._in_object else ()

    def _could_grow(self, word: str) -> bool:
        """Whether more text could change what this word means. Two characters after a token settle it."""
        return (
            (len(word) < len(NO_REPLY) + 2 and NO_REPLY.startswith(word[: len(NO_REPLY)].upper()))
            or HEARTBEAT_OK.startswith(word)
            or any(wrapper.startswith(word) for wrapper in self._wrappers())
        )

    def _skip(self, word: str) -> int:
        """Pass over a word that does not count as the first, and return its length. 0 for any other."""
        if word.startswith(NO_REPLY) and word[len(NO_REPLY) :][:1].isalnum():
            self._held, self._before_word = [], ""
            return len(NO_REPLY)
        if word.startswith(HEARTBEAT_OK) and not word[len(HEARTBEAT_OK) :][:1].isalnum():
            self._held, self._before_word, self.acknowledged = [], "", True
            return len(HEARTBEAT_OK)
        for wrapper in self._wrappers():
            if word.startswith(wrapper):
                self._held.append(wrapper)
                self._before_word, self._thinking = "", wrapper == _THINK
                return len(wrapper)
        return 0


def _is_silence(word: str) -> bool:
    """Whether the text starts with the token as a word, and not as in `no_reply@example.org` or `NO_REPLY_FLAG`."""
    token, after = word[: len(NO_REPLY)], word[len(NO_REPLY) : len(NO_REPLY) + 2]
    joined = after[:1].isalnum() or (after[:1] in "_@" and after[1:].isalnum())
    lower_case_name = token != NO_REPLY and after[:1] in ".-" and after[1:].isalnum()
    return token.upper() == NO_REPLY and not joined and not lower_case_name


def visible_text(text: str) -> str:
    """What a person is shown of a whole reply."""
    silence = SilenceFilter()
    return silence.feed(text) + silence.finish()
