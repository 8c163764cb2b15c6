"""The messages that mean "stop" when they are sent, on their own, to a busy session."""

from __future__ import annotations

from typing import Final

_LONGEST_CHARS: Final = 64
_STOP_WORDS: Final = frozenset(
    {
        *("stop", "esc", "abort", "exit", "interrupt", "halt", "please stop", "stop please", "do not do that"),
        *("stop openclaw", "openclaw stop", "stop clawtrio", "clawtrio stop", "stop agent", "stop the agent"),
        *("stop action", "stop current action", "stop run", "stop current run", "stop doing anything"),
        *("stop don't do anything", "stop dont do anything", "stop do not do anything"),
        *("stopp", "anhalten", "aufhören", "hoer auf", "pare", "detente", "deten", "detén", "arrete", "arrête"),
        *("停止", "停下来", "暂停", "やめて", "止めて", "रुको", "توقف"),
        *("стоп", "остановись", "останови", "остановить", "прекрати"),
    }
)


def means_stop(text: str) -> bool:
    if len(text) > _LONGEST_CHARS:
        return False
    return " ".join(text.lower().replace("’", "'").split()).rstrip(" .!?…,;:，。；：！？'\"”)]}") in _STOP_WORDS
