"""Attachments. Images go to the model and other files into the workspace, from where files are also sent."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Final

import trio

from clawtrio.channels.api import Channel, File, Upload
from clawtrio.channels.web import too_large
from clawtrio.config.resolved import Agent, Config
from clawtrio.engine.intake import MAX_IMAGE_BYTES
from clawtrio.envelope import Attachment
from clawtrio.errors import DeliveryError, ToolError
from clawtrio.tools.workspace import explaining, locate, open_regular, replace_file

DEFAULT_MAX_MB: Final = 20
MAX_FILES: Final = 10
FOLDER: Final = "media/inbound"
_IMAGE_TYPES: Final = ("image/jpeg", "image/png", "image/gif", "image/webp")


async def unpack(channel: Channel, files: tuple[File, ...], agent: Agent) -> tuple[list[Attachment], list[str]]:
    """The images, and a line for the model about each other file. One that fails does not cost the message."""
    link = channel.link
    images: list[Attachment] = []
    notes = [f"[{len(files) - MAX_FILES} more attached files were left out.]"] if len(files) > MAX_FILES else []
    for file in files[:MAX_FILES]:
        name = _plain_name(file.name or "file")
        mime_type = (file.mime_type or "").partition(";")[0].strip().lower()
        try:
            data = await channel.fetch(file, _max_bytes(channel))
            if mime_type in _IMAGE_TYPES and 0 < len(data) <= MAX_IMAGE_BYTES - sum(len(each.data) for each in images):
                images.append(Attachment(data=data, mime_type=mime_type))
            else:
                path = await trio.to_thread.run_sync(_save, link.config, agent, name, data)
                notes.append(f"[The attached file {name} was saved as {path}]")
        except (DeliveryError, ToolError, ValueError, LookupError) as error:
            notes.append(link.config.redact(f"[The attached file {name} was left out: {error}]"))
    return images, notes


def pack(channel: Channel, workspace: Path, path: str, name: str | None, secrets: Iterable[str]) -> Upload:
    """It blocks. Raises `ToolError` or `DeliveryError`."""
    import mimetypes

    with explaining(path):
        target = locate(workspace, path, channel.link.config)
        data = read_within(target, _max_bytes(channel))
    if not data:
        raise ToolError(f"{path} is empty.")
    if any(secret.encode(errors="replace") in data for secret in secrets):  # Which `read` would have masked.
        raise ToolError(f"{path} holds one of the gateway's secrets, and is not sent.")
    name = _plain_name(name or target.name)
    mime_type, compression = mimetypes.guess_type(name)
    return Upload(name, mime_type if mime_type and not compression else "application/octet-stream", data, target)


def read_within(path: Path, max_bytes: int) -> bytes:
    with open_regular(path) as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise too_large(max_bytes)
    return data


def _max_bytes(channel: Channel) -> int:
    max_mb = channel.link.settings.media_max_mb
    return int((DEFAULT_MAX_MB if max_mb is None else max_mb) * 2**20)


def _plain_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name)[-50:]


def _save(config: Config, agent: Agent, name: str, data: bytes) -> str:
    """The name begins with a hash of the content, so that no sender can replace another's file."""
    if agent.workspace_access != "rw":
        raise ToolError("the workspace is not writable")
    path = f"{FOLDER}/{hashlib.sha256(data).hexdigest()[:16]}-{name}"
    with explaining(path):
        agent.workspace.mkdir(mode=0o700, parents=True, exist_ok=True)
        replace_file(locate(agent.workspace, path, config), data)
    return path
