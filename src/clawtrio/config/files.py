"""Reads config files: JSON5 with `$include`, and `.env`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Final

import msgspec

from clawtrio.config.tree import Key, Table, dotted, merge
from clawtrio.errors import ConfigError
from clawtrio.jsontext import decode_json, well_formed

MAX_FILE_BYTES: Final = 2 * 2**20
MAX_INCLUDE_DEPTH: Final = 10
MAX_FILES: Final = 1000
MAX_NESTING: Final = 64
_ONLY_COMMENTS: Final = r"(?:\s|//.*|/\*(?s:.*?)\*/)*+"
_ENV_LINE: Final = r"""(?mx) ^[ \t]* (?:export[ \t]+)? ([\w.-]+) [ \t]*=[ \t]*
    (?: "((?:\\.|[^"\\])*)" | '([^']*)' | (.*?) ) [ \t]* (?:(?<=[\s"'])\#.*)? $"""


def read_text(path: Path) -> str | None:
    """None if there is no such file."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}.") from None
    if len(text) > MAX_FILE_BYTES:
        raise ConfigError(f"{path}: is larger than {MAX_FILE_BYTES // 2**20} MB.")
    return text


def read_env(path: Path) -> dict[str, str]:
    if path.is_dir() or not (text := read_text(path)):  # People call their virtual environments `.env`, too.
        return {}
    return {
        name: double.replace("\\n", "\n").replace('\\"', '"') or single or bare
        for name, double, single, bare in re.findall(_ENV_LINE, text)
    }


class Reader:
    """Reads files whose includes stay inside the given folders."""

    def __init__(self, roots: Sequence[Path]) -> None:
        self._roots = [root.resolve() for root in roots]
        self.included: list[Path] = []

    def read(self, path: Path) -> Table:
        """A missing file is an empty one."""
        root = self._file(path, read_text(path) or "", (), ())
        if not isinstance(root, Table):
            raise ConfigError(f"{path}: must hold one object, in {{ and }}.")
        return root

    def adopt(self, settings: Mapping[str, Any], source: str) -> Table:
        """Settings that a program gave in place of a file."""
        table: Table = self._node(settings, source, (), ())
        return table

    def _file(self, path: Path, text: str, key: Key, chain: tuple[Path, ...]) -> Any:
        return self._node(parse_json5(path, text), str(path), key, (*chain, path.resolve()))

    def _node(self, node: Any, source: str, key: Key, chain: tuple[Path, ...]) -> Any:
        if len(key) > MAX_NESTING:
            raise ConfigError(f"{source}: {dotted(key[:3])} is nested more than {MAX_NESTING} levels deep.")
        if isinstance(node, str | Path):
            return well_formed(str(node))
        if isinstance(node, list | tuple):
            return [self._node(item, source, (*key, at), chain) for at, item in enumerate(node)]
        if not isinstance(node, Mapping):
            return node
        table = Table()
        for name, value in node.items():
            table.put(well_formed(str(name)), self._node(value, source, (*key, name), chain), source)
        if not chain or "$include" not in table:
            return table
        names = table.pop("$include")
        included: Any = Table()
        for name in names if isinstance(names, list) else [names]:
            included = merge(included, self._include(name, source, key, chain), join_lists=True)
        if table and not isinstance(included, Table):
            raise ConfigError(f"{source}: {dotted((*key, '$include'))} has keys beside it, so it must give an object.")
        return merge(included, table, join_lists=True) if table else included

    def _include(self, name: Any, source: str, key: Key, chain: tuple[Path, ...]) -> Any:
        where = f"{source}: {dotted((*key, '$include'))}"
        if not isinstance(name, str) or not name.isprintable():
            raise ConfigError(f"{where} must be a path or a list of paths.")
        path = Path(source).parent / name
        real = path.resolve()
        self.included.append(real)
        if not any(real.is_relative_to(root) for root in self._roots):
            raise ConfigError(f"{where}: {name} is outside the config's folder and OPENCLAW_INCLUDE_ROOTS.")
        if real in chain:
            raise ConfigError(f"{where}: {name} includes itself.")
        if len(chain) > MAX_INCLUDE_DEPTH or len(self.included) > MAX_FILES:
            raise ConfigError(f"{where} goes past {MAX_INCLUDE_DEPTH} levels or {MAX_FILES} files.")
        if (text := read_text(path)) is None:
            raise ConfigError(f"{where}: there is no file {path}.")
        return self._file(path, text, key, chain)


def parse_json5(path: Path, text: str) -> Any:
    if re.fullmatch(_ONLY_COMMENTS, text):
        return {}
    try:
        return decode_json(text)
    except msgspec.DecodeError:
        import pyjson5

    try:
        return pyjson5.decode(text, maxdepth=2 * MAX_NESTING)
    except pyjson5.Json5NestingTooDeep:
        raise ConfigError(f"{path}: is nested too deeply.") from None
    except pyjson5.Json5DecoderException as error:
        # The parser's own message quotes the text, which may be part of a secret.
        found = re.search(r"near (\d+)", str(error.args[0]))
        lines = text[: int(found[1]) if found else None].split("\n")
        is_open = isinstance(error, pyjson5.Json5EOF)
        problem = "what begins here is not closed, or is malformed" if is_open else "this is not valid JSON5"
        raise ConfigError(f"{path}: line {len(lines)}, column {len(lines[-1])}: {problem}.") from None
