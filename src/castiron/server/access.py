"""Who may call the server."""

import contextlib
import hmac
import ipaddress
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from castiron.errors import CastironError, require_integer
from castiron.server.errors import ApiError

STALL_SECONDS = 60


def _without_port(host: str) -> str:
    return re.sub(r":\d*$", "", host).strip("[]").lower()


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


@dataclass(frozen=True)
class Access:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    allow_hosts: Sequence[str] = ()
    allow_origins: Sequence[str] = ()

    def __post_init__(self) -> None:
        require_integer("--port", self.port, 0, 65535)
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise CastironError("--api-key must be one or more visible ASCII characters, with no spaces.")
        if not self.api_key and not _is_loopback(self.host):
            raise CastironError(f"Other machines could reach {self.host!r}. Give --api-key, or leave --host out.")
        for origin in self.allow_origins:
            if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
                raise CastironError(f"--allow-origin takes an origin such as http://localhost:3000, not {origin!r}.")

    def listen(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            listener = socket.create_server((self.host, self.port), family=family)
        except OSError as error:
            raise CastironError(f"Cannot listen: {error.strerror}. Choose another --host or --port.") from error
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit these options.
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # Or a client that stops reading would hold its places for ever.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * STALL_SECONDS)
        return listener

    def refusal(self, path: str, headers: Headers) -> ApiError | None:
        # A web page can point its own name at this machine, but its browser then sends that name.
        name = _without_port(headers.get("host", ""))
        if _is_loopback(self.host) and not _is_loopback(name) and name not in map(_without_port, self.allow_hosts):
            return ApiError(403, "This Host is not the server's own. To accept it, start with --allow-host.")
        from_page = "origin" in headers or headers.get("sec-fetch-site", "none") != "none"
        if from_page and headers.get("origin") not in self.allow_origins:
            return ApiError(403, "Web pages may not call this server. To let one, start with --allow-origin.")
        if self.api_key and path != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key.strip().encode(), self.api_key.encode()):
                return ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")
        return None


class Gate:
    """Middleware. It answers before any of the body is read."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._access.refusal(scope["path"], Headers(scope=scope))
        await (refusal.response() if refusal else self._app)(scope, receive, send)
