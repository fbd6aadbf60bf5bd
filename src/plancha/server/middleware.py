"""What applies to every route. It is plain ASGI, as wrapped requests would not see a disconnect."""

import uuid

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from plancha.server.api_keys import ApiKeys
from plancha.server.wire import json_response

# Everything else is guarded, so a new route cannot be left open by oversight.
_OPEN = {("GET", "/"), ("GET", "/health"), ("GET", "/metrics"), ("GET", "/ping"), ("POST", "/ping")}


def route_path(scope: Scope) -> str:
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path.removeprefix(root) if path.startswith(f"{root}/") else path


class SetRootPath:
    def __init__(self, app: ASGIApp, root_path: str) -> None:
        self._app = app
        self._root_path = root_path.rstrip("/")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Set in place, as the handler of unexpected errors runs outside this and reads it too.
        scope["root_path"] = self._root_path
        await self._app(scope, receive, send)


class RequireKey:
    def __init__(self, app: ASGIApp, keys: ApiKeys) -> None:
        self._app = app
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (
            scope["type"] == "lifespan"
            or (scope.get("method"), route_path(scope)) in _OPEN
            or self._keys.admit(Headers(scope=scope))
        ):
            await self._app(scope, receive, send)
        else:
            await json_response({"error": "Unauthorized"}, 401)(scope, receive, send)


class EchoRequestId:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        name = MutableHeaders(scope=scope).setdefault("x-request-id", uuid.uuid4().hex)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["x-request-id"] = name
            await send(message)

        return await self._app(scope, receive, send_with_id)
