"""The web page's files. They hold no secret, so anyone may fetch them."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Final

import trio

from clawtrio.gateway.front import Exchange, HttpError, Response
from clawtrio.gateway.hub import Gateway, HttpRoute

FOLDER: Final = Path(__file__).with_name("web")

_TYPES: Final = {
    ".html": "text/html; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".svg": "image/svg+xml",
    ".woff2": "font/woff2",
}
# With `trusted-types 'none'` the browser itself refuses to turn any string into markup.
_POLICY: Final = (
    "default-src 'none'; script-src 'self'; style-src 'self'; font-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)


def _read(name: str) -> bytes:
    """The name is compared with those of the files, so no part of a request ever becomes part of a path."""
    for path in FOLDER.rglob("*"):
        if path.suffix in _TYPES and path.as_posix() == f"{FOLDER.as_posix()}/{name}":
            return path.read_bytes()
    raise HttpError(404, "There is nothing at this path.")


async def _serve(gateway: Gateway, exchange: Exchange) -> Response:
    name = "index.html" if exchange.path == "/" else exchange.path.removeprefix("/web/")
    body = await trio.to_thread.run_sync(_read, name)
    headers = {
        "content-type": _TYPES[Path(name).suffix],
        "content-security-policy": _POLICY,
        "cross-origin-opener-policy": "same-origin",
        "cache-control": "no-cache",
        "etag": f'"{hashlib.blake2b(body, digest_size=12).hexdigest()}"',
    }
    return Response(304 if headers["etag"] in exchange.headers.get("if-none-match", "") else 200, body, headers)


ROUTES: Final = tuple(HttpRoute("GET", path, _serve, public=True) for path in ("/", "/web/*"))
