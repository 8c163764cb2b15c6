"""The model that `clawtrio setup` was given: trying it, and writing it into the config."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final

from msgspec import Struct

from clawtrio.cli.json5_edit import with_value
from clawtrio.clock import system_clock
from clawtrio.config.load import load_config
from clawtrio.config.models import ProviderSettings
from clawtrio.config.resolved import Config
from clawtrio.errors import ConfigError, ModelError
from clawtrio.providers.catalog import PROVIDERS
from clawtrio.providers.directory import Directory
from clawtrio.storage.local import disk

CHECK_TIMEOUT_S: Final = 120


class Choice(Struct, frozen=True):
    provider: str
    model_id: str
    key: str
    base_url: str | None
    api: str | None
    context_window: int | None

    @property
    def ref(self) -> str:
        return f"{self.provider}/{self.model_id}"

    def __repr__(self) -> str:
        return f"<Choice {self.ref}>"


def key_variable(provider: str) -> str:
    known = PROVIDERS.get(provider)
    return known.key_variables[0] if known else f"{provider.upper().replace('-', '_')}_API_KEY"


def check(config: Config, choice: Choice) -> None:
    """Raises `ModelError` unless the model answers, under the config as it would be saved."""
    import trio

    from clawtrio.messages import UserMessage
    from clawtrio.providers.api import Request
    from clawtrio.providers.models import open_models

    trial = _trial(config, choice, _edited(config, choice))

    async def call() -> None:
        with trio.move_on_after(CHECK_TIMEOUT_S):
            async with open_models(trial, system_clock) as models:
                chain = models.chain(trial.agent(trial.default_agent), choice.ref)
                request = Request(model=chain[0], system="Be brief.", messages=[UserMessage("Say hello.")])
                await models.complete(chain, request, lambda delta: None)
                return
        raise ModelError(f"{choice.ref} gave no answer in {CHECK_TIMEOUT_S} s.", "timeout")

    try:
        trio.run(call)
    except ModelError as error:
        raise ModelError(f"{trial.redact(str(error))}\nNothing was saved.", error.fault) from None


def save(config: Config, choice: Choice) -> tuple[list[Path], list[str]]:
    """The files that were written, and what the user should know."""
    text, written, notes = _edited(config, choice), [], []
    trial, name = _trial(config, choice, text), key_variable(choice.provider)
    if choice.key:
        written.append(_save_variable(config.state_dir / ".env", name, choice.key))
        if os.environ.get(name, choice.key) != choice.key:
            notes.append(f"{name} is also set in this shell, where it outranks the saved key.")
    if text != _text_of(config.path):
        if config.path.exists():
            written.append(backup := disk.archive_name(config.path, "bak", system_clock()))
            disk.back_up(config.path, backup)
        written.append(_replace(config.path, text))
    if trial.agent(trial.default_agent).model != choice.ref:
        notes.append(f"The agent {trial.default_agent} keeps the model that agents.list gives it.")
    window = Directory(trial, {}).settings(choice.provider, choice.model_id).context_window
    if choice.context_window not in (None, window):
        notes.append(f"{choice.ref} was listed already, and keeps its contextWindow. Change that in the config.")
    return written, notes


def _edited(config: Config, choice: Choice) -> str:
    text = _text_of(config.path)
    if not text:
        text = with_value(text, ("gateway", "mode"), "local")  # OpenClaw does not start without it.
    for path, value in _settings(config, choice):
        text = with_value(text, path, value, into_list=path[-1] == "models")
    return text


def _settings(config: Config, choice: Choice) -> Iterator[tuple[tuple[str, ...], Any]]:
    name = next((name for name in config.models.providers if name.lower() == choice.provider), choice.provider)
    old, known, at = config.models.providers.get(name), PROVIDERS.get(choice.provider), ("models", "providers", name)
    if old or choice.base_url or choice.api or choice.context_window:
        old, variable = old or ProviderSettings(), key_variable(choice.provider)
        if not any(model.id.lower() == choice.model_id.lower() for model in old.models):
            window = {"contextWindow": choice.context_window} if choice.context_window else {}
            yield (*at, "models"), {"id": choice.model_id, "name": choice.model_id, **window}
        if choice.key or (not old.api_key and config.environ.get(variable)):
            yield (*at, "apiKey"), f"${{{variable}}}"
        elif not old.api_key and not known:
            yield (*at, "apiKey"), "none"  # OpenClaw wants one, even for a server that does not.
        if choice.api or not old.api:
            yield (*at, "api"), choice.api or (known.api if known else "openai-completions")
        if url := choice.base_url or (not old.base_url and known and known.base_url):
            yield (*at, "baseUrl"), url.strip()
    yield ("agents", "defaults", "model", "primary"), choice.ref


def _trial(config: Config, choice: Choice, text: str) -> Config:
    """The config that `text` would give. It is read from beside the real one, where its includes are."""
    disk.make_folder(config.path.parent)
    draft = disk.write_draft(config.path, [text.encode()])
    environ = {**os.environ, "OPENCLAW_STATE_DIR": str(config.state_dir), "OPENCLAW_CONFIG_PATH": str(draft)}
    roots = [str(config.path.resolve().parent), environ.get("OPENCLAW_INCLUDE_ROOTS", "")]
    environ["OPENCLAW_INCLUDE_ROOTS"] = os.pathsep.join(roots)
    try:
        return load_config(None, None, environ | ({key_variable(choice.provider): choice.key} if choice.key else {}))
    except ConfigError as error:
        raise ConfigError(f"{config.path} is left as it is, since the change would not be valid: {error}") from None
    finally:
        disk.remove(draft)


def _save_variable(path: Path, name: str, value: str) -> Path:
    text, line = _text_of(path), f"{name}='{value}'"
    text, count = re.subn(
        rf"(?m)^(\ufeff?[ \t]*(?:export[ \t]+)?){name}[ \t]*=[^\r\n]*", lambda old: old[1] + line, text
    )
    separator = "\n" if text and not text.endswith("\n") else ""
    return _replace(path, text if count else f"{text}{separator}{line}\n")


def _text_of(path: Path) -> str:
    """With its own line ends and BOM."""
    return path.read_bytes().decode() if path.exists() else ""


def _replace(path: Path, text: str) -> Path:
    real = path.resolve()  # A link into a folder of dotfiles stays one.
    disk.put_in_place(disk.write_draft(real, [text.encode()]), real)
    return path
