"""The least that Litestar and aiohttp can do to relay a chat request: no key, no check, no log."""

import sys
from contextlib import asynccontextmanager

import aiohttp
import uvicorn
from litestar import Litestar, Request, Response, post
from litestar.response import Stream


@post("/v1/chat/completions", status_code=200)
async def relay(request: Request) -> Response:
    state = request.app.state
    reply = await state.http.post(state.url, data=await request.body(), headers={"content-type": "application/json"})
    if reply.content_type == "text/event-stream":
        return Stream(reply.content.iter_any(), media_type=reply.content_type)
    return Response(await reply.read(), status_code=reply.status, media_type=reply.content_type)


@asynccontextmanager
async def connect(app):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as app.state.http:
        app.state.url = f"{sys.argv[2]}/chat/completions"
        yield


if __name__ == "__main__":
    app = Litestar([relay], lifespan=[connect], openapi_config=None)
    uvicorn.run(app, port=int(sys.argv[1]), log_level="error", access_log=False, proxy_headers=False, backlog=4096)
