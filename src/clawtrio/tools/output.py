"""What a command has printed, in bounded memory."""

from __future__ import annotations

import codecs
import re
from collections import deque
from collections.abc import Iterable
from typing import Final

from clawtrio.tools.secrets import Masker

_HEAD_CHARS: Final = 4_000
_KEPT_CHARS: Final = 200_000
_SHOWN_CHARS: Final = 30_000
_TERMINAL_CODES: Final = r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][0-~]|[=>78M])|\r(?=\n)|\0"


class Output:
    """The start and the latest part of a stream, as text with the secrets masked."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._masker = Masker(secrets)
        self._head = ""
        self._chunks: deque[str] = deque()
        self._dropped_chars = self._dropped_lines = 0
        self.length = 0

    def add(self, data: bytes) -> None:
        """Take the next bytes. No bytes mean the end."""
        text = re.sub(_TERMINAL_CODES, "", self._decoder.decode(data, final=not data))
        text = self._masker.feed(text, last=not data)
        self._head += text[: _HEAD_CHARS - len(self._head)]
        self.length += len(text)
        if self._chunks and len(self._chunks[-1]) < 1000:
            self._chunks[-1] += text
        else:
            self._chunks.append(text)
        while self.length - self._dropped_chars - len(self._chunks[0]) >= _KEPT_CHARS:
            oldest = self._chunks.popleft()
            self._dropped_chars += len(oldest)
            self._dropped_lines += oldest.count("\n")

    def since(self, position: int) -> str:
        """What came after an earlier `length`, without its middle if it is long."""
        kept = "".join(self._chunks)[max(position - self._dropped_chars, 0) :]
        if self.length - position <= _SHOWN_CHARS:
            return kept
        head = kept[:_HEAD_CHARS] if position >= self._dropped_chars else self._head[position:]
        tail = kept[len(head) - _SHOWN_CHARS :]
        return f"{head}\n[{self.length - position - _SHOWN_CHARS} characters left out]\n{tail}"

    def lines(self, offset: int | None, limit: int) -> str:
        """Lines by their number from 0, or else the last ones."""
        kept = "".join(self._chunks).removesuffix("\n").split("\n") if self.length else []
        start = max(len(kept) - limit if offset is None else offset - self._dropped_lines, 0)
        text = "\n".join(kept[start : start + limit])
        if len(text) > _SHOWN_CHARS and offset is None:
            start += text[:-_SHOWN_CHARS].count("\n")
        text = text[-_SHOWN_CHARS:] if offset is None else text[:_SHOWN_CHARS]
        count = text.count("\n") + 1 if start < len(kept) else 0
        first, total = start + self._dropped_lines, len(kept) + self._dropped_lines
        return f"{text}\n[{count} of {total} lines, from offset {first}]"
