"""The web page's files. They hold no secret, so anyone may fetch them."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Final

import trio

from clawtrio.gateway.front import Exchange, HttpError, Response
from clawtrio.gateway.hub import Gateway, HttpRoute

FOLDER: Final = Path(__file__).with_name("web")
FILES: Final = ("index.html", "app.js", "app.css", "icon.svg")
"""All that is served. No part of a request ever becomes part of a path."""

_TYPES: Final = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_POLICY: Final = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data: blob:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


def _route(url_path: str, name: str) -> HttpRoute:
    async def serve(gateway: Gateway, exchange: Exchange) -> Response:
        path = FOLDER / name
        try:
            body = await trio.to_thread.run_sync(path.read_bytes)
        except FileNotFoundError:
            raise HttpError(404, f"This installation has no {name}.") from None
        headers = {
            "content-type": f"{_TYPES[path.suffix]}; charset=utf-8",
            "content-security-policy": _POLICY,
            "cross-origin-opener-policy": "same-origin",
            "cache-control": "no-cache",
            "etag": f'"{hashlib.blake2b(body, digest_size=12).hexdigest()}"',
        }
        return Response(304 if headers["etag"] in exchange.headers.get("if-none-match", "") else 200, body, headers)

    return HttpRoute("GET", url_path, serve, public=True)


ROUTES: Final = (_route("/", "index.html"), *(_route(f"/{name}", name) for name in FILES))
