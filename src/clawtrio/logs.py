"""The log: one line a record, as text or JSON, with every known secret masked.

A record's structured fields are given as `extra={"fields": {...}}`.
"""

from __future__ import annotations

import logging
from typing import Any

import msgspec

from clawtrio.clock import iso_time
from clawtrio.config.resolved import Config
from clawtrio.jsontext import escaped, well_formed


class LineFormatter(logging.Formatter):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self._config = config

    def format(self, record: logging.LogRecord) -> str:
        time, level = iso_time(int(record.created * 1000)), record.levelname.lower()
        message = self._clean(record.getMessage())
        given: dict[str, Any] = getattr(record, "fields", {})
        fields = {name: self._clean(value) for name, value in given.items() if value is not None}
        if record.exc_info:
            fields["traceback"] = self._clean(self.formatException(record.exc_info))
        if self._config.own.log_format == "json":
            line = {"time": time, "level": level, "logger": record.name, "message": message, **fields}
            return msgspec.json.encode(line).decode()
        traceback = "".join(f"\n    {escaped(line)}" for line in fields.pop("traceback", "").splitlines())
        pairs = "".join(f" {name}={value}" for name, value in fields.items())
        return escaped(f"{time} {level:7} {message}{pairs}") + traceback

    def _clean(self, value: Any) -> Any:
        return value if isinstance(value, int | float) else self._config.redact(well_formed(str(value)))


def log_to_stderr(config: Config) -> None:
    """Libraries log only their warnings, since their debug records hold whole requests."""
    handler = logging.StreamHandler()
    handler.setFormatter(LineFormatter(config))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("clawtrio").setLevel(config.own.log_level.upper())
