"""Cuts Markdown into messages. Each cut depends only on the text before the limit, so a growing text keeps its cuts."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import Final

from clawtrio.channels.api import Part

MIN_LIMIT: Final = 200
_FENCE: Final = re.compile(r"(?m)^([ \t]{0,8}(`{3,12}|~{3,12}))([^`\n]*)$")
_CLOSING_CHARS: Final = 21
_LEAST_CUT: Final = 48  # More than a reopened fence takes, so that each cut makes progress.
_JOINER: Final = "\u200d"


def units(text: str) -> int:
    """The length as chat services count it, in UTF-16."""
    return len(text.encode("utf-16-le", "surrogatepass")) // 2


def into_parts(markdown: str, limit: int, format: Callable[[str], Part], room: int | None = None) -> Iterator[Part]:
    """A piece that grows past the limit when it is formatted is cut again."""
    room = room or limit
    for piece in split(markdown, room):
        part = format(piece)
        if units(part.text) > limit and room > MIN_LIMIT:
            yield from into_parts(piece, limit, format, max(room // 2, MIN_LIMIT))
        else:
            yield part if part.text.strip() else format("\\" + piece.strip())  # Bare markup, such as `#`.


def split(markdown: str, limit: int) -> Iterator[str]:
    """A code block that has to be cut is closed, and opened again in the next piece."""
    rest = markdown.lstrip("\n").rstrip()
    while len(rest) > limit or units(rest) > limit:
        cut = _best_cut(rest, limit - _CLOSING_CHARS)
        head, rest = rest[:cut], rest[cut + (rest[cut] in " \n") :]
        if fence := _open_fence(head):
            language = re.sub(r"[^\w+#.-].*", "", fence[3].strip(), flags=re.ASCII)[:20]
            head, rest = f"{head}\n{fence[1]}", f"{fence[1]}{language}\n{rest}"
        if head.strip():
            yield head.rstrip()
        rest = rest.lstrip("\n")
    if rest:
        yield rest


def last_paragraph_end(markdown: str, earliest: int) -> int | None:
    """The last blank line that is outside any code block."""
    at = len(markdown)
    while (at := markdown.rfind("\n\n", earliest, at)) >= 0:
        if not (fence := _open_fence(markdown[:at])):
            return at
        at = fence.start()
    return None


def _open_fence(markdown: str) -> re.Match[str] | None:
    opening = None
    for line in _FENCE.finditer(markdown):
        if opening is None:
            opening = line
        elif line[2].startswith(opening[2]) and not line[3].strip():
            opening = None
    return opening


def _best_cut(text: str, room: int) -> int:
    window = text[:room].encode("utf-16-le", "surrogatepass")[: 2 * room].decode("utf-16-le", "ignore")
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
    flag_letters = "".join(map(chr, range(0x1F1E6, 0x1F200)))
    return after not in flag_letters or (at - len(text[:at].rstrip(flag_letters))) % 2 == 0
