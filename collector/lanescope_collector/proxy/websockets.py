"""Relays a WebSocket's messages both ways, unread."""

import asyncio

import aiohttp
from aiohttp import web

Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


async def tunnel(request: web.BaseRequest, upstream: aiohttp.ClientWebSocketResponse) -> web.StreamResponse:
    protocols = [upstream.protocol] if upstream.protocol else []
    client = web.WebSocketResponse(protocols=protocols, max_msg_size=0)
    await client.prepare(request)
    await asyncio.gather(_pass_on(client, upstream), _pass_on(upstream, client))
    return client


async def _pass_on(source: Socket, target: Socket) -> None:
    while True:
        message = await source.receive()
        if message.type == aiohttp.WSMsgType.TEXT:
            await target.send_str(message.data)
        elif message.type == aiohttp.WSMsgType.BINARY:
            await target.send_bytes(message.data)
        elif message.type == aiohttp.WSMsgType.CLOSE:
            code = message.data or aiohttp.WSCloseCode.OK
            reason = message.extra or ""
            await target.close(code=code, message=reason.encode())
            return
        else:
            await target.close(code=aiohttp.WSCloseCode.GOING_AWAY)
            return
