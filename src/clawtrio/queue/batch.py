"""Messages that reach the model as one, and the words in which they do."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Final

from msgspec import Struct

from clawtrio.envelope import Inbound

SUMMARY_LINE_CHARS: Final = 160
MAX_NAME_CHARS: Final = 40
MAX_BATCH_SIZE: Final = 20 * 2**20
"""Characters and bytes of images. JSON may take six bytes for each, and all must fit one line of a transcript."""


class Batch(Struct, frozen=True):
    messages: tuple[Inbound, ...]
    overflow: bool = False

    @property
    def text(self) -> str:
        if self.overflow:
            count = len(self.messages)
            heading = f"[Queue overflow] {count} earlier message{'s' * (count > 1)} did not fit the queue. In short:"
            return "\n".join([heading, *(f"- {_gist(_words(message))}" for message in self.messages)])
        if len(self.messages) == 1:
            return _words(self.messages[0])
        parts = ["[Messages that arrived while you were busy]"]
        for number, message in enumerate(self.messages, 1):
            author = f" (from {message.sender.name})" if message.sender.name and not message.options.attributed else ""
            parts.append(f"---\nQueued #{number}{author}\n{_words(message)}")
        return "\n\n".join(parts)


def joined(messages: Iterable[Inbound], overflow: bool) -> Iterator[Batch]:
    """As one batch, unless that would be too large."""
    taken: list[Inbound] = []
    room = MAX_BATCH_SIZE
    for message in messages:
        size = len(message.text) + sum(len(image.data) for image in message.images)
        if taken and size > room:
            yield Batch(tuple(taken), overflow)
            taken, room = [], MAX_BATCH_SIZE
        taken.append(message)
        room -= size
    yield Batch(tuple(taken), overflow)


def _words(message: Inbound) -> str:
    """Every line of an attributed message is quoted, so that none of them can pass for the line that names a sender."""
    if not message.options.attributed:
        return message.text
    sender = message.sender
    name = " ".join(re.findall(r"[\w.'-]+", sender.name or ""))[:MAX_NAME_CHARS]
    heading = f"From {'the owner' if sender.owner else 'a guest'}, {sender.id}" + (f' ("{name}"):' if name else ":")
    return "\n".join([heading, *(f"> {line}" for line in message.text.splitlines())])


def _gist(text: str) -> str:
    line = " ".join(text.split()) or "(an image)"
    return line if len(line) <= SUMMARY_LINE_CHARS else f"{line[: SUMMARY_LINE_CHARS - 1]}…"
