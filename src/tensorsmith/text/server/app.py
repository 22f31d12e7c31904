"""The endpoints."""

from __future__ import annotations

import asyncio
import json
import socket
import time
from collections.abc import AsyncIterator
from functools import partial

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tensorsmith.common.errors import ContextError, Error
from tensorsmith.text.model import Model
from tensorsmith.text.reply import Reply
from tensorsmith.text.server import protocol
from tensorsmith.text.server.access import admit, read_body
from tensorsmith.text.server.batcher import Batcher, Pieces
from tensorsmith.text.server.protocol import Answer, Json, Refusal


class Server(uvicorn.Server):
    """Generates for `parallel` requests at a time, while `queue` more may wait."""

    def __init__(self, model: Model, key: str | None, parallel: int, queue: int) -> None:
        model.generate([0])  # This loads the tokenizer, or says why there is none.
        self._batcher = Batcher(parallel, queue, kept_tokens=model.context)
        app = _app(model, key, self._batcher)
        super().__init__(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._batcher.abandon()
        await super().shutdown(sockets)


def _app(model: Model, key: str | None, batcher: Batcher) -> FastAPI:
    async def guard(http: Request) -> None:
        admit(http, key)

    app = FastAPI(openapi_url=None, dependencies=[Depends(guard)])
    for kind in (Refusal, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _refuse)
    card = {"id": model.name, "object": "model", "created": int(time.time()), "owned_by": "local"}

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Json:
        _require_name(model, name)
        return card

    @app.post("/v1/completions")
    async def complete(http: Request) -> Response:
        return await respond(http, protocol.CompletionRequest)

    @app.post("/v1/chat/completions")
    async def chat(http: Request) -> Response:
        return await respond(http, protocol.ChatRequest)

    async def respond(http: Request, kind: type[protocol.Request]) -> Response:
        request = kind.parse(await read_body(http))
        _require_name(model, request.model)
        reply = await asyncio.to_thread(_prepare, model, request)
        pieces = batcher.start(reply, partial(_until_gone, http))
        answer = Answer(request, reply, model.name)
        if request.stream:
            return StreamingResponse(_events(answer, pieces), media_type="text/event-stream")
        return JSONResponse(answer.whole("".join([piece async for piece in pieces])))

    return app


def _require_name(model: Model, name: str | None) -> None:
    if name not in (None, model.name):
        message = f"there is no model {name!r}; this server has {model.name!r}"
        raise Refusal(404, message, param="model", code="model_not_found")


def _prepare(model: Model, request: protocol.Request) -> Reply:
    try:
        reply = model.generate(request.source(), **request.options())
    except Error as error:
        code = "context_length_exceeded" if isinstance(error, ContextError) else None
        raise Refusal(400, str(error), code=code) from None
    room = model.context - len(reply.prompt)
    if request.max_tokens and request.max_tokens > room:
        message = (
            f"the prompt's {len(reply.prompt)} tokens and {request.max_tokens} new ones "
            f"do not fit in the context of {model.context}"
        )
        raise Refusal(400, message, param="max_tokens", code="context_length_exceeded")
    reply._ending.max_tokens = min(room, request.max_tokens or request.usual_tokens or room)
    return reply


async def _until_gone(http: Request) -> None:
    while (await http.receive())["type"] != "http.disconnect":
        pass


async def _events(answer: Answer, pieces: Pieces) -> AsyncIterator[str]:
    try:
        async for piece in pieces:
            yield f"data: {json.dumps(answer.chunk(piece))}\n\n"
        last = answer.last_chunks()
    except Refusal as refusal:
        last = [refusal.body]
    for data in (*map(json.dumps, last), "[DONE]"):
        yield f"data: {data}\n\n"


async def _refuse(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{error.detail}: {http.method} {http.url.path}")
    elif not isinstance(error, Refusal):
        error = Refusal(400, "the client left")
    return JSONResponse(error.body, error.status)
