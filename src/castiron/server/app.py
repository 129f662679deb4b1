"""The routes."""

import time
from collections.abc import AsyncIterator
from contextlib import ExitStack
from typing import Annotated

from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from castiron.server.access import Access, Gate
from castiron.server.bodies import ChatBody, TextBody
from castiron.server.errors import ApiError
from castiron.server.replies import ChatReply, Json, TextReply
from castiron.server.service import Service

_ROUTES = "POST /v1/chat/completions and /v1/completions, and GET /v1/models and /health"


async def _until_the_response_ends() -> AsyncIterator[ExitStack]:
    with ExitStack() as held:
        yield held


_Held = Annotated[ExitStack, Depends(_until_the_response_ends)]


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}. This server has {_ROUTES}.")
    return (error if isinstance(error, ApiError) else ApiError(500, "The server's log has the cause.")).response()


def create_app(service: Service, access: Access) -> FastAPI:
    app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys((ApiError, HTTPException, Exception), _refuse))
    app.add_middleware(Gate, access)
    if access.allow_origins:
        app.add_middleware(CORSMiddleware, access.allow_origins, allow_methods=["*"], allow_headers=["*"])
    card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "castiron"}
    card["max_model_len"] = service.model.context

    @app.post("/v1/chat/completions")
    async def chat(request: Request, held: _Held) -> Response:
        return await service.answer(request, held, ChatBody, ChatReply)

    @app.post("/v1/completions")
    async def complete(request: Request, held: _Held) -> Response:
        return await service.answer(request, held, TextBody, TextReply)

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        if name != service.name:
            raise ApiError(404, f"This server's model is {service.name!r}.", "model", "model_not_found")
        return card

    @app.get("/health")
    async def health() -> Json:
        return service.health()

    return app
