"""Fills in `${NAME}` and secret references, and remembers which values and variables are secret."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Final

import msgspec

from clawtrio.config.files import read_text
from clawtrio.config.schema import BadValue
from clawtrio.config.tree import Key, Table
from clawtrio.jsontext import decode_json

_PLACEHOLDER: Final = re.compile(r"\$(\$?)\{([A-Z_][A-Z0-9_]*)\}")
_SECRET_NAME: Final = re.compile(
    r"(?:api_?keys?|token|secret|password|passwd|credentials?|authorization|(?:access|private|secret)_?key"
    r"|(?<!git_config)_key)(?:$|_(?!(?:\w+_)?(?:file|path|dir)$))"
)
MIN_SECRET_CHARS: Final = 8
"""Shorter values are stand-ins such as `none` or `ollama`. Masking them would garble ordinary text."""


class Secrets:
    def __init__(self, environ: Mapping[str, str], warn: Callable[[Key, str], None]) -> None:
        self._environ, self._warn = environ, warn
        self._names = {name for name in environ if _SECRET_NAME.search(name.lower())}
        self._values: set[str] = set()
        self._variables: dict[Key, list[str]] = {}
        self.files: list[Path] = []

    def substitute(self, node: Any, key: Key = ()) -> Any:
        """Replace the placeholders in a tree, in place."""
        if isinstance(node, Table):
            node.update({name: self.substitute(value, (*key, name)) for name, value in node.items()})
        elif isinstance(node, list):
            node = [self.substitute(item, (*key, at)) for at, item in enumerate(node)]
        elif isinstance(node, str):
            node = _PLACEHOLDER.sub(lambda found: self._variable(found, key), node)
            # This also covers the secrets in sections that have no type, such as a plugin's.
            if _SECRET_NAME.search(str(key[-1]).lower()):
                self._note(key, node)
        return node

    def reveal(self, key: Key, value: Any, providers: Any, expand: Callable[[str], Path]) -> str | None:
        """The value of a secret setting. `providers` is the config's `secrets.providers`."""
        if isinstance(value, dict):
            value = self._follow(key, value, providers, expand)
        elif type(value) not in (str, int):
            raise BadValue(key, "must be text or a secret reference")
        # A placeholder that stayed would be a password that anyone could guess.
        if value is None or any(not self._environ.get(name) for name in self._variables.get(key, ())):
            return None
        self._note(key, secret := str(value).strip())
        return secret or None

    def note_url(self, url: str) -> None:
        """Keep a database's address secret, and the password in it."""
        from urllib.parse import unquote

        passwords = re.findall(r"://[^:/@]*:(.+)@", url) + re.findall(r"password\s*=\s*'?([^\s&']+)", url)
        self._values.update((url, *passwords, *map(unquote, passwords)))

    def values(self) -> tuple[str, ...]:
        """The longest first, so that one which contains another is masked whole."""
        values = self._values | {self._environ[name].strip() for name in self._names if name in self._environ}
        # OpenClaw writes the name of a key's variable in place of its value.
        values = {value for value in values if not re.fullmatch("[A-Z_]+_API_KEY", value)}
        return tuple(sorted((value for value in values if len(value) >= MIN_SECRET_CHARS), key=len, reverse=True))

    def names(self) -> frozenset[str]:
        values = self.values()
        return frozenset(self._names | {name for name, value in self._environ.items() if value.strip() in values})

    def _note(self, key: Key, secret: str) -> None:
        self._names.update(self._variables.get(key, ()))
        if "headers" not in key or re.search("auth|key|token|secret|cookie", str(key[-1]).lower()):
            self._values.update((secret, secret.removeprefix("Bearer ")))

    def _variable(self, found: re.Match[str], key: Key) -> str:
        escaped, name = found.groups()
        if escaped:
            return found[0][1:]
        self._variables.setdefault(key, []).append(name)
        if not (value := self._environ.get(name)):
            self._warn(key, f"uses the variable {name}, which is not set")
        return value or found[0]

    def _follow(self, key: Key, reference: dict[str, Any], providers: Any, expand: Callable[[str], Path]) -> Any:
        source, name = reference.get("source"), reference.get("id")
        if not isinstance(name, str) or source not in ("env", "file", "exec", "store"):
            raise BadValue(key, "must be text, or a reference with a source (env or file) and an id")
        provider = providers.get(str(reference.get("provider", "default"))) if isinstance(providers, dict) else None
        value = None
        if source == "env":
            self._names.add(name)
            value = self._environ.get(name)
        elif source == "file":
            if not isinstance(provider, dict) or not isinstance(provider.get("path"), str):
                raise BadValue(key, "names a provider that has no path under secrets.providers")
            self.files.append(path := expand(provider["path"]))
            text = read_text(path)
            value = text if text is None or provider.get("mode") == "singleValue" else _point(text, name)
        if not value:
            problem = "it is missing or empty" if source in ("env", "file") else "only env and file are served"
            self._warn(key, f"has no value from its {source} reference: {problem}")
        return value or None


def _point(text: str, pointer: str) -> str | None:
    """The string at a JSON pointer."""
    try:
        node = decode_json(text)
        for part in pointer.removeprefix("/").split("/"):
            node = node[int(part) if isinstance(node, list) else part.replace("~1", "/").replace("~0", "~")]
    except (msgspec.DecodeError, LookupError, TypeError, ValueError):
        return None
    return node if isinstance(node, str) else None
