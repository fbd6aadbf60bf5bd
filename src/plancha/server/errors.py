"""Failures, in the shapes that each API's clients expect."""

from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from plancha.errors import (
    MissingError,
    ModelError,
    PlanchaError,
    PromptTooLongError,
    RequestError,
    first_line,
)

Json = dict[str, Any]


class NotFoundError(RequestError):
    pass


class UnavailableError(PlanchaError):
    """The request is sound, and may succeed later or elsewhere."""


class ToolServerError(PlanchaError):
    """An MCP server has failed. Clients do not retry its status, so no call is made twice."""


class RateLimitError(PlanchaError):
    """A key is over a limit of its own."""

    def __init__(self, message: str, seconds: int | None) -> None:
        """With no seconds, the request could never fit."""
        super().__init__(message)
        self.seconds = seconds
        # The official clients heed the second.
        self.headers = {
            "retry-after": str(seconds or 60),
            "x-should-retry": str(bool(seconds)).lower(),
        }


def openai_error(error: Exception) -> tuple[int, Json]:
    code, kind, message, param = 500, "InternalServerError", first_line(error), None
    match error:
        case NotFoundError() | MissingError():
            code, kind, param = 404, "NotFoundError", getattr(error, "param", None)
        case RequestError() | ModelError():
            code, kind, param = 400, "BadRequestError", getattr(error, "param", None)
        case RateLimitError():
            code, kind = 429, "RateLimitError"
        case ToolServerError():
            code, kind = 424, "FailedDependencyError"
        case UnavailableError():
            code, kind = 503, "ServiceUnavailableError"
        case ValidationError():
            problem = error.errors(include_url=False, include_input=False)[0]
            param = str(problem["loc"][0]) if problem["loc"] else None
            place = ".".join(map(str, problem["loc"]))[:80] or "body"
            code, kind, message = 400, "Bad Request", f"{place}: {problem['msg']}"
        case HTTPException():
            code, message = error.status_code, error.detail
            kinds = {401: "AuthenticationError", 403: "PermissionDeniedError", 404: "NotFoundError"}
            kind = kinds.get(code, "Bad Request")
        case ClientDisconnect():
            code, kind = 499, "Client Closed Request"
    return code, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def responses_error(error: Exception) -> tuple[int, Json]:
    code, body = openai_error(error)
    if isinstance(error, PromptTooLongError):  # Codex reads this to know that it must trim
        body["error"]["code"] = "context_length_exceeded"
    return code, body


def anthropic_error(error: Exception) -> tuple[int, Json]:
    code, body = openai_error(error)
    kinds = {
        401: "authentication_error",
        403: "permission_error",
        404: "not_found_error",
        413: "request_too_large",
        429: "rate_limit_error",
        500: "api_error",
        503: "overloaded_error",
    }
    kind = kinds.get(code, "invalid_request_error")
    message = body["error"]["message"]
    if isinstance(error, PromptTooLongError):  # Claude Code reads this to decide what to compact
        message = f"prompt is too long: {error.length} tokens > {error.most} maximum. {message}"
    return code, {"type": "error", "error": {"type": kind, "message": message}}


def tgi_error(error: Exception) -> tuple[int, Json]:
    code, body = openai_error(error)
    kinds = {
        400: (422, "validation"),
        401: (401, "unauthorized"),
        403: (403, "forbidden"),
        429: (429, "overloaded"),
        500: (500, "generation"),
        503: (429, "overloaded"),
    }
    code, kind = kinds.get(code, (code, "validation"))
    return code, {"error": body["error"]["message"], "error_type": kind}


def ollama_error(error: Exception) -> tuple[int, Json]:
    code, body = openai_error(error)
    return code, {"error": body["error"]["message"]}
