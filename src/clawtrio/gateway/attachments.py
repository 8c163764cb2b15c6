"""Files that come with a message. Images go to the model as images, and text files as part of the text."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

import msgspec

from clawtrio.envelope import Attachment
from clawtrio.errors import InvalidRequest
from clawtrio.gateway.protocol import Params


class _Source(Params, frozen=True, rename=None):
    """The shape of Anthropic's API, which OpenClaw takes too."""

    data: str | None = None
    media_type: str | None = None


class Upload(Params, frozen=True):
    content: str | None = None
    """Base64, or a `data:` URL."""
    type: str | None = None
    mime_type: str | None = None
    file_name: str | None = None
    source: _Source | None = None


def unpack(uploads: Iterable[Upload]) -> tuple[list[Attachment], str]:
    """The images, and what is to be added to the message. A file that is neither is refused, not left out."""
    images, added = [], ""
    for number, upload in enumerate(uploads, 1):
        source, name = upload.source or _Source(), upload.file_name or f"attachment {number}"
        encoded, mime_type = upload.content or source.data or "", upload.mime_type or source.media_type or ""
        if encoded.startswith("data:"):
            head, _, encoded = encoded.partition(",")
            mime_type = mime_type or head.removeprefix("data:").partition(";")[0]
        data, mime_type = _decode(encoded, name), mime_type.strip().lower()
        if mime_type != "image/svg+xml" and (mime_type.startswith("image/") or upload.type == "image"):
            images.append(Attachment(data=data, mime_type=mime_type or "image/png"))
            continue
        try:
            added += f"\n\nThe attached file {name!r}:\n{data.decode('utf-8-sig')}"
        except UnicodeDecodeError:
            raise InvalidRequest(f"{name[:100]!r} is neither an image nor UTF-8 text.") from None
    return images, added


def _decode(encoded: str, name: str) -> bytes:
    with suppress(msgspec.ValidationError):  # It decodes three times as fast as `binascii`.
        if data := msgspec.convert("".join(encoded.split()), bytes):
            return data
    raise InvalidRequest(f"The content of {name[:100]!r} is empty, or is not base64.")
