"""Cuts Markdown into messages. Each cut depends only on the text before the limit, so a growing text keeps its cuts."""

from __future__ import annotations

import re
import sys
import unicodedata
from collections.abc import Callable, Iterator
from typing import Final, NamedTuple

from clawtrio.channels.api import Part

MIN_LIMIT: Final = 200
_FENCE: Final = re.compile(r"(?m)^([ \t]{0,8}(`{3,12}|~{3,12}))([^`\n]*)$")
_LINE_ENDS: Final = re.compile(r"\n*")
_CLOSING_CHARS: Final = 21
_LEAST_CUT: Final = 48  # More than a reopened fence takes, so that each cut makes progress.
_JOINER: Final = "\u200d"
_FLAG_LETTERS: Final = "".join(map(chr, range(0x1F1E6, 0x1F200)))


class Limit(NamedTuple):
    """What one message may hold."""

    units: int
    utf8_bytes: int = sys.maxsize
    spans: int = sys.maxsize

    def start_of(self, text: str, spare: int = 0) -> str:
        """As much of a text as fits, with room for `spare` ASCII characters."""
        for codec, size in (("utf-16-le", 2 * (self.units - spare)), ("utf-8", self.utf8_bytes - spare)):
            text = text.encode(codec, "replace")[:size].decode(codec, "ignore")
        return text

    def holds(self, text: str) -> bool:
        return len(self.start_of(text)) == len(text)


def units(text: str) -> int:
    """The length in UTF-16."""
    return len(text.encode("utf-16-le", "surrogatepass")) // 2


def into_parts(markdown: str, limit: Limit, format: Callable[[str], Part], room: int | None = None) -> Iterator[Part]:
    """A piece that is past the limit once it is formatted is cut again."""
    room = room or limit.units
    for piece in split(markdown, limit._replace(units=room)):
        part = format(piece)
        if room > MIN_LIMIT and (len(part.spans) > limit.spans or not limit.holds(part.text)):
            yield from into_parts(piece, limit, format, max(room * 2 // 3, MIN_LIMIT))
        else:
            yield part if part.text.strip() else format("\\" + piece.strip())  # Bare markup, such as `#`.


def split(markdown: str, limit: Limit) -> Iterator[str]:
    """A code block that has to be cut is closed, and opened again in the next piece."""
    text, at, reopening = markdown.rstrip(), 0, ""
    while True:
        if not reopening and (blank := _LINE_ENDS.match(text, at)):
            at = blank.end()
        rest = reopening + text[at : at + limit.units + 1]
        if limit.holds(rest):
            break
        cut = _best_cut(rest, limit.start_of(rest, _CLOSING_CHARS))
        at += cut + (rest[cut] in " \n") - len(reopening)
        head, reopening = rest[:cut], ""
        if fence := _open_fence(head):
            language = re.sub(r"[^\w+#.-].*", "", fence[3].strip(), flags=re.ASCII)[:20]
            head, reopening = f"{head}\n{fence[1]}", f"{fence[1]}{language}\n"
        if head.strip():
            yield head.rstrip()
    if rest:
        yield rest


def last_paragraph_end(markdown: str, earliest: int) -> int | None:
    """The last blank line that is outside any code block."""
    end = len(markdown)
    for opening, closed_at in reversed(list(_code_blocks(markdown))):
        if closed_at and (at := markdown.rfind("\n\n", max(closed_at, earliest), end)) >= 0:
            return at
        end = opening.start()
    return at if (at := markdown.rfind("\n\n", earliest, end)) >= 0 else None


def _code_blocks(markdown: str) -> Iterator[tuple[re.Match[str], int | None]]:
    """The opening line of each, and its end if it has one."""
    opening = None
    for line in _FENCE.finditer(markdown):
        if opening is None:
            opening = line
        elif line[2].startswith(opening[2]) and not line[3].strip():
            yield opening, line.end()
            opening = None
    if opening:
        yield opening, None


def _open_fence(markdown: str) -> re.Match[str] | None:
    return next((opening for opening, closed_at in _code_blocks(markdown) if not closed_at), None)


def _best_cut(text: str, window: str) -> int:
    earliest = max(len(window) // 3, _LEAST_CUT)
    if (fence := _open_fence(window)) and fence.start() > _LEAST_CUT:
        return fence.start() - 1  # The block may fit in a message of its own.
    if paragraph := last_paragraph_end(window, earliest):
        return paragraph
    for separator in "\n ":
        if (at := window.rfind(separator, earliest)) >= 0:
            return at
    return next((at for at in range(len(window), earliest, -1) if _is_between_characters(text, at)), len(window))


def _is_between_characters(text: str, at: int) -> bool:
    """False inside what people see as one character: a letter with its accents, a joined emoji, a flag."""
    after = text[at]
    if _JOINER in (text[at - 1], after) or unicodedata.category(after).startswith("M"):
        return False
    if "\U0001f3fb" <= after <= "\U0001f3ff" or "\U000e0020" <= after <= "\U000e007f":  # Skin tones, flag tags.
        return False
    return after not in _FLAG_LETTERS or (at - len(text[:at].rstrip(_FLAG_LETTERS))) % 2 == 0
