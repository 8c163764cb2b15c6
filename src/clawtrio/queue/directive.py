"""The `/queue` directive: `/queue collect debounce:0.5s cap:25 drop:summarize`."""

from __future__ import annotations

import re
from typing import Any, Final

from msgspec import Struct

from clawtrio.envelope import QueueOptions
from clawtrio.errors import InvalidRequest
from clawtrio.queue.settings import DROPS, MODES

USAGE: Final = "/queue steer|followup|collect|interrupt debounce:500ms cap:20 drop:summarize|old|new, or /queue reset"
_NAME: Final = re.compile(r"/queue(?:\s*:|(?!\S))", re.IGNORECASE)
_WORD: Final = re.compile(r"\s*(\S+)")
_OPTION: Final = re.compile(r"(debounce|cap|drop)[:=](.*)")
_DURATION: Final = re.compile(r"(\d{1,9}(?:\.\d+)?|\.\d+)(ms|s|m|h|d)?", re.ASCII)
_UNIT_MS: Final = {None: 1, "ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000}


class Directive(Struct, frozen=True):
    options: QueueOptions
    reset: bool
    rest: str
    """The message without the directive."""

    @property
    def is_empty(self) -> bool:
        return not self.reset and self.options == QueueOptions()


def find_directive(text: str) -> Directive | None:
    """The first `/queue` that begins a word, and the settings after it. Raises `InvalidRequest` for a bad value."""
    name = next((found for found in _NAME.finditer(text) if not text[found.start() - 1 : found.start()].strip()), None)
    if name is None:
        return None
    options: dict[str, Any] = {}
    reset, end = False, name.end()
    while found := _WORD.match(text, end):
        word = found[1].lower()
        if option := _OPTION.fullmatch(word):
            options.update(_read_option(option[1], option[2]))
        elif word in MODES and "mode" not in options:
            options["mode"] = MODES[word]
        elif word in ("default", "reset", "clear") and not options:
            reset = True
        else:
            break
        end = found.end()
    rest = f"{text[: name.start()].rstrip()} {text[end:].lstrip()}".strip()
    return Directive(QueueOptions(**options), reset, rest)


def _read_option(name: str, value: str) -> dict[str, Any]:
    if name == "drop":
        if value in DROPS:
            return {"drop": DROPS[value]}
        raise InvalidRequest(f"drop is summarize, old or new, not {value!r}.")
    if name == "cap":
        if re.fullmatch(r"[1-9][0-9]{0,8}", value):
            return {"cap": int(value)}
        raise InvalidRequest(f"cap is a whole number of at least 1, not {value!r}.")
    if duration := _DURATION.fullmatch(value):
        return {"debounce_ms": round(float(duration[1]) * _UNIT_MS[duration[2]])}
    raise InvalidRequest(f"debounce is a duration such as 500, 0.5s or 2m, not {value!r}.")
