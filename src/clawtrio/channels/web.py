"""How channels reach their services. Every failure is a `DeliveryError` that names no path, where tokens live."""

from __future__ import annotations

import math
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Final, NamedTuple
from urllib.parse import quote, urljoin, urlsplit

import msgspec
import trio

from clawtrio.channels.api import Upload
from clawtrio.errors import DeliveryError
from clawtrio.http import HttpClient, HttpError, TooLarge
from clawtrio.jsontext import decode_json

TIMEOUT_S: Final = 30
FILE_TIMEOUT_S: Final = 120
MAX_RETRY_AFTER_S: Final = 3600
MAX_REDIRECTS: Final = 3


class Answer(NamedTuple):
    status: int
    headers: Mapping[str, str]
    decoded: Any

    @property
    def json(self) -> dict[str, Any]:
        """Empty if the body is no JSON object, as a proxy's error page is not."""
        return self.decoded if isinstance(self.decoded, dict) else {}

    def refusal(self, why: object = None, retry_after_s: object = None, permanent: bool | None = None) -> DeliveryError:
        """A wrong token or address is not permanent: replies wait in the outbox for the owner to mend it."""
        wait_s = None
        with suppress(ValueError):
            wait_s = float(str(retry_after_s or self.headers.get("retry-after")))
        if permanent is None:
            permanent = bool(why) and 400 <= self.status < 500 and self.status not in (401, 408, 429)
        return DeliveryError(
            f"{str(why or 'No usable answer')[:300]} (HTTP {self.status})",
            permanent=permanent,
            retry_after_s=min(wait_s, MAX_RETRY_AFTER_S) if wait_s and 0 < wait_s < math.inf else None,
        )


class Content(NamedTuple):
    """A body with a file in it."""

    mime_type: str
    data: bytes


def form(fields: Mapping[str, object], file_field: str, file: Upload) -> Content:
    boundary = secrets.token_hex(16)
    start = f"--{boundary}\r\ncontent-disposition: form-data; name="
    head = "".join(f'{start}"{name}"\r\n\r\n{value}\r\n' for name, value in fields.items() if value is not None)
    head += f'{start}"{file_field}"; filename="{file.name}"\r\ncontent-type: {file.mime_type}\r\n\r\n'
    data = b"".join((head.encode(), file.data, f"\r\n--{boundary}--\r\n".encode()))
    return Content(f"multipart/form-data; boundary={boundary}", data)


def segment(value: str) -> str:
    """An id as one part of a URL's path."""
    if value in ("", ".", ".."):
        raise DeliveryError(f"{value!r} is not an id", permanent=True)
    return quote(value, safe="")


async def call(
    http: HttpClient,
    method: str,
    url: str,
    body: object = None,
    headers: Mapping[str, str] = {},
    within_s: float = TIMEOUT_S,
) -> Answer:
    """`body` is sent as JSON unless it is `Content`."""
    encoded = None
    if isinstance(body, Content):
        encoded, headers, within_s = body.data, {"content-type": body.mime_type, **headers}, FILE_TIMEOUT_S
    elif body is not None:
        encoded, headers = msgspec.json.encode(body), {"content-type": "application/json; charset=utf-8", **headers}
    with reaching(url, within_s):
        response = await http.request(method, url, headers=headers, body=encoded)
    decoded = None
    with suppress(msgspec.DecodeError):
        decoded = decode_json(response.body)
    return Answer(response.status, response.headers, decoded)


def check_host(url: str, root: str, domains: tuple[str, ...]) -> None:
    """Files are exchanged only with the server at `root`, or over TLS with one of the service's `domains`."""
    parts = urlsplit(url)
    in_domain = parts.scheme == "https" and f".{parts.netloc}".endswith(tuple(f".{name}" for name in domains))
    if "@" in parts.netloc or not (in_domain or parts[:2] == urlsplit(root)[:2]):
        raise DeliveryError("it is not on the service's own servers")


async def download(
    http: HttpClient, url: str, max_bytes: int, *, root: str, domains: tuple[str, ...] = (), token: str | None = None
) -> bytes:
    """The service may pass the request on to its store of files, which does not get the token."""
    check_host(url, root, domains)
    with reaching(url, FILE_TIMEOUT_S):
        for _ in range(MAX_REDIRECTS + 1):
            headers = {"authorization": f"Bearer {token}"} if token else {}
            async with http.stream("GET", url, headers=headers) as response:
                if response.status == 200:
                    try:
                        return await response.read(max_bytes)
                    except TooLarge:
                        raise too_large(max_bytes) from None
            before, url = urlsplit(url), urljoin(url, response.headers.get("location", ""))
            # With 302, Slack sends a bot that lacks a scope to its login page.
            if response.status not in (307, 308) or urlsplit(url).scheme not in ("https", before.scheme):
                break
            token = token if urlsplit(url)[:2] == before[:2] else None
    raise DeliveryError(f"the service answered HTTP {response.status}")


def too_large(max_bytes: int) -> DeliveryError:
    return DeliveryError(f"it is larger than {max_bytes / 2**20:.3g} MB")


@contextmanager
def reaching(url: str, within_s: float) -> Iterator[None]:
    try:
        with trio.fail_after(within_s):
            yield
    except trio.TooSlowError:
        raise DeliveryError(f"No answer from {urlsplit(url).hostname} within {within_s:g} s") from None
    except HttpError as error:
        raise DeliveryError(str(error)) from None
