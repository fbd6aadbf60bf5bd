"""What applies to every route. It is plain ASGI, as wrapped requests would not see a disconnect."""

import ipaddress
import socket
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from plancha.errors import brief
from plancha.server import page
from plancha.server.api_keys import ApiKeys
from plancha.server.bodies import is_json
from plancha.server.wire import error_response

# Everything else is guarded, so a new route cannot be left open by oversight.
_OPEN = {("POST", "/ping")} | {
    (method, path)
    for method in ("GET", "HEAD")
    for path in (*page.FILES, "/health", "/metrics", "/ping")
}
# Nobody can register these. The last two are how containers reach their host's loopback.
_LOCAL_NAMES = {"localhost", "host.docker.internal", "host.containers.internal"}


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


class Guard(ABC):
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    @abstractmethod
    def check(self, method: str, path: str, headers: Headers) -> None:
        """Raise an HTTPException to refuse the request."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["type"] != "lifespan":
                self.check(scope.get("method", ""), route_path(scope), Headers(scope=scope))
        except HTTPException as error:
            await error_response(route_path(scope), error)(scope, receive, send)
        else:
            await self._app(scope, receive, send)


class RequireKey(Guard):
    def __init__(self, app: ASGIApp, keys: ApiKeys) -> None:
        super().__init__(app)
        self._keys = keys

    def check(self, method: str, path: str, headers: Headers) -> None:
        if (method, path) not in _OPEN and not self._keys.admit(headers):
            message = "Unauthorized: the API key is missing or wrong"
            raise HTTPException(401, message, {"www-authenticate": "Bearer"})


class RequireHost(Guard):
    """A page can reach loopback by pointing its own name there, but must then send that name."""

    def __init__(self, app: ASGIApp, names: Sequence[str]) -> None:
        super().__init__(app)
        self._names = _LOCAL_NAMES | {_host_name(each) for each in (socket.gethostname(), *names)}

    def check(self, method: str, path: str, headers: Headers) -> None:
        name = _host_name(headers.get("host") or "localhost")
        if not (name in self._names or name.endswith(".localhost") or _is_address(name)):
            raise HTTPException(
                403, f"this server does not answer to {brief(name)}; --allowed-hosts adds names"
            )


class RefuseOtherSites(Guard):
    """A browser asks first only before it sends JSON, so this is for the routes with no body."""

    def __init__(self, app: ASGIApp, origins: Sequence[str]) -> None:
        super().__init__(app)
        self._origins = origins

    def check(self, method: str, path: str, headers: Headers) -> None:
        kind, origin = headers.get("content-type", ""), headers.get("origin")
        if method != "POST" or is_json(kind) or (method, path) in _OPEN:
            return
        if kind.lower().startswith("text/plain"):
            raise HTTPException(400, "the content type must be application/json")
        if origin and not {origin, "*"} & {*self._origins}:
            raise HTTPException(403, f"{brief(origin)} is not among --allowed-origins")


def _host_name(host: str) -> str:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name.lower().removesuffix(".")


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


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
