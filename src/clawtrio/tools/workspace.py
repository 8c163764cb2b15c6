"""File access that stays inside a workspace. Everything here blocks, and is run in a thread."""

from __future__ import annotations

import codecs
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Final

from clawtrio.config.resolved import Config
from clawtrio.errors import ToolError

_GATEWAY_FILES: Final = (
    "openclaw.json",
    "exec-approvals.json",
    ".env",
    "agents",
    "clawtrio",
    "credentials",
    "devices",
    "identity",
    "cron",
    "gateway",
    "state",
)


def locate(workspace: Path, path: str, config: Config) -> Path:
    """Where a path leads once every symlink is followed. One that leaves the workspace is refused."""
    if not path.strip() or "\0" in path:
        raise ToolError(f"{path!r} is not a file name.")
    root = real_path(workspace)
    target = real_path(root / (Path(path).expanduser() if path.startswith("~/") else path))
    if not target.is_relative_to(root):
        raise ToolError(f"{path} is outside the workspace. File tools work only inside {workspace}.")
    if _is_the_gateways(target, root, config):
        raise ToolError(f"{path} belongs to the gateway, and is closed to file tools.")
    return target


def _is_the_gateways(target: Path, root: Path, config: Config) -> bool:
    """A workspace such as the home folder contains the state directory, with the keys and the rules for these tools."""
    state = real_path(config.state_dir)
    closed = [*map(real_path, config.private_paths), state]
    if root == state:  # The user's files lie beside the gateway's, and only their names tell them apart.
        first = "".join(target.relative_to(state).parts[:1]).lower()
        if first in _GATEWAY_FILES or first.startswith("openclaw.json"):
            return True
    # Some file systems take a name in any letter case.
    folded = Path(str(target).lower())
    return any(root in each.parents and folded.is_relative_to(str(each).lower()) for each in closed)


def real_path(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Unlike Path.resolve, this leaves a loop of links for `open` to report.


@contextmanager
def explaining(path: str) -> Iterator[None]:
    """Report what the system refuses as a failure of the tool."""
    try:
        yield
    except OSError as error:
        raise ToolError(f"{path}: {error.strerror or error}.") from error


def open_regular(target: Path) -> BinaryIO:
    """Open a file for reading. A pipe or a device, which could block for ever, is refused."""
    _require_regular(target, target.stat().st_mode)
    # With many small reads a thread takes the GIL back so often that the event loop does not get it.
    return open(target, "rb", 1 << 20, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK | os.O_NOFOLLOW))


def require_text(target: Path, start: bytes) -> None:
    if b"\0" in start or start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ToolError(f"{target.name} is a binary file, or text that is not UTF-8.")


def replace_file(target: Path, data: bytes) -> None:
    """Write a whole file or nothing. One that exists keeps its mode."""
    mode = target.stat().st_mode if target.exists() else None
    if mode is not None:
        _require_regular(target, mode)
        if not os.access(target, os.W_OK):
            raise ToolError(f"{target.name} is read-only.")
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            if mode is not None:
                os.fchmod(file.fileno(), stat.S_IMODE(mode))
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _require_regular(target: Path, mode: int) -> None:
    if not stat.S_ISREG(mode):
        raise ToolError(f"{target.name} is {'a folder' if stat.S_ISDIR(mode) else 'not a regular file'}.")
