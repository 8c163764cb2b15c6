"""Which images an API takes. One that it refuses would be refused again on every later turn."""

from __future__ import annotations

import binascii
from collections.abc import Sequence
from itertools import takewhile
from typing import Final

from msgspec.structs import replace

from clawtrio.messages import AssistantMessage, Image, ModelMessage, Text

MAX_BASE64_CHARS: Final = 20_000_000
MAX_ANTHROPIC_BASE64_CHARS: Final = 5 * 2**20
MAX_ANTHROPIC_SIDE: Final = 8000
# The first bytes of each format, in base64. APIs refuse an image whose stated type is not its real one.
_FORMATS: Final = {"iVBO": "image/png", "/9j/": "image/jpeg", "R0lG": "image/gif", "UklG": "image/webp"}
_REFUSED: Final = Text("[An image is left out here: the model's provider refused the request that held it.]")


def fit_image(image: Image, api: str, sees_images: bool) -> Image | Text:
    """The image as the API takes it, or a marker that says why it is left out."""
    anthropic, google = api == "anthropic-messages", api == "google-generative-ai"
    mime_type = _FORMATS.get(image.data[:4])
    if google and image.mime_type in ("image/heic", "image/heif"):
        mime_type = mime_type or image.mime_type
    if not sees_images:
        return Text("[An image is left out here: this model cannot see images.]")
    if mime_type is None or (google and mime_type == "image/gif"):
        return Text("[An image is left out here: this model cannot read its format.]")
    if len(image.data) > (MAX_ANTHROPIC_BASE64_CHARS if anthropic else MAX_BASE64_CHARS) or (
        anthropic and mime_type == "image/png" and _longer_png_side(image.data) > MAX_ANTHROPIC_SIDE
    ):
        return Text("[An image is left out here: it is too large for this model.]")
    return image if mime_type == image.mime_type else Image(image.data, mime_type)


def _longer_png_side(data: str) -> int:
    try:
        header = binascii.a2b_base64(data[:32])
    except ValueError:
        return 0
    return max(int.from_bytes(header[16:20]), int.from_bytes(header[20:24]))


def _has_image(message: ModelMessage) -> bool:
    return not isinstance(message.content, str) and any(type(block) is Image for block in message.content)


def with_fewer_images(messages: Sequence[ModelMessage]) -> list[ModelMessage] | None:
    """For a request that was refused for an image. None if it has none.

    Errors do not say reliably which one it was, so first those of earlier turns go, then those from before the model
    last spoke, and then all.
    """
    pictured = [at for at, message in enumerate(messages) if _has_image(message)]
    if not pictured:
        return None
    replies = [(at, message) for at, message in enumerate(messages) if isinstance(message, AssistantMessage)]
    turn_start = max((at for at, reply in replies if not reply.tool_calls), default=0)
    end = next(at for at in (turn_start, replies[-1][0] if replies else 0, len(messages)) if at > pictured[0])
    fewer = list(messages)
    for at in takewhile(lambda at: at < end, pictured):
        content = tuple(_REFUSED if type(block) is Image else block for block in fewer[at].content)
        fewer[at] = replace(fewer[at], content=content)
    return fewer
