"""Makes an image small enough for every API. Models see no more than this anyway: the APIs scale down further."""

from __future__ import annotations

import base64
import io
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Final

import trio
from msgspec.structs import replace

from clawtrio.messages import Image, ModelMessage

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

MAX_SIDE: Final = 2000
"""Anthropic refuses a longer one once a request holds more than 20 images."""
MAX_BYTES: Final = 2**20
MAX_DECODED_PIXELS: Final = 64_000_000
MAX_KEPT_CHARS: Final = 48 << 20
_ENTRY_CHARS: Final = 4096
_CHUNK_CHARS: Final = 1 << 18
_ORIENTATION: Final = 0x0112

_log = logging.getLogger(__name__)


class Shrinker:
    """Remembers its results, since every request of a conversation holds the same images again."""

    def __init__(self) -> None:
        self._results: dict[tuple[int, int], Image | None] = {}
        self._kept_chars = 0
        self._one_at_a_time = trio.Lock()  # A decoded photo takes tens of megabytes.

    async def fit(self, messages: Sequence[ModelMessage]) -> list[ModelMessage]:
        fitted = list(messages)
        for at, message in enumerate(messages):
            if type(content := message.content) is tuple and Image in map(type, content):
                blocks = [await self._fit(block) if isinstance(block, Image) else block for block in content]
                fitted[at] = replace(message, content=tuple(blocks))
        return fitted

    async def _fit(self, image: Image) -> Image:
        key = len(image.data), hash(image.data)  # Not the data itself, which would keep the large original alive.
        if key not in self._results:
            async with self._one_at_a_time:
                if key not in self._results:
                    self._results[key] = result = await trio.to_thread.run_sync(_shrink_block, image)
                    self._kept_chars += _weight(result)
        self._results[key] = result = self._results.pop(key)
        while self._kept_chars > MAX_KEPT_CHARS:
            self._kept_chars -= _weight(self._results.pop(next(iter(self._results))))
        return result or image


def _weight(result: Image | None) -> int:
    return _ENTRY_CHARS + (len(result.data) if result else 0)


def _shrink_block(image: Image) -> Image | None:
    text = image.data
    try:  # In pieces, since decoding holds the GIL.
        data = b"".join(base64.b64decode(text[at : at + _CHUNK_CHARS]) for at in range(0, len(text), _CHUNK_CHARS))
    except ValueError:
        return None
    smaller = shrink(data)
    return smaller and Image(base64.b64encode(smaller[0]).decode(), smaller[1])


def shrink(data: bytes) -> tuple[bytes, str] | None:
    """An upright PNG or JPEG, with its type. None if it is fine as it is, or cannot be read. It blocks."""
    from PIL import Image as Pillow
    from PIL import ImageOps

    try:
        with Pillow.open(io.BytesIO(data), formats=("JPEG", "PNG", "GIF", "WEBP")) as opened:
            is_photo, side = opened.format in ("JPEG", "MPO"), max(opened.size)
            is_turned = is_photo and opened.getexif().get(_ORIENTATION, 1) != 1
            if (is_photo or opened.format == "PNG") and side <= MAX_SIDE and len(data) <= MAX_BYTES and not is_turned:
                return None
            # A JPEG can be decoded at a fraction of its size.
            opened.draft(None, (opened.width * MAX_SIDE // side or 1, opened.height * MAX_SIDE // side or 1))
            if opened.width * opened.height > MAX_DECODED_PIXELS:
                return None
            ImageOps.exif_transpose(opened, in_place=True)
            picture = _on_white(opened)
        picture.thumbnail((MAX_SIDE, MAX_SIDE))
        return _encode(picture, is_photo)
    except Exception as error:  # Pillow's decoders raise errors of many kinds for a damaged file.
        _log.warning("An image could not be read, and is left as it is: %s", error)
        return None


def _on_white(picture: Picture) -> Picture:
    from PIL import Image as Pillow

    if picture.mode == "I;16":  # Converting would clip it to white.
        picture = picture.point(lambda level: level / 257)
    if picture.has_transparency_data:
        picture = Pillow.alpha_composite(Pillow.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def _encode(picture: Picture, is_photo: bool) -> tuple[bytes, str]:
    """A screenshot stays lossless if that is small enough."""
    for kind, quality in (("png", 100), ("jpeg", 85), ("jpeg", 60), ("jpeg", 35))[is_photo:]:
        picture.save(file := io.BytesIO(), kind, quality=quality, icc_profile=None)
        if file.tell() <= MAX_BYTES:
            break
    return file.getvalue(), f"image/{kind}"
