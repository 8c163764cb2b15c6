"""The exceptions that reach a user of clawtrio. Their messages are written for people and hold no secrets."""

from __future__ import annotations

from typing import Literal

ModelFault = Literal[
    "overflow",  # The request does not fit the model's window.
    "rate_limit",
    "overloaded",
    "auth",
    "billing",
    "timeout",
    "network",  # No connection, or a stream that stopped before its end.
    "not_found",
    "bad_request",
    "unknown",
]


class ClawtrioError(Exception):
    """The base of every error that clawtrio raises on purpose."""


class ConfigError(ClawtrioError):
    """A setting is wrong. The message names the file, and the key or line."""


class InvalidRequest(ClawtrioError):
    """The caller asked for something that cannot be done. Asking again will not help."""


class Unavailable(ClawtrioError):
    """The request was not accepted and had no effect. It may succeed later."""


class StorageError(Unavailable):
    """The disk refused a read or a write."""


class StateLocked(ClawtrioError):
    """Another gateway or engine is using the state directory."""


class TranscriptError(ClawtrioError):
    """A file cannot be read as a transcript."""


class ToolError(ClawtrioError):
    """Raised by a tool to give the model this message as the call's failure."""


class LimitReached(ClawtrioError):
    """A run has used up the steps or the money that it is allowed."""


class DeliveryError(ClawtrioError):
    """A chat service did not take a reply. Unless it is `permanent`, the reply is offered again."""

    def __init__(self, message: str, *, permanent: bool = False, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.permanent, self.retry_after_s = permanent, retry_after_s


class ModelError(ClawtrioError):
    """A model gave no answer. `fault` decides between a retry, a fallback and a compaction."""

    def __init__(self, message: str, fault: ModelFault = "unknown", *, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.fault: ModelFault = fault
        self.retry_after_s = retry_after_s
