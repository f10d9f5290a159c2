"""The dashboard's login. HTTP Basic sets a cookie, because some browsers send no password on a WebSocket."""

import asyncio
import base64
import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lanescope_collector.server.access import Access, refuse, same_secret

COOKIE = "lanescope_session"
WRONG_PASSWORD_DELAY_SECONDS = 0.2


class Login:
    """This ASGI middleware admits a request that has the session cookie or the password, if one is set."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._password = access.password
        self._session = secrets.token_urlsafe(32)
        self._cookie = f"{COOKIE}={self._session}; Path=/; HttpOnly; SameSite=Strict"
        if access.certificate:
            self._cookie += "; Secure"
        self._password_lock = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._password or scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        connection = HTTPConnection(scope)
        if same_secret(connection.cookies.get(COOKIE, ""), self._session):
            return await self._app(scope, receive, send)

        async def with_cookie(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).append("Set-Cookie", self._cookie)
            await send(message)

        if await self._knows_password(connection.headers.get("authorization")):
            return await self._app(scope, receive, with_cookie)
        challenge = {"WWW-Authenticate": 'Basic realm="lanescope", charset="UTF-8"'}
        response = PlainTextResponse(
            "Sign in with any name and the password.", status_code=401, headers=challenge
        )
        await refuse(scope, receive, send, response)

    async def _knows_password(self, header: str | None) -> bool:
        if not header:
            return False
        given = _basic_password(header)
        # To slow down guessing, passwords are checked one at a time, and a wrong one delays the next.
        async with self._password_lock:
            correct = same_secret(given, self._password or "")
            if not correct:
                await asyncio.sleep(WRONG_PASSWORD_DELAY_SECONDS)
        return correct


def _basic_password(header: str) -> str:
    """Return the password in an HTTP Basic header, or an empty string if the header is malformed."""
    _scheme, _, encoded = header.partition(" ")
    try:
        credentials = base64.b64decode(encoded).decode()
    except ValueError:
        return ""
    _user, _, password = credentials.partition(":")
    return password
