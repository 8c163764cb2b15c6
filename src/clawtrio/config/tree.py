"""Settings as they were written, before they have types."""

from __future__ import annotations

from typing import Any, Final

Key = tuple[str | int, ...]
OVERRIDES: Final = "overrides"
"""The source of the settings that a program gave."""


class Table(dict[str, Any]):
    """A JSON object that remembers the file from which each of its keys came."""

    def __init__(self) -> None:
        super().__init__()
        self.sources: dict[str, str] = {}

    def put(self, name: str, value: Any, source: str) -> None:
        self[name], self.sources[name] = value, source


def merge(base: Any, top: Any, *, join_lists: bool = False) -> Any:
    """`top` laid over `base`. Objects merge deeply. Neither is changed."""
    if join_lists and isinstance(base, list) and isinstance(top, list):
        return base + top
    if not (isinstance(base, Table) and isinstance(top, Table)):
        return top
    merged = Table()
    for table in (base, top):
        for name, value in table.items():
            merged.put(name, merge(merged.get(name), value, join_lists=join_lists), table.sources[name])
    return merged


def table_at(node: Any, *names: str) -> Table:
    """An empty one if there is none."""
    for name in names:
        node = node.get(name) if isinstance(node, Table) else None
    return node if isinstance(node, Table) else Table()


def locate(root: Table, key: Key) -> str:
    """The file that set a key, and the key: the start of a message about it."""
    node: Any = root
    source = ""
    for part in key:
        if isinstance(node, Table) and isinstance(part, str) and part in node:
            source, node = node.sources[part], node[part]
        elif isinstance(node, list) and isinstance(part, int):
            node = node[part]
    # clawtrio's own file is read in under `clawtrio`, a key that is not in it.
    return f"{source}: {dotted(key[1:] if key[0] == 'clawtrio' and source != OVERRIDES else key)}"


def dotted(key: Key) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).removeprefix(".")
