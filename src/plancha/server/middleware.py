"""What applies to every route. It is plain ASGI, as wrapped requests would not see a disconnect."""

import ipaddress
import socket
import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from plancha.errors import brief
from plancha.server import page
from plancha.server.accounts import Accounts
from plancha.server.bodies import is_json
from plancha.server.reporter import Reporter
from plancha.server.request_record import RequestRecord, current
from plancha.server.wire import READ, error_response

# Everything else is guarded, so a new route cannot be left open by oversight.
_OPEN = {("POST", "/ping")} | {
    (method, path)
    for method in ("GET", "HEAD")
    for path in (*page.FILES, "/health", "/metrics", "/ping")
}
_PROBES = {*page.FILES, "/health", "/health_generate", "/load", "/metrics"}
# They change the server for everyone, or tell of everyone's traffic.
_ADMIN = {
    *("/v1/load_lora_adapter", "/v1/unload_lora_adapter"),
    *("/reset_prefix_cache", "/v1/kv/calibration"),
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


class RecordRequests:
    def __init__(self, app: ASGIApp, reporter: Reporter, paths: Collection[str]) -> None:
        self._app = app
        self._reporter = reporter
        self._paths = paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        method, path, headers = scope["method"], route_path(scope), Headers(scope=scope)
        record = RequestRecord(method, path, headers).begin()
        record.id = headers.get("x-request-id") or record.id

        async def note(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                if limits := record.account.headers():
                    MutableHeaders(scope=message).update(limits)
            elif not message.get("more_body"):
                record.is_complete = True
            await send(message)

        try:
            await self._app(scope, receive, note)
        except Exception as error:
            record.fail(error)
            raise
        finally:
            if path != "/ping" and not (path in _PROBES and method in READ):
                # A label that a client chose could fill the memory.
                route = path if path in self._paths else getattr(scope.get("route"), "path", "none")
                self._reporter.count_status(record, route)
                self._reporter.report(record)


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
    def __init__(self, app: ASGIApp, accounts: Accounts) -> None:
        super().__init__(app)
        self._accounts = accounts

    def check(self, method: str, path: str, headers: Headers) -> None:
        if (method, path) not in _OPEN:
            account = current().account = self._accounts.identify(headers)
            if path in _ADMIN:
                account.check_admin()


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
