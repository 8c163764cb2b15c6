"""Which session a transcript or an archive belongs to. Only its name tells. No I/O."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, Final, TypedDict

from clawtrio.storage.rows import earlier_ids

_DATE: Final = re.compile(r"\d{4}-[\dTZ-]+_(?=.)")


class Names(TypedDict, total=False):
    """All that `Owners` needs of a row, which is far quicker to decode than the whole."""

    sessionId: str
    sessionFile: Any
    usageFamilySessionIds: Any


def session_id_of(path: str) -> str:
    """From `[<date>_]<id>[-topic-<thread>].jsonl[.<reason>.<time>]`."""
    stem = path.rpartition("/")[2].partition(".jsonl")[0].partition("-topic-")[0]
    return stem[date.end() :] if "_" in stem and (date := _DATE.match(stem)) else stem


class Owners:
    def __init__(self, rows: Iterable[tuple[str, Mapping[str, Any]]]) -> None:
        """`rows` are keys with their stored rows. Of two that name one transcript, the later has it."""
        self._keys: dict[str, str] = {}
        for key, stored in rows:
            for name in (stored["sessionId"], *earlier_ids(stored)):
                self._keys[name] = key
            if isinstance(file := stored.get("sessionFile"), str):
                self._keys[file.replace("\\", "/").rpartition("/")[2]] = key

    def of(self, path: str) -> str | None:
        """The session's key. None if it was deleted, which goes for what its resets had archived too."""
        name = path.rpartition("/")[2]
        return None if ".jsonl.deleted." in name else self._keys.get(name) or self._keys.get(session_id_of(name))
