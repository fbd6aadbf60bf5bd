"""A client for OpenAI-compatible servers, light enough not to disturb what it measures."""

import io
import ipaddress
import json
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any, BinaryIO, cast
from urllib.parse import unquote
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3.exceptions import HTTPError, InvalidHeader, LocationParseError
from urllib3.util import Retry, Url

from plancha.errors import PlanchaError, brief, first_line

Json = dict[str, Any]

_TIMEOUT_SECONDS = 1800
_MAX_REPLY_BYTES = 16 << 20
_MAX_DOWNLOAD_BYTES = 1 << 30
_PASSING_STATUSES = {408, 429, *range(500, 600)}


class _LenientRetry(Retry):
    def parse_retry_after(self, retry_after: str) -> float:
        """Some servers send a fraction, which HTTP does not allow and urllib3 fails on."""
        with suppress(InvalidHeader):
            return super().parse_retry_after(retry_after)
        with suppress(ValueError):
            return max(0, min(float(retry_after), self.retry_after_max))
        return 0


_RETRIES = _LenientRetry(
    total=4,
    allowed_methods=None,
    status_forcelist=_PASSING_STATUSES,
    raise_on_status=False,
    backoff_factor=1,
    backoff_jitter=1,
    retry_after_max=120,
)


class EndpointError(PlanchaError):
    def __init__(self, message: str, *, may_pass: bool) -> None:
        super().__init__(message)
        self.may_pass = may_pass  # whether the same call could work later


class Server:
    def __init__(self, url: str, api_key: str | None = None, prefix: str = "/v1") -> None:
        self.url = url
        parts = _parse(url, brief(url))
        if parts.auth:
            raise PlanchaError("give a key with --api-key, and not in the URL")
        root = (parts.path or "").rstrip("/").removesuffix("/v1") + prefix
        self._prefix = parts._replace(path=root, query=None, fragment=None).url
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            if not api_key.isprintable():  # the library's own complaint would quote the key
                raise PlanchaError("the API key has a line break or a control character in it")
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._connect: Callable[[], urllib3.PoolManager] = urllib3.PoolManager
        if proxy := _proxy_for(parts):
            login = urllib3.make_headers(proxy_basic_auth=proxy.auth and unquote(proxy.auth))
            address = proxy._replace(auth=None).url
            self._connect = partial(urllib3.ProxyManager, address, proxy_headers=login)

    def get(self, path: str) -> Any:
        with self._request(path) as response:
            return json.loads(response.read(_MAX_REPLY_BYTES))

    @contextmanager
    def _request(
        self, path: str, body: Json | None = None, retries: Retry | None = None
    ) -> Iterator[BinaryIO]:
        """A response, on a new connection, since an idle one holds a thread in some servers."""
        try:
            response = self._connect().request(
                "GET" if body is None else "POST",
                self._prefix + path,
                body=None if body is None else json.dumps(body).encode(),
                headers=self._headers,
                timeout=_TIMEOUT_SECONDS,
                retries=retries or False,
                redirect=False,  # so that keys and prompts go only to the server that was named
                preload_content=False,
            )
            # Or a text wrapper would fail at its end.
            cast(urllib3.HTTPResponse, response).auto_close = False
            with closing(response):
                if response.status != 200:
                    text = response.read(300).decode(errors="replace")
                    if target := response.get_redirect_location():
                        text = f"it has moved to {target}"
                    raise EndpointError(
                        f"{self.url} answered {response.status}: {brief(text, 300)}",
                        may_pass=response.status in _PASSING_STATUSES,
                    )
                yield cast(BinaryIO, response)
        except (HTTPError, OSError, ValueError, RecursionError) as error:
            cause: BaseException = error
            while isinstance(cause, HTTPError) and cause.__cause__:
                cause = cause.__cause__
            raise EndpointError(
                f"cannot use {self.url}: {first_line(cause)}", may_pass=True
            ) from error


class Endpoint(Server):
    """One of a server's models. Unless it is named, it is the first that can generate."""

    def __init__(self, url: str, api_key: str | None = None, model: str | None = None) -> None:
        super().__init__(url, api_key)
        self.model, self.context = self._find_model(model)

    def post(self, path: str, body: Json, *, retry: bool = False) -> Any:
        """Post JSON. With `retry`, a busy or failing server is tried up to four more times."""
        retries = _RETRIES if retry else None
        with self._request(path, body | {"model": self.model}, retries) as response:
            return json.loads(response.read(_MAX_REPLY_BYTES))

    def download(self, path: str) -> bytes:
        with self._request(path) as response:
            return response.read(_MAX_DOWNLOAD_BYTES)

    def stream(self, path: str, body: Json) -> Iterator[Json]:
        with self._request(path, body | {"model": self.model, "stream": True}) as response:
            # Unlike the response's own lines, these come as soon as they arrive.
            lines = io.TextIOWrapper(response, "utf-8", "replace", newline="\n")
            while line := lines.readline(_MAX_REPLY_BYTES):
                if line.startswith("data:") and (data := line[5:].strip()).startswith("{"):
                    if "error" in (event := json.loads(data)):
                        raise PlanchaError(f"{self.url} failed: {brief(event['error'], 200)}")
                    yield event

    def _find_model(self, wanted: str | None) -> tuple[str, int | None]:
        match self.get("/models"):
            case {"data": [*cards]}:
                sound = [card for card in cards if isinstance(card, dict) and "id" in card]
                for card in sorted(sound, key=lambda card: card.get("can_generate") is False):
                    if wanted in (None, card["id"]):
                        context = card.get("max_model_len")
                        return card["id"], context if isinstance(context, int) else None
        if not wanted:
            raise PlanchaError(f"{self.url} lists no model; name one")
        return wanted, None


def _parse(url: str, name: str) -> Url:
    with suppress(LocationParseError):
        parts = urllib3.util.parse_url(url if "://" in url else f"http://{url}")
        if parts.scheme in ("http", "https") and parts.host:
            return parts
    raise PlanchaError(f"{name} is not an HTTP URL")


def _proxy_for(server: Url) -> Url | None:
    """The proxy that the environment names for a server. Loopback never has one."""
    host = str(server.host).strip("[]")
    try:
        address = ipaddress.ip_address(host)
        is_local = address.is_loopback or address.is_unspecified
    except ValueError:
        is_local = f".{host}".endswith(".localhost")
    if is_local or not (proxy := getproxies().get(str(server.scheme))):
        return None
    return None if proxy_bypass(server.netloc or host) else _parse(proxy, f"{server.scheme}_proxy")
