"""Matches a command against the allowlist of `exec-approvals.json`. It looks at the disk, so it is run in a thread."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Final

from msgspec import Struct

# The whole of the shell's language that a listed command may use. Anything that could start another program or
# write a file (substitution, redirection, assignment, subshells, braces, escapes) is simply not in it.
_WORD: Final = r"""(?:[\w@%+=:,./~*?-]|'[^']*+'|"[^"$`\\]*+")++"""
_SIMPLE: Final = rf"[ \t]*+{_WORD}(?:[ \t]++{_WORD})*+[ \t]*+"
_OPERATOR: Final = r"&&|\|\||[|;\n]"


class Allowed(Struct, frozen=True, rename="camel"):
    pattern: str
    arg_pattern: str | None = None


def pin(command: str, allowlist: Sequence[Allowed], folder: Path, search_path: str) -> str | None:
    """The command with each program's full path, if every one of them is listed.

    With full paths the shell runs the files that were checked, and no built-in of the same name.
    """
    command = command.strip()
    if not allowlist or not re.fullmatch(rf"{_SIMPLE}(?:(?:{_OPERATOR}){_SIMPLE})*+", command):
        return None
    parts = []
    for simple, operator in re.findall(rf"({_SIMPLE})({_OPERATOR}|\Z)", command):
        first, *arguments = re.findall(_WORD, simple)
        name = shlex.split(first)[0]
        program = _resolve(name, folder, search_path)
        if not program or not any(_allows(entry, name, program, arguments) for entry in allowlist):
            return None
        parts += [shlex.quote(program), *arguments, operator]
    return " ".join(parts).strip()


def _resolve(name: str, folder: Path, search_path: str) -> str | None:
    if "/" in name:
        return shutil.which(os.path.normpath(folder / _at_home(name)))
    return shutil.which(name, path=os.pathsep.join(each for each in search_path.split(os.pathsep) if each[:1] == "/"))


def _allows(entry: Allowed, name: str, program: str, arguments: list[str]) -> bool:
    pattern = _at_home(entry.pattern.strip())
    wildcards = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    glob = "".join(wildcards.get(part) or re.escape(part) for part in re.split(r"(\*\*/?|\*|\?)", pattern))
    if pattern != "*" and not re.fullmatch(glob, program if "/" in pattern else name):
        return False
    if entry.arg_pattern is None:
        return True
    # The pattern must see what the program gets: nothing that the shell expands, and no newline for `$` to match.
    if any(re.search(r"[*?~]", re.sub(r"""'[^']*'|"[^"]*\"""", "", word)) or "\n" in word for word in arguments):
        return False
    try:
        return re.search(entry.arg_pattern, " ".join(shlex.split(" ".join(arguments)))) is not None
    except re.error:
        return False


def _at_home(path: str) -> str:
    return f"{Path.home()}{path[1:]}" if path.startswith("~/") else path
