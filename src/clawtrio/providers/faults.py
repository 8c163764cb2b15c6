"""Says what kind of failure a provider reports. Its status and code outrank its words."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from msgspec import DecodeError

from clawtrio.context.estimate import estimate, estimate_text
from clawtrio.errors import ModelError, ModelFault
from clawtrio.jsontext import decode_json
from clawtrio.messages import AssistantMessage, text_of
from clawtrio.providers.api import Request

MAX_MESSAGE_CHARS = 2000
MIN_TOKEN_RATE = 1000
"""A lower limit counts something else, or says that the account may not use the model."""

_CODES: dict[ModelFault, tuple[str, ...]] = {
    "overflow": ("context_length_exceeded", "exceed_context_size_error", "request_too_large"),
    "billing": ("insufficient_quota", "billing_error", "billing_hard_limit_reached", "billing_not_active"),
    "rate_limit": ("rate_limit_error", "rate_limit_exceeded", "resource_exhausted"),
    "auth": ("authentication_error", "permission_error", "invalid_api_key", "unauthenticated", "permission_denied"),
    "overloaded": ("overloaded_error", "server_is_overloaded", "unavailable"),
    "not_found": ("not_found_error", "model_not_found", "not_found"),
    "timeout": ("timeout_error", "deadline_exceeded"),
    "bad_request": (
        *("bio_policy", "misalignment_policy_violation", "data_residency_mismatch"),
        *("content_policy_violation", "refusal"),
    ),
}
_STATUSES: dict[int, ModelFault] = {
    401: "auth",
    402: "billing",
    403: "auth",
    404: "not_found",
    408: "timeout",
    409: "overloaded",
    429: "rate_limit",
    502: "overloaded",
    503: "overloaded",
    504: "timeout",
    529: "overloaded",
}
# Patterns are compiled when first used, since most processes never see a failure. The first match counts.
_WORDS: dict[ModelFault, str] = {
    "billing": r"credit balance|insufficient (credits?|balance|funds|quota)|payment required|billing (hard )?limit",
    "rate_limit": r"rate.?limit|too many requests|\btpm\b|tokens per min|^throttling error:",
    "overloaded": r"^service unavailable:|\boverloaded\b",
    "overflow": (
        r"prompt (is )?too long|request_too_large|exceed context limit|request exceeds the maximum size"
        r"|exceeds the context (window|length)|context.(length|window).exceeded|maximum context length"
        r"|input token count.*exceeds the maximum|input exceeds.*maximum number of tokens"
        r"|input is too long for (requested|this|the) model|maximum prompt length is \d"
        r"|reduce the length of the messages|exceeds the limit of \d|exceeds the available context size"
        r"|greater than the context length|context window exceeds limit|model token limit|too many tokens"
        r"|token limit exceeded|context overflow:|413.*too large|is longer than the model's context length"
        r"|but the configured context size is \d|context size has been exceeded|^4(00|13) (status code )?\(no body\)"
        r"|上下文过长|上下文超出|上下文长度超|超出最大上下文|请压缩上下文"
    ),
    "auth": r"api key (not valid|expired)|(invalid|incorrect) api key",
}


def classify(status: int | None, codes: list[str], message: str) -> ModelFault:
    """`status` is None for an error inside a stream. Words decide only where the status and the codes are vague."""
    for fault, names in _CODES.items():
        if any(code.lower() in names for code in codes):
            return fault
    if status in _STATUSES:
        return _STATUSES[status]
    for fault, pattern in _WORDS.items():
        if re.search(pattern, message, re.IGNORECASE | re.DOTALL):
            return fault
    if status == 413:
        return "overflow"
    if status is None:
        if "server_error" in codes or "api_error" in codes:
            return "overloaded"
        return "bad_request" if "invalid_request_error" in codes or "invalid_prompt" in codes else "unknown"
    return "overloaded" if status >= 500 else "bad_request"


def error_from_json(error: Any, status: int | None = None, retry_after_s: float | None = None) -> ModelError:
    """Read any of the shapes in which APIs report an error: nested in `error`, in a list, flat, or a bare string."""
    if isinstance(error, list) and error:
        error = error[0]
    if isinstance(error, dict) and error.get("error"):
        error = error["error"] if isinstance(error["error"], dict) else {"message": error["error"], **error}
    if not isinstance(error, dict):
        error = {"message": error}
    message = str(error.get("message") or error.get("detail") or error).strip()
    metadata = error["metadata"] if isinstance(error.get("metadata"), dict) else {}
    if metadata.get("raw"):
        message += f": {metadata['raw']}"  # OpenRouter's own words are only "Provider returned error".
    if len(message) > MAX_MESSAGE_CHARS:
        message = message[:MAX_MESSAGE_CHARS].rpartition(" ")[0] + "…"  # A secret cut in two could not be masked.
    if status is None and isinstance(code := error.get("code"), int) and 400 <= code < 600:
        status = code
    if delay := re.search(r"'retryDelay': '(\d+(\.\d+)?)s'", str(error.get("details"))):
        retry_after_s = float(delay[1])
    elif retry_after_s is None and (delay := re.search(r"try again in (\d+(\.\d+)?)s\b", message)):
        retry_after_s = float(delay[1])  # An error inside a stream has no headers.
    codes = [code for key in ("code", "type", "status") if isinstance(code := error.get(key), str)]
    if kind := "content_policy_violation" if "flagged_input" in metadata else metadata.get("error_type"):
        codes.append(str(kind))  # OpenRouter's status for a flagged input is that of a refused key.
    label = f" (HTTP {status})" if status and not message.startswith(str(status)) else ""
    return ModelError(message + label, classify(status, codes, message), retry_after_s=retry_after_s)


def error_from_response(status: int, headers: Mapping[str, str], body: bytes, now_ms: int) -> ModelError:
    text = body.decode(errors="replace")
    try:
        error = decode_json(body)
    except DecodeError:
        if "html" in headers.get("content-type", ""):
            text = re.sub(r"<[^<>]*>", " ", text)
        error = " ".join(text.split()) or f"{status} (no body)"
    if 300 <= status < 400:
        error = f"The server redirects to {headers.get('location', 'another address')}: check baseUrl"
    return error_from_json(error, status, retry_after_s(headers, now_ms))


def retry_after_s(headers: Mapping[str, str], now_ms: int) -> float | None:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if math.isfinite(seconds := float(headers[name]) / per_second):
                return max(seconds, 0)
    with suppress(KeyError, ValueError, OverflowError):
        date = headers["retry-after"]
        from email.utils import parsedate_to_datetime

        return max(parsedate_to_datetime(date).timestamp() - now_ms / 1000, 0)
    return None


def outgrown_rate(error: ModelError, request: Request, *, has_waited: bool) -> int | None:
    """The account's tokens a minute, if this request alone is over them, so that no wait will help."""
    if error.fault != "rate_limit":
        return None
    if found := re.search(r"Limit (\d{1,12}), Requested (\d{1,12})", str(error)):  # OpenAI and Groq.
        limit, size = int(found[1]), int(found[2])
    elif found := re.search(r"input_token_count, limit: (\d{1,12})", str(error)):  # Google does not say the size.
        estimated = estimate_text(request.system) + sum(map(estimate, request.messages))
        # Code and logs are that much denser than the estimate. Prose is not, and a wait may do for it.
        limit, size = int(found[1]), estimated * 3 // 2 if has_waited else estimated
    else:
        return None
    return limit if MIN_TOKEN_RATE <= limit < size else None


def refuses_thinking(error: ModelError) -> bool:
    """Whether the request might pass without the reasoning of earlier answers."""
    pattern = (
        r"signature|thinking.{0,20}block|redacted_thinking|encrypted.content|\brs_\w|type 'reasoning'|reasoning input"
    )
    return error.fault in ("bad_request", "not_found") and bool(re.search(pattern, str(error), re.IGNORECASE))


def refuses_images(error: ModelError) -> bool:
    """Whether the request might pass with fewer images. Local servers report a bad one as a fault of their own."""
    pattern = r"image|inline_?data|multimodal|payload size"
    is_vague = error.fault in ("bad_request", "not_found", "overloaded", "unknown")
    return is_vague and bool(re.search(pattern, str(error), re.IGNORECASE))


def check_answer(answer: AssistantMessage, window: int) -> None:
    """Raise if an answer that came without an error is a failure all the same."""
    usage = answer.usage
    is_empty = not answer.tool_calls and not text_of(answer.content).strip()
    was_cut = answer.stop_reason == "length"
    if answer.stop_reason == "stop" and usage.input + usage.cache_read > window:
        raise ModelError(f"The prompt of {usage.prompt:,} tokens is over the window of {window:,}", "overflow")
    if was_cut and is_empty and usage.prompt + usage.output >= 0.99 * window:
        raise ModelError(f"The prompt left no room for an answer in the window of {window:,} tokens", "overflow")
    if answer.stop_reason in ("error", "aborted"):
        raise error_from_json(answer.error_message or "The model failed without saying why")
    if was_cut and is_empty:
        raise ModelError("The model reached its output limit before it began to answer: raise maxTokens", "bad_request")
    if is_empty:
        raise ModelError("The model gave an empty answer")
