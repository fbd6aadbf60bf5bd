"""The bytes behind a URL in a request, from only those places that the operator allows."""

import base64
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urljoin, urlsplit

from plancha.cooperation import checkpoint
from plancha.errors import RequestError, brief, first_line
from plancha.progress import format_bytes

MAX_BYTES = 32 << 20
_SECONDS = 10
_MAX_REDIRECTS = 5


@dataclass(frozen=True)
class MediaSources:
    hosts: Sequence[str] = ()
    folder: Path | None = None

    def read(self, url: str) -> bytes:
        try:
            match url[:8].lower().partition(":")[0]:
                case "data":
                    return _decoded(url)
                case "file":
                    return self._from_folder(url)
                case "http" | "https":
                    return self._fetch(url)
        except RequestError:
            raise
        except ValueError as error:
            raise _refusal(f"the URL {brief(url)} is malformed: {first_line(error)}") from error
        raise _refusal(f"an image's URL must begin with data:, unlike {brief(url)}")

    def _from_folder(self, url: str) -> bytes:
        if not self.folder:
            raise _refusal("a file: URL needs --allowed-local-media-path")
        parts = urlsplit(url)
        # One message serves for both, so that it tells nothing of what lies outside.
        missing = _refusal(f"{brief(url)} is not a file within --allowed-local-media-path")
        try:
            path = Path(unquote(parts.path)).resolve()
            is_within = parts.netloc in ("", "localhost") and path.is_relative_to(
                self.folder.resolve()
            )
            if not (is_within and path.is_file()):
                raise missing
            _check_size(path.stat().st_size)
            return path.read_bytes()
        except (OSError, RuntimeError) as error:
            raise missing from error

    def _fetch(self, url: str) -> bytes:
        import urllib3

        deadline = time.monotonic() + _SECONDS
        try:
            with urllib3.PoolManager(retries=False, timeout=_SECONDS) as pool:
                for _ in range(_MAX_REDIRECTS + 1):
                    # The parser that checks the host is the one that connects to it.
                    self._check_host((urllib3.util.parse_url(url).host or "").strip("[]"))
                    with pool.request("GET", url, preload_content=False, redirect=False) as reply:
                        if place := reply.get_redirect_location():
                            url = urljoin(url, place)
                            continue
                        if reply.status != 200:
                            raise _refusal(f"{brief(url)} answered with {reply.status}")
                        content = bytearray()
                        while piece := reply.read1(1 << 16, decode_content=False):
                            checkpoint()
                            content += piece
                            _check_size(len(content))
                            if time.monotonic() > deadline:
                                raise _refusal(f"{brief(url)} took more than {_SECONDS} seconds")
                        return bytes(content)
        except urllib3.exceptions.HTTPError as error:
            raise _refusal(f"cannot fetch {brief(url)}: {type(error).__name__}") from error
        raise _refusal(f"{brief(url)} redirects more than {_MAX_REDIRECTS} times")

    def _check_host(self, host: str) -> None:
        if host.lower() not in map(str.lower, self.hosts):
            raise _refusal(
                f"{brief(host)} is not among --allowed-media-domains; send the image as a data: URL"
            )


def _decoded(url: str) -> bytes:
    head, _, text = url.partition(",")
    if not head.lower().endswith(";base64"):
        raise _refusal("a data: URL must be in base64, as in data:image/png;base64,...")
    _check_size(len(text) // 4 * 3)
    # Encoders differ in their line breaks, their padding and the last two of their letters.
    return base64.b64decode(unquote(text).replace("-", "+").replace("_", "/") + "==")


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise _refusal(f"an image may have at most {format_bytes(MAX_BYTES)}")


def _refusal(message: str) -> RequestError:
    return RequestError(message, "messages")
