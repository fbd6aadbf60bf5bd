"""Anthropic's /v1/messages."""

from plancha.server.protocols.anthropic.reply import MessagesReply
from plancha.server.protocols.anthropic.request import CountBody, MessagesBody, count_tokens

__all__ = ["CountBody", "MessagesBody", "MessagesReply", "count_tokens"]
