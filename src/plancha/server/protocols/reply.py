"""The base of every API's reply: how deltas become one response, or a stream of events."""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, ClassVar

from plancha.server.beam_search import beam_search
from plancha.server.errors import Json, openai_error
from plancha.server.protocols.schemas import ChatBody, GenerationBody, PromptBody
from plancha.server.request_record import current
from plancha.server.service import Service
from plancha.text.choice import Choice, Delta
from plancha.text.outputs import Logprob

# JSON has no infinities. This is OpenAI's figure for a token that is out of the question.
LOWEST_LOGPROB = -9999.0
# A call is held back until it is whole, and agents give up on a stream that has no events.
_QUIET_TOKENS = 64


class Reply(ABC):
    names_events: ClassVar[bool] = False  # by their `type`
    last_frame: ClassVar[bytes] = b""
    streams_lines: ClassVar[bool] = False  # of JSON, in place of server-sent events

    def __init__(self, service: Service, body: PromptBody, choices: Sequence[Choice]) -> None:
        self.service = service
        self.body = body
        self.choices = choices
        self.model = body.model or service.offer.name
        self.id = body.request_id or current().id
        self.is_streamed = isinstance(body, GenerationBody) and body.stream

    @property
    def places(self) -> int:
        """That it takes in the queue."""
        return len(self.choices)

    def deltas(self) -> AsyncGenerator[Delta, None]:
        if isinstance(self.body, GenerationBody) and self.body.use_beam_search:
            return self._search(self.body)
        return self.service.runner.stream(self.choices)

    @abstractmethod
    def whole(self, deltas: list[Delta]) -> Any: ...

    def events(self, delta: Delta) -> Iterable[Json]:
        return ()

    def failure(self, error: Exception) -> Json:
        """The last event of a stream that has failed."""
        return openai_error(error)[1]

    def handshake(self) -> Json | None:
        """`kv_transfer_params` for a decode server: just an address, as tokens find the pages."""
        tiers = self.service.generator.engine.cache.tiers
        if not (self.choices[0].request.is_handed_on and tiers and tiers.address):
            return None
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_engine_id": str(tiers.address),
            "remote_request_id": self.id,
            "remote_block_ids": [],
            "remote_host": tiers.address.host,
            "remote_port": tiers.address.port,
            "tp_size": 1,
        }

    async def _search(self, body: GenerationBody) -> AsyncGenerator[Delta, None]:
        for _, alike in groupby(self.choices, lambda choice: id(choice.request.prompt_scores)):
            salt = current().account.salt(body.cache_salt)
            search = beam_search(self.service, list(alike), salt, body.length_penalty)
            async with aclosing(search):
                async for delta in search:
                    yield delta


@dataclass
class Block:
    """A run of reasoning or of content, or one call."""

    kind: str
    name: str = ""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> Json:
        return dict(json.loads(self.text or "{}"))


class BlockReply(Reply):
    """A reply of one choice as a list of blocks. A whole one is built as a stream is."""

    names_events = True
    body: ChatBody

    def __init__(self, service: Service, body: ChatBody, choices: Sequence[Choice]) -> None:
        super().__init__(service, body, choices)
        self.blocks: list[Block] = []
        self.last: Delta | None = None
        self.tokens = 0
        self._quiet = 0

    def whole(self, deltas: list[Delta]) -> Json:
        for delta in deltas:
            list(self.events(delta))
        return self.result()

    def events(self, delta: Delta) -> Iterator[Json]:
        if self.last is None:
            yield from self.begin()
        self.last = delta
        self.tokens += delta.token is not None
        parts = [p for p in delta.parts if self.body.include_reasoning or p.kind != "reasoning"]
        self._quiet = 0 if parts else self._quiet + 1
        if self._quiet and self._quiet % _QUIET_TOKENS == 0:
            yield self.ping()
        for kind, text in parts:
            if kind == "call" or (
                kind != "arguments" and (not self.blocks or self.blocks[-1].kind != kind)
            ):
                yield from self._close()
                self.blocks.append(Block(kind, text if kind == "call" else ""))
                yield from self.open(self.blocks[-1])
            if kind != "call":
                self.blocks[-1].pieces.append(text)
                yield from self.grow(self.blocks[-1], text)
        if delta.finish_reason:
            yield from self._close()
            yield from self.end()

    def _close(self) -> Iterable[Json]:
        return self.close(self.blocks[-1]) if self.blocks else ()

    @abstractmethod
    def result(self) -> Json: ...

    @abstractmethod
    def begin(self) -> Iterable[Json]: ...

    @abstractmethod
    def open(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def grow(self, block: Block, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def ping(self) -> Json: ...

    @abstractmethod
    def close(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def end(self) -> Iterable[Json]: ...


def clamped(score: Logprob) -> float:
    return max(score.logprob, LOWEST_LOGPROB)
