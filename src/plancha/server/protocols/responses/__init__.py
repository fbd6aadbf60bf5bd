"""OpenAI's /v1/responses."""

from plancha.server.protocols.responses.reply import ResponsesReply
from plancha.server.protocols.responses.request import ResponsesBody, count_tokens, required

__all__ = ["ResponsesBody", "ResponsesReply", "count_tokens", "required"]
