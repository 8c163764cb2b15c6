"""What the model is shown of a file or a folder. Everything here blocks, and is run in a thread."""

from __future__ import annotations

import base64
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import BinaryIO, Final

from clawtrio.context.shrink import shrink
from clawtrio.errors import ToolError
from clawtrio.messages import Image, Text
from clawtrio.tools.api import Content
from clawtrio.tools.secrets import Masker
from clawtrio.tools.workspace import open_regular, require_text

MAX_LINES: Final = 2000
MAX_CHARS: Final = 50_000
_MAX_IMAGE_BYTES: Final = 20_000_000
_MAX_LINE_BYTES: Final = 5 * MAX_CHARS
_MAX_SKIPPED_BYTES: Final = 1 << 30
_BLOCK_BYTES: Final = 1 << 18
_IMAGE_STARTS: Final = {
    "image/png": rb"\x89PNG\r\n\x1a\n....IHDR",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a.*\x00",
    "image/webp": rb"RIFF....WEBPVP8",
}


def show(target: Path, first: int, count: int, secrets: Sequence[str], *, resume_by: str = "offset") -> Content:
    """An image, or some lines of a text file or of a folder's listing."""
    if target.is_dir():
        names = sorted(f"{entry.name}{'/' * entry.is_dir()}\n" for entry in target.iterdir())
        return (Text(page(iter(names), first, count, resume_by)),)
    with open_regular(target) as file:
        start = file.read(8192)
        for mime_type, pattern in _IMAGE_STARTS.items():
            if re.match(pattern, start, re.DOTALL):
                return (_image(start + file.read(_MAX_IMAGE_BYTES), mime_type),)
        require_text(target, start)
        passed = _seek_towards(file, first)
        return (Text(page(_lines(file, secrets), first, count, resume_by, passed)),)


def _image(data: bytes, mime_type: str) -> Image:
    if len(data) > _MAX_IMAGE_BYTES:
        raise ToolError(f"The image is over {_MAX_IMAGE_BYTES // 10**6} MB. Make a smaller copy and read that.")
    data, mime_type = shrink(data) or (data, mime_type)  # The original stays in its file, so the transcript needs none.
    return Image(base64.b64encode(data).decode(), mime_type)


def _seek_towards(file: BinaryIO, line: int) -> int:
    """Go to the start of a line shortly before this one, by whole blocks. Returns how many lines were passed."""
    passed = position = file.seek(0)
    while line > MAX_LINES and file.tell() < _MAX_SKIPPED_BYTES and (block := file.read(_BLOCK_BYTES)):
        if passed + (count := block.count(b"\n")) >= line:
            break
        if count:
            passed, position = passed + count, file.tell() - len(block) + block.rindex(b"\n") + 1
    file.seek(position)
    return passed


def _lines(file: BinaryIO, secrets: Sequence[str]) -> Iterator[str]:
    """The lines of a file, in constant memory however long they are."""
    encoding, seen = "utf-8" if file.tell() else "utf-8-sig", file.tell()
    while data := file.readline(_MAX_LINE_BYTES):
        part, seen = data, seen + len(data)
        while seen < _MAX_SKIPPED_BYTES and not part.endswith(b"\n") and (part := file.readline(_MAX_LINE_BYTES)):
            seen += len(part)
        line, encoding = data.decode(encoding, "replace").replace("\r\n", "\n"), "utf-8"
        if len(line) > MAX_CHARS + 1:
            start = Masker(secrets).feed(line[:MAX_CHARS])  # Without half a secret, which nothing would mask later.
            line = f"{start} [This line is cut after {MAX_CHARS} characters.]\n"
        yield line
        if seen >= _MAX_SKIPPED_BYTES:
            raise ToolError("Only the first gigabyte of a file can be read.")


def page(lines: Iterator[str], first: int, count: int, resume_by: str, passed: int = 0) -> str:
    """`passed` lines came before those in `lines`."""
    first = max(first, 1)
    skipped = passed + sum(1 for _ in islice(lines, min(first - 1 - passed, sys.maxsize)))
    shown: list[str] = []
    size = 0
    for line in lines:
        size += len(line)
        if shown and (len(shown) >= min(count, MAX_LINES) or size > MAX_CHARS):
            after = first + len(shown)
            return f"{''.join(shown)}\n[Lines {first}-{after - 1}. There is more from {resume_by}={after}.]"
        shown.append(line)
    if not shown and first > 1:
        raise ToolError(f"Line {first} is past the end: there are {skipped} lines.")
    return "".join(shown) or "(empty)"
