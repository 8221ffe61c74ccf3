"""Which requests the server accepts: the token, and the defenses against a web page in the user's browser."""

import base64
import ipaddress
import logging
import secrets
from contextlib import suppress
from http import HTTPStatus
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

log = logging.getLogger(__name__)

STATIC_PATH = "/docs/static"
_DOCUMENTATION_PATHS = ("/docs", "/openapi.json")


class AccessMiddleware:
    """Rejects a request before its body is read, and sets `request.state.is_authorized`.

    Without a `token`, the Host header must name loopback, which defeats DNS rebinding. With one, only the
    documentation and a `GET /health` without credentials are public. Cross-origin requests are always rejected.
    """

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self.app = app
        self._token = token
        self._has_reported_webhook = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        rejection = self._check_request(scope) if scope["type"] == "http" else None
        await (rejection or self.app)(scope, receive, send)

    def _check_request(self, scope: Scope) -> JSONResponse | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        if self._token is None and not _is_loopback_host(host):
            return _build_rejection(HTTPStatus.FORBIDDEN, "Without a token, the Host header must name loopback.")
        if "origin" in headers and headers["origin"].lower() not in (f"http://{host}", f"https://{host}"):
            return _build_rejection(HTTPStatus.FORBIDDEN, "The Origin header names another site.")
        authorization = headers.get("authorization", "")
        is_authorized = self._token is None or secrets.compare_digest(_parse_token(authorization), self._token.encode())
        scope.setdefault("state", {})["is_authorized"] = is_authorized
        path = scope["path"]
        is_documentation = path in _DOCUMENTATION_PATHS or path.startswith(f"{STATIC_PATH}/")
        if is_authorized or is_documentation or (path == "/health" and not authorization):
            return None
        if path == "/webhook" and not self._has_reported_webhook:  # Label Studio does not show a webhook's failure
            self._has_reported_webhook = True
            log.warning(
                "A webhook without the token was rejected. In Label Studio's Settings > Webhooks, "
                "add the header Authorization: Bearer TOKEN."
            )
        message = "Send the server's token as `Authorization: Bearer TOKEN`, or as the password of basic auth."
        return _build_rejection(HTTPStatus.UNAUTHORIZED, message, {"WWW-Authenticate": "Bearer"})


def _is_loopback_host(host_header: str) -> bool:
    with suppress(ValueError):
        name = urlsplit(f"//{host_header}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    return False


def _parse_token(authorization: str) -> bytes:
    """Label Studio calls an ML backend with basic auth, whose user name is ignored here."""
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(credentials).partition(b":")[2]
    return credentials.strip().encode("latin-1") if scheme.lower() == "bearer" else b""


def _build_rejection(status: HTTPStatus, message: str, headers: dict[str, str] | None = None) -> JSONResponse:
    return JSONResponse({"detail": message}, status, headers)
