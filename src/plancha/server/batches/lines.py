"""Reading a batch file, in which a bad line spoils only itself."""

import hashlib
import io
import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import webencodings
from starlette.exceptions import HTTPException

from plancha.errors import PlanchaError, RequestError, brief, first_line
from plancha.progress import format_bytes
from plancha.server.bodies import MAX_BODY_BYTES, parse_json
from plancha.server.errors import Json

ENDPOINTS = (
    *("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses"),
    *("/classify", "/pooling", "/rerank", "/score", "/v1/rerank", "/v1/score", "/v2/rerank"),
)
# In the order in which they come in a prompt.
_PROMPT_FIELDS = ("model", "tools", "instructions", "messages", "prompt", "input", "query")


@dataclass(frozen=True, slots=True)
class Line:
    number: int
    content: bytes
    custom_id: str | None
    problem: str | None

    def request(self) -> tuple[str, Json]:
        """Its path and its body."""
        if self.problem:
            raise RequestError(f"line {self.number}: {self.problem}")
        values = parse_json(self.content)
        return values["url"], values["body"]


@dataclass(frozen=True)
class BatchFile:
    digest: str
    lines: list[Line]  # sorted so that those whose prompts begin alike are neighbours

    @classmethod
    def read(
        cls, path: Path, endpoints: Collection[str] = ENDPOINTS, most: int | None = None
    ) -> "BatchFile":
        try:
            content = path.read_bytes()
            # Bytes that are no UTF-8 pass through here, and their own line is then refused.
            text, _ = webencodings.decode(content, "utf-8", errors="surrogateescape")
        except (OSError, UnicodeError) as error:
            raise PlanchaError(f"cannot read the batch: {first_line(error)}") from error
        if text.lstrip().startswith("["):
            raise PlanchaError("the batch is a JSON array, but must have one request on each line")
        found, ids = [], set[str]()
        for number, row in enumerate(io.StringIO(text, newline=None), 1):
            if row.strip():
                found.append(_line(number, row.encode(errors="surrogateescape"), endpoints, ids))
            if most and len(found) > most:
                raise PlanchaError(f"the batch has more than {most} requests, which is the limit")
        if not found:
            raise PlanchaError("the batch has no requests")
        found.sort(key=lambda each: each[0])
        return cls(hashlib.sha256(content).hexdigest(), [line for _, line in found])


def _line(
    number: int, content: bytes, endpoints: Collection[str], ids: set[str]
) -> tuple[str, Line]:
    """With the key by which it is sorted."""
    if len(content) > MAX_BODY_BYTES:
        return "", Line(number, b"", None, f"it is over {format_bytes(MAX_BODY_BYTES)}")
    try:
        values = parse_json(content)
    except HTTPException as error:
        return "", Line(number, b"", None, error.detail.replace("the body", "it"))
    name, url, body = map(values.get, ("custom_id", "url", "body"))
    if not isinstance(name, str):
        return "", Line(number, b"", None, "it needs a custom_id that is text")
    if name in ids:
        problem = "an earlier line has the same custom_id"
    elif str(values.get("method", "POST")).upper() != "POST":
        problem = "its method must be POST"
    elif not isinstance(url, str) or url not in endpoints:
        problem = f"its url must be {' or '.join(endpoints)}, not {brief(url)}"
    elif not isinstance(body, dict):
        problem = "it needs a body that is an object"
    elif body.get("stream"):
        problem = "a batch cannot be streamed"
    else:
        ids.add(name)
        key = json.dumps([body.get(field) for field in _PROMPT_FIELDS], sort_keys=True)
        return key, Line(number, content, name, None)
    return "", Line(number, b"", name, problem)
