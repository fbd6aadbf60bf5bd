"""OpenAI's /v1/responses."""

from plancha.server.protocols.responses.reply import ResponsesReply
from plancha.server.protocols.responses.request import ResponsesBody, count_tokens, store_of

__all__ = ["ResponsesBody", "ResponsesReply", "count_tokens", "store_of"]
