"""Anthropic's reply: a message of content blocks, and the events that build it."""

from collections.abc import Iterator

from plancha.server.errors import Json, anthropic_error
from plancha.server.protocols.anthropic.request import MessagesBody, Translation, fit_output
from plancha.server.protocols.prompts import prepare_chat
from plancha.server.protocols.reply import Block, BlockReply
from plancha.server.service import Service


class MessagesReply(BlockReply):
    def __init__(self, service: Service, body: MessagesBody) -> None:
        request = Translation(service, body)
        chat = fit_output(service, request.chat)
        super().__init__(service, chat, prepare_chat(service, chat, request.offered))
        self._edits = (
            {"context_management": {"applied_edits": request.edits}}
            if body.context_management
            else {}
        )

    def result(self) -> Json:
        content = [self._content(block) for block in self.blocks]
        return self._envelope() | {"content": content} | self._ending() | self._extras()

    def begin(self) -> Iterator[Json]:
        unfinished: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        yield {"type": "message_start", "message": self._envelope() | unfinished}

    def open(self, block: Block) -> Iterator[Json]:
        yield self._event("start", content_block=self._content(block))

    def grow(self, block: Block, text: str) -> Iterator[Json]:
        kind, key = {
            "content": ("text", "text"),
            "reasoning": ("thinking", "thinking"),
            "call": ("input_json", "partial_json"),
        }[block.kind]
        yield self._event("delta", delta={"type": f"{kind}_delta", key: text})

    def ping(self) -> Json:
        return {"type": "ping"}

    def close(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield self._event("delta", delta={"type": "signature_delta", "signature": block.id})
        yield self._event("stop")

    def end(self) -> Iterator[Json]:
        usage = self._envelope()["usage"]
        yield {"type": "message_delta", "delta": self._ending(), "usage": usage} | self._extras()
        yield {"type": "message_stop"}

    def failure(self, error: Exception) -> Json:
        return anthropic_error(error)[1]

    def _event(self, kind: str, **fields: Json) -> Json:
        return {"type": f"content_block_{kind}", "index": len(self.blocks) - 1, **fields}

    def _extras(self) -> Json:
        return self._edits | {"kv_transfer_params": self.handshake()}

    def _envelope(self) -> Json:
        [choice] = self.choices
        usage = {
            "input_tokens": choice.request.prompt_length - choice.cached_tokens,
            "cache_creation_input_tokens": 0,  # every prompt is cached, unasked
            "cache_read_input_tokens": choice.cached_tokens,
            "output_tokens": self.tokens,
        }
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "usage": usage,
        }

    def _ending(self) -> Json:
        assert self.last is not None
        if isinstance(self.last.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": self.last.stop_reason}
        reason = "tool_use" if self.last.choice.has_calls else "end_turn"
        return {
            "stop_reason": reason if self.last.finish_reason == "stop" else "max_tokens",
            "stop_sequence": None,
        }

    def _content(self, block: Block) -> Json:
        if block.kind == "content":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            return {
                "type": "thinking",
                "thinking": block.text,
                "signature": block.id if block.pieces else "",
            }
        return {
            "type": "tool_use",
            "id": f"toolu_{block.id}",
            "name": block.name,
            "input": block.arguments,
        }
