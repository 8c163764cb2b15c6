"""How text and queries are cut up and folded for search. No I/O."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from itertools import pairwise
from typing import Final

# Thai, Lao, Tibetan, Burmese, Khmer, kana, Hangul (which glues particles to its words) and Han.
_UNSPACED: Final = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003ffff"
# Accents of Latin, Greek and Cyrillic letters, and the vowel points of Hebrew and Arabic.
_ACCENTS: Final = "[\u0300-\u036f\u05b0-\u05bd\u064b-\u0652]"
_PASSAGE_CHARS: Final = 1200
_OVERLAP_CHARS: Final = 60
_MAX_TERMS: Final = 40


def fold(text: str) -> str:
    """Text without case or accents, in which the four forms of the Turkish i are one letter."""
    if text.isascii():
        return text.lower()
    plain = re.sub(_ACCENTS, "", unicodedata.normalize("NFKD", text).casefold())
    return unicodedata.normalize("NFC", plain).replace("ı", "i")


def indexed_form(text: str) -> str:
    """In a script without spaces each character is a word, so any run of them can be found as a phrase."""
    text = fold(text)
    return text if text.isascii() else re.sub(f"[{_UNSPACED}]+", lambda run: f" {' '.join(run[0])} ", text)


def terms(query: str) -> list[str]:
    """What to look for, folded. A run without spaces may be a whole sentence, so its pairs of characters count too."""
    words = [word for word in fold(query[:1000]).replace("\0", " ").split() if re.search(r"[^\W_]", word)]
    pieces = [piece for word in words for piece in re.split(f"['’]\\w*|([{_UNSPACED}]+)", word) if piece]
    runs = [piece for piece in pieces if re.match(f"[{_UNSPACED}]", piece)]
    pairs = [first + second for run in runs for first, second in pairwise(run)]
    found = (term for term in (*words, *pieces, *pairs) if re.search(r"[^\W_]", term))
    return list(dict.fromkeys(found))[:_MAX_TERMS]


def expression(sought: list[str], operator: str) -> str:
    """An FTS5 query in which every term is quoted, and so stays text. A longer word also matches with a suffix."""
    quoted = (
        '"{}"{}'.format(indexed_form(term).replace('"', " "), "*" if re.search(r"[^\W\d_]{4}\W*$", term) else "")
        for term in sought
    )
    return f" {operator} ".join(quoted)


def passages(text: str) -> Iterator[tuple[int, str]]:
    """Pieces of a text, cut between lines if possible, each with the number of its first line."""
    start, line = 0, 1
    while start < len(text):
        end = resume = start + _PASSAGE_CHARS
        if end < len(text):
            if (newline := text.rfind("\n", start + _PASSAGE_CHARS // 2, end)) >= 0:
                end = resume = newline + 1
            else:
                resume -= _OVERLAP_CHARS  # The word that is cut here is whole in the next piece.
        yield line, text[start:end]
        line += text.count("\n", start, resume)
        start = resume


def excerpt(text: str, sought: list[str], size: int = 500) -> str:
    """The part of a passage that has the most terms."""
    if len(text) <= size:
        return text.strip()

    def score(start: int) -> int:
        window = fold(text[start : start + size])
        middle = window[len(window) // 8 : -len(window) // 3]
        return sum(len(term) * (2 * (term in window) + (term in middle)) for term in sought)

    start = max(range(0, len(text), size // 5), key=score)
    return f"{'…' * (start > 0)}{text[start : start + size].strip()}{'…' * (start + size < len(text))}"
