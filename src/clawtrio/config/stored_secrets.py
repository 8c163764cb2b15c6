"""Reads the secrets that are not in the config: OpenClaw's auth profiles, and the token that the gateway made up."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Final

import msgspec

from clawtrio.config.secrets import MIN_SECRET_CHARS
from clawtrio.jsontext import decode_json

_FILE, _DATABASE = "auth-profiles.json", "openclaw-agent.sqlite"
_FIELDS: Final = ("key", "apiKey", "token", "access", "refresh", "idToken")
_WRITTEN_SECRET: Final = rf"""\b(?:{"|".join(_FIELDS)})["']?\s*:\s*["']([^"'\n]+)"""


class _Store(msgspec.Struct):
    profiles: dict[str, Any] = {}


class StoredSecrets:
    """Adds each secret that it reads to the given ones, for good: a replaced key may still be valid. It blocks."""

    def __init__(
        self, given: tuple[str, ...], environ: Mapping[str, str], token_path: Path, agent_dirs: Iterable[Path]
    ) -> None:
        self.values: tuple[str, ...] = ()
        """The longest first, so that one which contains another is masked whole."""
        self._environ, self._token_path, self._agent_dirs = environ, token_path, tuple(agent_dirs)
        self._versions: object = None
        self._adding = threading.Lock()
        self._add(given)

    def refresh(self) -> None:
        """Read the files again if one has changed, or could not be read the last time."""
        if (versions := self._versions_now()) == self._versions:
            return
        with suppress(OSError):
            self._add([self._token_path.read_text("utf-8-sig", "replace")])
        problems = [problem for folder in self._agent_dirs for problem in self.read_profiles(folder)[1]]
        self._versions = None if problems else versions

    def read_profiles(self, folder: Path) -> tuple[dict[str, Any], list[str]]:
        """The profiles that are in force, and what could not be read. The secrets of the others are noted too."""
        stores, problems = [], []
        # The database has replaced the JSON file, whose keys may be old ones if both are there.
        for path, read in ((folder / _DATABASE, _read_database), (folder / _FILE, _read_file)):
            try:
                for name, text in read(path).items() if path.exists() else ():
                    profiles = self._parse(text)
                    if name == "primary":
                        stores.append(profiles)
            except (OSError, msgspec.DecodeError) as error:
                problems.append(f"The auth profiles in {path} cannot be read: {error}")
        return stores[0] if stores else {}, problems

    def _parse(self, text: str) -> dict[str, Any]:
        try:
            profiles = decode_json(text.strip() or "{}", msgspec.json.Decoder(_Store)).profiles
        except msgspec.DecodeError:
            self._add(re.findall(_WRITTEN_SECRET, text))  # A broken file is one that the model will be shown.
            raise
        self._add(value for profile in profiles.values() for value in self._secrets_in(profile))
        return profiles

    def _secrets_in(self, profile: object) -> list[object]:
        if not isinstance(profile, dict):
            return []
        references = (profile.get(name) for name in ("keyRef", "tokenRef"))
        named = (self._environ.get(str(each.get("id"))) for each in references if isinstance(each, dict))
        return [*named, *map(profile.get, _FIELDS)]

    def _add(self, found: Iterable[object]) -> None:
        new = {each.strip() for each in found if isinstance(each, str) and len(each.strip()) >= MIN_SECRET_CHARS}
        if escapable := [each for each in new if re.search(r'["\\]|[^ -~]', each)]:
            import json

            new |= {json.dumps(each, ensure_ascii=in_ascii)[1:-1] for each in escapable for in_ascii in (False, True)}
        with self._adding:
            self.values = tuple(sorted(new.union(self.values), key=len, reverse=True))

    def _versions_now(self) -> dict[Path, tuple[int, int]]:
        names, found = (_FILE, _DATABASE, f"{_DATABASE}-wal"), {}
        for path in (self._token_path, *(folder / name for folder in self._agent_dirs for name in names)):
            with suppress(OSError):
                status = path.stat()
                found[path] = (status.st_size, status.st_mtime_ns)
        return found


def _read_file(path: Path) -> dict[str, str]:
    return {"primary": path.read_text("utf-8-sig", "replace")}


def _read_database(path: Path) -> dict[str, str]:
    import sqlite3

    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True, timeout=1)) as database:
            query = "SELECT store_key, store_json FROM auth_profile_store ORDER BY store_key != 'primary'"
            rows = database.execute(query).fetchall()
    except sqlite3.Error as error:
        if "no such table" in str(error):
            return {}
        raise OSError(error) from None
    return {name: str(text) for name, text in rows}
