"""A response: its output items, and the events that build them."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

from plancha.server.errors import Json, openai_error
from plancha.server.protocols.reply import Block, BlockReply
from plancha.server.protocols.responses.items import ARGUMENTS_AT
from plancha.server.protocols.responses.request import ResponsesBody, Translation
from plancha.server.protocols.responses.tools import Tool
from plancha.server.service import Service
from plancha.text.choice import Delta

_ECHOED = {
    "instructions",
    "max_output_tokens",
    "max_tool_calls",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "reasoning",
    "text",
    "tool_choice",
    "truncation",
}
# For each type of item whose text is streamed: how its events' names begin, and the text's field.
_STREAMED = {
    "message": ("output_text", "text"),
    "reasoning": ("reasoning_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}
_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "custom_tool_call": "ctc"}


def echo_of(body: ResponsesBody) -> Json:
    """Its settings, as a response repeats and stores them: without an MCP server's secrets."""
    secrets = {"authorization": None, "headers": None}
    tools = [each | secrets if each.get("type") == "mcp" else each for each in body.tools]
    return body.model_dump(include=_ECHOED) | {"tools": tools}


def usage_of(prompt: int, cached: int, generated: int, reasoning: int) -> Json:
    return {
        "input_tokens": prompt,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": generated,
        "output_tokens_details": {"reasoning_tokens": reasoning},
        "total_tokens": prompt + generated,
    }


class ResponsesReply(BlockReply):
    def __init__(self, service: Service, body: ResponsesBody) -> None:
        request = Translation(service, body)
        super().__init__(service, request.chat, request.prepare(service))
        self._inputs, self._tools = request.inputs, request.tools.by_function
        self._store = service.responses if body.store else None
        self._settings = echo_of(body) | {
            "created_at": int(time.time()),
            "store": self._store is not None,
            "temperature": self.choices[0].params.temperature,
            "top_p": self.choices[0].params.top_p,
        }
        self._numbers = itertools.count()
        self.reasoning_tokens = 0
        self._unsorted_tokens = 0  # whose text has been held back

    def events(self, delta: Delta) -> Iterator[Json]:
        self._unsorted_tokens += delta.token is not None
        if delta.parts:
            self.reasoning_tokens += self._unsorted_tokens * (delta.parts[0].kind == "reasoning")
            self._unsorted_tokens = 0
        return super().events(delta)

    def result(self) -> Json:
        [choice] = self.choices
        usage = usage_of(
            choice.request.prompt_length, choice.cached_tokens, self.tokens, self.reasoning_tokens
        )
        return self.envelope("incomplete" if self.is_cut_off else "completed") | {
            "output": list(map(self._finished_item, self.blocks)),
            "incomplete_details": {"reason": "max_output_tokens"} if self.is_cut_off else None,
            "usage": usage,
            "kv_transfer_params": self.handshake(),
            "metrics": self.service.timings(self.choices),
        }

    def begin(self) -> Iterator[Json]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self.envelope("in_progress"))

    def open(self, block: Block) -> Iterator[Json]:
        if block.kind != "call":
            yield self._item_event("added", self._item(block, "in_progress") | {"content": []})
            yield self._block_event("content_part.added", part=_part(block))

    def grow(self, block: Block, text: str) -> Iterator[Json]:
        if block.kind != "call":
            yield self._block_event(f"{_STREAMED[self._type(block)][0]}.delta", delta=text)

    def ping(self) -> Json:
        return self._event("in_progress", response=self.envelope("in_progress"))

    def close(self, block: Block) -> Iterator[Json]:
        item = self._finished_item(block)
        if block.kind != "call":
            yield self._block_event(f"{_STREAMED[item['type']][0]}.done", text=block.text)
            yield self._block_event("content_part.done", part=_part(block))
        elif item["type"] in _STREAMED:
            events, key = _STREAMED[item["type"]]
            yield self._item_event("added", item | {key: "", "status": "in_progress"})
            yield self._block_event(f"{events}.delta", delta=item[key])
            yield self._block_event(f"{events}.done", name=item["name"], **{key: item[key]})
        else:
            yield self._item_event("added", item | {"status": "in_progress"})
        yield self._item_event("done", item)

    def end(self) -> Iterator[Json]:
        response = self.result()
        if self._store:
            self._store.put(response, self._inputs)
        yield self._event(response["status"], response=response)

    def failure(self, error: Exception) -> Json:
        problem = {"code": "server_error", "message": openai_error(error)[1]["error"]["message"]}
        return self._event("failed", response=self.envelope("failed") | {"error": problem})

    @property
    def is_cut_off(self) -> bool:
        return self.last is not None and self.last.finish_reason not in (None, "stop")

    def _finished_item(self, block: Block) -> Json:
        is_cut_off = self.is_cut_off and block is self.blocks[-1] and block.kind != "call"
        return self._item(block, "incomplete" if is_cut_off else "completed")

    def _type(self, block: Block) -> str:
        if block.kind != "call":
            return "message" if block.kind == "content" else "reasoning"
        kind = self._tools[block.name].kind
        return "custom_tool_call" if kind == "custom" else f"{kind}_call"

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES.get(self._type(block), 'fc')}_{block.id}"

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": self._item_id(block), "type": self._type(block), "status": status}
        if block.kind == "reasoning":
            return item | {"summary": [], "content": [_part(block)]}
        if block.kind == "content":
            return item | {"role": "assistant", "content": [_part(block)]}
        return item | {"call_id": f"call_{block.id}"} | _call_fields(self._tools[block.name], block)

    def envelope(self, status: str) -> Json:
        return self._settings | {
            "id": f"resp_{self.id}",
            "object": "response",
            "model": self.model,
            "status": status,
            "output": [],
            "error": None,
        }

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _item_event(self, stage: str, item: Json) -> Json:
        return self._event(f"output_item.{stage}", output_index=len(self.blocks) - 1, item=item)

    def _block_event(self, kind: str, **fields: Any) -> Json:
        block = self.blocks[-1]
        if block.kind != "call":
            fields["content_index"] = 0
        if kind.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(
            kind, item_id=self._item_id(block), output_index=len(self.blocks) - 1, **fields
        )


def _call_fields(tool: Tool, block: Block) -> Json:
    named = {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
    match tool.kind, block.arguments:
        case "function", _:
            return named | {"arguments": block.text}
        case "custom", {"input": str(text)}:
            return named | {"input": text}
        case "custom", _:  # the model has put the input in some other shape
            [only, *others] = block.arguments.values() or [""]
            return named | {"input": only if isinstance(only, str) and not others else block.text}
        case "tool_search", arguments:
            return {"execution": "client", "arguments": arguments}
        case "local_shell", arguments:
            return {"action": {"type": "exec", "env": {}} | arguments}
    return {ARGUMENTS_AT[f"{tool.kind}_call"]: block.arguments}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": []}
