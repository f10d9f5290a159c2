"""The dashboard's login: HTTP Basic, then a cookie, since some browsers send no password on a WebSocket."""

import asyncio
import base64
import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lanescope_collector.server.access import Access, refuse, same_secret

COOKIE = "lanescope_session"
GUESS_SECONDS = 0.2


class Login:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._password = access.password
        self._session = secrets.token_urlsafe(32)
        self._cookie = f"{COOKIE}={self._session}; Path=/; HttpOnly; SameSite=Strict" + "; Secure" * bool(
            access.certificate
        )
        self._guessing = asyncio.Lock()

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
        await refuse(
            scope, receive, send, PlainTextResponse("Sign in with any name and the password.", 401, challenge)
        )

    async def _knows_password(self, header: str | None) -> bool:
        if not header:
            return False
        try:
            given = base64.b64decode(header.partition(" ")[2]).decode().partition(":")[2]
        except ValueError:
            given = ""
        async with self._guessing:  # One guess at a time, and a wrong one is slow.
            if not (correct := same_secret(given, self._password or "")):
                await asyncio.sleep(GUESS_SECONDS)
        return correct
