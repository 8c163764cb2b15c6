"""The log: one line a record, as text or JSON, with every known secret masked.

A record's structured fields are given as `extra={"fields": {...}}`.
"""

from __future__ import annotations

import logging
import queue
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Final

import msgspec

from clawtrio.clock import iso_time
from clawtrio.config.resolved import Config
from clawtrio.jsontext import escaped, well_formed

MAX_WAITING_LINES: Final = 10_000
LAST_LINES_S: Final = 1.0


class LineFormatter(logging.Formatter):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self._config = config
        config.stored_secrets.refresh()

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


class BackgroundHandler(logging.Handler):
    """Writes from a thread, so that a paused terminal or a pipe that nobody reads cannot stop the event loop."""

    def __init__(self, fd: int) -> None:
        super().__init__()
        self._waiting: queue.Queue[str | None] = queue.Queue(MAX_WAITING_LINES)
        self._dropped = 0
        self._writer = threading.Thread(target=self._write, args=(fd,), name="log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._waiting.put_nowait(f"{self._word_of_dropped()}{self.format(record)}\n")
            self._dropped = 0
        except queue.Full:
            self._dropped += 1
        except Exception:
            self.handleError(record)

    def close(self) -> None:
        with suppress(queue.Full):
            self._waiting.put(None, timeout=LAST_LINES_S)
            self._writer.join(LAST_LINES_S)
        super().close()

    def _word_of_dropped(self) -> str:
        if not self._dropped:
            return ""
        message = f"{self._dropped} lines were dropped, because the log was not being read."
        return self.format(logging.LogRecord("clawtrio", logging.WARNING, "", 0, message, (), None)) + "\n"

    def _write(self, fd: int) -> None:
        for line in iter(self._waiting.get, None):
            # A file object of its own: Python cannot exit while this thread holds the lock of `sys.stderr`.
            with suppress(OSError), open(fd, "w", encoding="utf-8", closefd=False) as stream:
                stream.write(line)


@contextmanager
def contained(what: str, *, but: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Logs a fault, which then ends only this block, and not every task of the nursery that it runs in."""
    try:
        yield
    except but:
        raise
    except Exception:
        logging.getLogger("clawtrio").exception("%s failed", what)


def log_to_stderr(config: Config) -> None:
    """Libraries log only their warnings, since their debug records hold whole requests."""
    handler = BackgroundHandler(sys.stderr.fileno())
    handler.setFormatter(LineFormatter(config))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("clawtrio").setLevel(config.own.log_level.upper())
