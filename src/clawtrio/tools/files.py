"""The tools `read`, `write` and `edit`, and the `write` of a memory flush."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Final

import trio
from msgspec import Meta

from clawtrio.config.resolved import Config
from clawtrio.errors import ToolError
from clawtrio.tools.api import Content, Tool, ToolContext
from clawtrio.tools.editing import Edit, apply_edits, note_addition
from clawtrio.tools.function import builtin_tool
from clawtrio.tools.reading import MAX_LINES, show
from clawtrio.tools.rights import granted_to_guests
from clawtrio.tools.secrets import refuse_mask
from clawtrio.tools.supervision import confirm
from clawtrio.tools.workspace import explaining, locate, open_regular, real_path, replace_file, require_text

_MAX_EDITED_BYTES: Final = 8_000_000
_OPEN_TO_GUESTS: Final = ("public", "skills")


class FileTools:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._changing = trio.Lock()  # Sessions share a workspace, and a change is a read and then a write.
        self.reader = builtin_tool(self.read, "fs", owner_only=False)
        self.writers = tuple(builtin_tool(each, "fs", sequential=True) for each in (self.write, self.edit))

    async def read(
        self,
        context: ToolContext,
        path: str,
        offset: Annotated[int, Meta(description="First line, from 1")] = 0,
        limit: int = 0,
    ) -> Content:
        """Read a text file or an image in the workspace, or list a folder. Long files come in pages."""
        owner, is_shared = context.message.sender.owner, context.message.options.supervised
        is_free = (owner and not is_shared) or granted_to_guests(self._config, self.reader)

        def look(is_allowed: bool) -> Content | None:
            target = locate(context.workspace, path, self._config)
            if is_allowed or _open_to_guests(target.relative_to(real_path(context.workspace))):
                return show(target, offset, limit if limit > 0 else MAX_LINES, self._config.secret_values)
            return None

        with explaining(path):
            content = await trio.to_thread.run_sync(look, is_free, abandon_on_cancel=True)
            if content is None and owner:
                await confirm(self._config, context, "read", {"path": path})
                content = await trio.to_thread.run_sync(look, True, abandon_on_cancel=True)
        if content is None:
            raise ToolError("Only the owner's turns may read that. This one may read public/ and skills/.")
        return content

    async def write(self, context: ToolContext, path: str, content: str) -> str:
        """Create or replace a file in the workspace, with any folders it needs."""
        refuse_mask(content)
        data = content.encode()
        await self._change(context.workspace, path, lambda target: replace_file(target, data))
        return f"Wrote {len(data)} bytes to {path}."

    async def edit(self, context: ToolContext, path: str, edits: list[Edit]) -> str:
        """Replace passages in a file. Each oldText must occur exactly once in it, and they may not overlap."""
        for each in edits:
            refuse_mask(each.new_text, each.old_text)

        def change(target: Path) -> None:
            replace_file(target, apply_edits(_load(target), edits).encode(errors="surrogateescape"))

        await self._change(context.workspace, path, change)
        return f"Edited {path}."

    def note_writer(self, workspace: Path, date: str) -> Tool:
        """A `write` that can only add to the notes under memory/."""

        async def write(content: str, path: str = f"memory/{date}.md") -> str:
            """Add text to the end of a Markdown note under memory/. What the note holds already is kept."""

            def append(target: Path) -> None:
                if not target.is_relative_to(real_path(workspace / "memory")) or target.suffix.lower() != ".md":
                    raise ToolError(f"Only notes under memory/ can be written now. Use memory/{date}.md.")
                _append_note(target, content)

            refuse_mask(content)
            await self._change(workspace, path, append)
            return f"Added to {path}."

        return builtin_tool(write, "fs", owner_only=False, sequential=True)

    async def _change(self, workspace: Path, path: str, change: Callable[[Path], None]) -> None:
        if path.endswith("/"):
            raise ToolError(f"{path} names a folder. Writing a file in it makes the folder too.")
        async with self._changing:
            with explaining(path):
                await trio.to_thread.run_sync(lambda: change(locate(workspace, path, self._config)))


def _open_to_guests(path: Path) -> bool:
    return "".join(path.parts[:1]) in _OPEN_TO_GUESTS and not any(part.startswith(".") for part in path.parts)


def _load(target: Path) -> str:
    """A file's text, in a form that encodes back to the same bytes."""
    with open_regular(target) as file:
        data = file.read(_MAX_EDITED_BYTES + 1)
    if len(data) > _MAX_EDITED_BYTES:
        raise ToolError(f"{target.name} is over {_MAX_EDITED_BYTES // 10**6} MB, which is too big to change here.")
    require_text(target, data)
    return data.decode(errors="surrogateescape")


def _append_note(target: Path, content: str) -> None:
    addition = note_addition(_load(target) if target.exists() else "", content)
    if addition:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("ab") as file:
            file.write(addition.encode())
            file.flush()
            os.fsync(file.fileno())
