"""Access control: the tokens, and the hosts and origins that a browser may use."""

import hmac
import html
import ipaddress
import secrets
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import parse_qs, urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection, Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from taillens.base.config import ROLE_HEADER, Role, Server
from taillens.server.permissions import Permissions
from taillens_collectors.receivers.exports import Reason, RefusedError, Telemetry
from taillens_collectors.receivers.otlp_http import JSON, PROTOBUF, refusal_response

COOKIE = "taillens_session"
LOGIN_PATH, LOGOUT_PATH = "/login", "/logout"

_COOKIE_AGE_S = 30 * 86400
_MAX_FORM_BYTES = 16_384
_NO_TOKEN = "This server needs its token: send the header 'Authorization: Bearer TOKEN'."
_WHY_REFUSED = {
    None: _NO_TOKEN,
    Role.READ: "This token can only read, through the pages, /api/v1/ and /metrics; use another.",
    Role.SEND: "This token can only send telemetry and deploy markers; use another.",
}
_EXPORT_PATHS = [f"/v1/{each}" for each in Telemetry]
_WRONG_PATH = "Nothing takes exports at that path; send spans to /v1/traces, and metrics to /v1/metrics."
_WRONG_PROTOCOL = "gRPC came to an HTTP port; send it to the gRPC port, or set the protocol to http/protobuf."
_ENTER_TOKEN = "Enter this server's token."
_LOGIN_PAGE = """<!doctype html><meta charset="utf-8"><title>taillens</title>
<meta name="color-scheme" content="light dark"><meta name="viewport" content="width=device-width">
<form method="post" action="{action}" style="font: 16px system-ui; max-width: 22em; margin: 20vh auto">
<h1>taillens</h1><p><label for="token">{prompt}</label></p>
<input type="hidden" name="next" value="{target}">
<input id="token" name="token" type="password" autofocus required style="font: inherit">
<button style="font: inherit">Sign in</button></form>"""


class AccessPolicy:
    """The rules that every transport applies."""

    def __init__(self, settings: Server, tokens: Mapping[Role, str]) -> None:
        self.local_key = secrets.token_urlsafe(32)
        self.is_open = not tokens
        self._tokens = tokens
        self._public = urlsplit((settings.public_url or "").lower())
        names = (
            "localhost",
            socket.gethostname(),
            settings.host,
            self._public.hostname,
            *settings.allowed_hosts,
        )
        self._hosts = {name.lower().rstrip(".") for name in names if name}

    def authorize_export(self, header: str) -> None:
        if (role := self.role_of(header)) not in (Role.FULL, Role.SEND):
            raise RefusedError(Reason.UNAUTHORIZED, _WHY_REFUSED[role])

    def role_of(self, header: str, cookie: str = "") -> Role | None:
        """The role of a valid `Authorization` header, or else that of the cookie."""
        if self.is_open:
            return Role.FULL
        scheme, _, offered = header.partition(" ")
        if scheme.lower() == "bearer" and (role := self.role_of_token(offered)):
            return role
        return next((role for role in self._tokens if _same(cookie, self.session(role))), None)

    def role_of_token(self, offered: str) -> Role | None:
        known = [*self._tokens.items(), (Role.FULL, self.local_key)]
        return next((role for role, secret in known if _same(offered.strip(), secret)), None)

    def session(self, role: Role) -> str:
        """The cookie's value: good across restarts until the token changes, and not the token itself."""
        return hmac.new(self._tokens[role].encode(), b"dashboard session", "sha256").hexdigest()

    def knows_host(self, header: str) -> bool:
        """An address is always fine: only a name can be rebound to this server by a foreign page."""
        try:
            name = urlsplit(f"//{header}").hostname or ""
        except ValueError:
            return False
        with suppress(ValueError):
            return ipaddress.ip_address(name) is not None
        return name.rstrip(".") in self._hosts

    def knows_origin(self, origin: str, host: str) -> bool:
        own = [f"http://{host}", f"https://{host}", f"{self._public.scheme}://{self._public.netloc}"]
        return origin.lower() in map(str.lower, own)

    def is_https(self, scheme: str) -> bool:
        return "https" in (scheme, self._public.scheme)


@dataclass(frozen=True)
class AuthMiddleware:
    """ASGI middleware in front of everything: pages, websocket, health, metrics and OTLP."""

    app: ASGIApp
    policy: AccessPolicy
    permissions: Permissions
    on_refused: Callable[[RefusedError], None]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        connection = HTTPConnection(scope)
        foreign = self._why_foreign(connection)
        role = self.policy.role_of(
            connection.headers.get("authorization", ""), connection.cookies.get(COOKIE, "")
        )
        method, path = scope.get("method", "WEBSOCKET"), scope["path"]
        if (misdirected := _why_misdirected(connection, method, role)) is not None:
            self.on_refused(RefusedError(Reason.UNSUPPORTED, misdirected))
            return await PlainTextResponse(misdirected, 404)(scope, receive, send)
        is_own = path in (LOGIN_PATH, LOGOUT_PATH)
        if foreign is None and not is_own and self.permissions.allows(role, method, path):
            MutableHeaders(scope=scope)[ROLE_HEADER] = role or ""
            return await self.app(scope, receive, send)
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close", "code": 1008})
        response = await self._refuse(Request(scope, receive), foreign, role)
        return await response(scope, receive, send)

    def _why_foreign(self, connection: HTTPConnection) -> str | None:
        host, origin = connection.headers.get("host", ""), connection.headers.get("origin")
        if not self.policy.knows_host(host):
            return "This server does not go by that host name; add it to server.allowed_hosts."
        if origin is not None and not self.policy.knows_origin(origin, host):
            return "This server takes no requests from other sites; behind a proxy, set server.public_url."
        return None

    async def _refuse(self, request: Request, foreign: str | None, role: Role | None) -> Response:
        path = request.scope["path"]
        is_export = path.startswith("/v1/")
        refusal = RefusedError(Reason.UNAUTHORIZED, foreign or _WHY_REFUSED.get(role, _NO_TOKEN))
        if is_export:
            self.on_refused(refusal)
        if foreign is not None:
            return PlainTextResponse(foreign, 403)
        if path == LOGIN_PATH:
            return await self._log_in(request)
        if path == LOGOUT_PATH:
            response: Response = RedirectResponse(LOGIN_PATH, 303)
            response.delete_cookie(COOKIE)
            return response
        if is_export:
            response = refusal_response(request, refusal)
        elif role is not None:
            return PlainTextResponse(
                _WHY_REFUSED[role], 403, {"WWW-Authenticate": 'Bearer error="insufficient_scope"'}
            )
        elif "text/html" in request.headers.get("accept", ""):
            response = _login_page(_ENTER_TOKEN, f"{path}?{request.url.query}".rstrip("?"))
        else:
            response = PlainTextResponse(_NO_TOKEN, 401)
        response.headers["WWW-Authenticate"] = "Bearer"
        return response

    async def _log_in(self, request: Request) -> Response:
        if self.policy.is_open:
            return RedirectResponse("/", 303)
        if request.method != "POST":  # also for a reader who wants full access
            return _login_page(_ENTER_TOKEN, "/", 200)
        body = b""
        async for chunk in request.stream():
            body += chunk
            if len(body) > _MAX_FORM_BYTES:
                return PlainTextResponse("That is too long for a token.", 413)
        form = {name: values[0] for name, values in parse_qs(body.decode(errors="replace")).items()}
        target = "/" + form.get("next", "").lstrip("/\\")  # a path on this server, whatever was sent
        role = self.policy.role_of_token(form.get("token", ""))
        if role is None:
            return _login_page("That is not this server's token. Try again.", target)
        if role is Role.SEND:
            return _login_page(_WHY_REFUSED[role], target, 403)
        response = RedirectResponse(target, 303)
        secure = self.policy.is_https(request.scope["scheme"])
        # Lax, so that a link in an alert opens the page; the origin check covers the rest.
        response.set_cookie(COOKIE, self.policy.session(role), _COOKIE_AGE_S, httponly=True, secure=secure)
        return response


def _why_misdirected(connection: HTTPConnection, method: str, role: Role | None) -> str | None:
    """Why an export cannot arrive. A wrong path is explained only to a sender with a valid token."""
    if method == "PRI":  # how HTTP/2 opens a connection
        return _WRONG_PROTOCOL
    path, media_type = connection.scope["path"], connection.headers.get("content-type", "")
    if method != "POST" or path in _EXPORT_PATHS or role not in (Role.FULL, Role.SEND):
        return None
    is_otlp = media_type.startswith(PROTOBUF) or (path == "/" and media_type.startswith(JSON))
    return _WRONG_PATH if is_otlp or path.startswith("/v1/") or "/v1/traces" in path else None


def _login_page(prompt: str, target: str, status: int = 401) -> Response:
    return HTMLResponse(
        _LOGIN_PAGE.format(action=LOGIN_PATH, prompt=prompt, target=html.escape(target)), status
    )


def _same(offered: str, secret: str) -> bool:
    return hmac.compare_digest(offered.encode(errors="replace"), secret.encode())
