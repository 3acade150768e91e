"""Who may use a network address: it stands in front of every route, the page and the docs included."""

import base64
import secrets
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ragcache.addresses import is_loopback
from ragcache_app.server.errors import refusal


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None, *, loopback: bool) -> None:
        self._app, self._api_key, self._loopback = app, api_key, loopback

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._refusal(scope) or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        # A web page can point its own name at 127.0.0.1.
        if self._loopback and ("@" in host or not is_loopback(f"//{host}")):
            return refusal(403, "This server answers only as localhost or 127.0.0.1.")
        # Also with a key, which a browser that has signed in would send for any page that asks.
        if headers.get("origin", f"http://{host}").lower() not in (f"http://{host}", f"https://{host}"):
            return refusal(403, "Requests from other sites' pages are refused.")
        if self._api_key and scope["path"] != "/health":
            offered = _offered_key(headers.get("authorization", ""))
            if not secrets.compare_digest(offered, self._api_key.encode()):
                advice = "Send the API key (RAGCACHE_API_KEY) as a bearer token, or in a browser as the password."
                return refusal(401, advice, {"WWW-Authenticate": 'Basic realm="ragcache", charset="UTF-8"'})
        return None


def _offered_key(authorization: str) -> bytes:
    scheme, _, value = authorization.encode("latin-1").partition(b" ")
    if scheme.lower() == b"basic":
        with suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value.strip() if scheme.lower() == b"bearer" else b""
