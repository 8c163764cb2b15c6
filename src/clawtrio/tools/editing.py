"""How an edit or a note changes a text. No I/O."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import pairwise, takewhile
from typing import Final

from msgspec import Struct

from clawtrio.errors import ToolError
from clawtrio.tools.secrets import MASK

_BOM: Final = "\ufeff"
_LINE_END: Final = re.compile(r"\r\n|\n|\r")
_STAND_INS: Final = {
    MASK: f"{MASK} is not what the file holds: edit around it",
    "\ufffd": "\ufffd stands for bytes that are not UTF-8: edit around it",
}


class Edit(Struct, rename="camel"):
    old_text: str
    new_text: str


def apply_edits(text: str, edits: Sequence[Edit]) -> str:
    """Make all the edits or none. Line endings match in any form, and new lines end like their neighbours."""
    if not edits:
        raise ToolError("`edits` is empty.")
    plain = _plain(text)
    places = sorted((*_find(plain, _plain(edit.old_text), at), edit.new_text) for at, edit in enumerate(edits, 1))
    if any(before[1] > after[0] for before, after in pairwise(places)):
        raise ToolError("Two edits overlap. Join them into one. Nothing was changed.")
    pieces, done, plain_done = [], 0, 0
    for plain_start, plain_end, new_text in places:
        start = _advance(text, done, plain_start - plain_done)
        pieces += [text[done:start], _LINE_END.sub(_line_ending(text, start), new_text)]
        done, plain_done = _advance(text, start, plain_end - plain_start), plain_end
    return "".join([*pieces, text[done:]])


def _plain(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _find(text: str, old_text: str, number: int) -> tuple[int, int]:
    if not old_text:
        raise ToolError(f"The oldText of edit {number} is empty. Nothing was changed.")
    if (start := text.find(old_text)) < 0:
        advice = next((words for shown, words in _STAND_INS.items() if shown in old_text), "Copy it exactly")
        raise ToolError(f"The oldText of edit {number} is not in the file. {advice}. Nothing was changed.")
    if text.find(old_text, start + 1) >= 0:
        raise ToolError(f"The oldText of edit {number} occurs more than once. Quote more of it. Nothing was changed.")
    return start, start + len(old_text)


def _advance(text: str, position: int, plain_chars: int) -> int:
    """Where so many characters of the plain form end in the text itself. It never falls between a CR and its LF."""
    while plain_chars:
        position, plain_chars = position + plain_chars, text.count("\r\n", position, position + plain_chars + 1)
    return position


def _line_ending(text: str, position: int) -> str:
    found = _LINE_END.search(text, position) or _LINE_END.search(text)
    return found[0] if found else "\n"


def note_addition(note: str, content: str) -> str:
    """What to append to a note so that it holds `content`, without repeating what it holds already.

    A model that means to append often writes the note out again, as it was when it read it, and then its own lines.
    """
    old, new = (_LINE_END.split(text.removeprefix(_BOM).rstrip()) for text in (note, content))
    if _holds(old, new):
        return ""
    known = iter(line.strip() for line in old if line.strip())
    repeated = list(takewhile(lambda line: not line.strip() or line.strip() == next(known, None), new))
    if not (new := new[len(repeated) :]):
        return ""
    if _last_heading(repeated) != _last_heading(old):  # Or its lines would read as part of another section.
        new = _last_heading(repeated) + new
    if _holds(old, new):
        return ""
    ending = _line_ending(note, 0)
    return ending * (bool(note) and not note.endswith(("\n", "\r"))) + ending.join(new) + ending


def _last_heading(lines: list[str]) -> list[str]:
    return [line.strip() for line in lines if line.startswith("#")][-1:]


def _holds(lines: list[str], part: list[str]) -> bool:
    whole, sought = ("".join(f"\n{line.strip()}" for line in each if line.strip()) + "\n" for each in (lines, part))
    return sought in whole
