"""Attachments: images go to the model, and other files into the workspace."""

from __future__ import annotations

import hashlib
import re
from typing import Final

import trio

from clawtrio.channels.api import Channel, File
from clawtrio.config.resolved import Agent, Config
from clawtrio.engine.intake import MAX_IMAGE_BYTES
from clawtrio.envelope import Attachment
from clawtrio.errors import DeliveryError, ToolError
from clawtrio.tools.workspace import explaining, locate, replace_file

DEFAULT_MAX_MB: Final = 20
MAX_FILES: Final = 10
FOLDER: Final = "media/inbound"
_IMAGE_TYPES: Final = ("image/jpeg", "image/png", "image/gif", "image/webp")


async def unpack(channel: Channel, files: tuple[File, ...], agent: Agent) -> tuple[list[Attachment], list[str]]:
    """The images, and a line for the model about each other file. One that fails does not cost the message."""
    link = channel.link
    max_mb = DEFAULT_MAX_MB if link.settings.media_max_mb is None else link.settings.media_max_mb
    images: list[Attachment] = []
    notes = [f"[{len(files) - MAX_FILES} more attached files were left out.]"] if len(files) > MAX_FILES else []
    for file in files[:MAX_FILES]:
        name = re.sub(r"[^\w.-]+", "_", file.name or "file")[-50:]
        mime_type = (file.mime_type or "").partition(";")[0].strip().lower()
        try:
            data = await channel.fetch(file, int(max_mb * 2**20))
            if mime_type in _IMAGE_TYPES and 0 < len(data) <= MAX_IMAGE_BYTES - sum(len(each.data) for each in images):
                images.append(Attachment(data=data, mime_type=mime_type))
            else:
                path = await trio.to_thread.run_sync(_save, link.config, agent, name, data)
                notes.append(f"[The attached file {name} was saved as {path}]")
        except (DeliveryError, ToolError, ValueError) as error:
            notes.append(link.config.redact(f"[The attached file {name} was left out: {error}]"))
    return images, notes


def _save(config: Config, agent: Agent, name: str, data: bytes) -> str:
    """The name begins with a hash of the content, so that no sender can replace another's file."""
    if agent.workspace_access != "rw":
        raise ToolError("the workspace is not writable")
    path = f"{FOLDER}/{hashlib.sha256(data).hexdigest()[:16]}-{name}"
    with explaining(path):
        agent.workspace.mkdir(mode=0o700, parents=True, exist_ok=True)
        replace_file(locate(agent.workspace, path, config), data)
    return path
