"""The chat page. It loads its own files and calls this server, and may do nothing else."""

from functools import cache, partial
from importlib import resources

from fastapi import FastAPI, Request, Response

_SCRIPTS = ("api.js", "chat.js", "history.js", "markdown.js", "pictures.js", "plots.js", "tools.js")
# By their paths: each file, and its type.
FILES = {
    "/": ("index.html", "text/html"),
    "/page/style.css": ("style.css", "text/css"),
    **{f"/page/{name}": (name, "text/javascript") for name in _SCRIPTS},
}
_HEADERS = {
    "cache-control": "no-cache",
    # With Trusted Types required and none allowed, no script can turn text into markup.
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
}


def add_page(app: FastAPI) -> None:
    async def send(name: str, kind: str, request: Request) -> Response:
        return Response(_content(name), media_type=kind, headers=_HEADERS)

    for path, (name, kind) in FILES.items():
        app.add_route(path, partial(send, name, kind), ["GET", "HEAD"])


@cache
def _content(name: str) -> bytes:
    return resources.files(__name__).joinpath(name).read_bytes()
