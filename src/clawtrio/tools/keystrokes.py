"""What a terminal sends for a key."""

from __future__ import annotations

from typing import Final

_NAMED: Final = {
    "enter": "\r",
    "return": "\r",
    "tab": "\t",
    "space": " ",
    "esc": "\x1b",
    "escape": "\x1b",
    "backspace": "\x7f",
    "bspace": "\x7f",
    "up": "\x1b[A",
    "down": "\x1b[B",
    "right": "\x1b[C",
    "left": "\x1b[D",
    "home": "\x1b[H",
    "end": "\x1b[F",
    "delete": "\x1b[3~",
    "pageup": "\x1b[5~",
    "pagedown": "\x1b[6~",
}


def keystroke(key: str) -> str:
    """A name such as `Enter`, `Up`, `C-c` or `M-x`. Anything else stands for itself."""
    name = key.lower()
    if name[:-1] in ("c-", "ctrl-", "ctrl+", "^"):
        return chr(ord(name[-1]) & 0x1F)
    if name.startswith("m-") and len(name) > 2:
        return f"\x1b{keystroke(key[2:])}"
    return _NAMED.get(name, key)
