"""/v1/chat/completions."""

import uuid
from collections import Counter
from collections.abc import Sequence
from functools import cache

from plancha.cooperation import checkpoint
from plancha.server.errors import Json
from plancha.server.protocols.openai_reply import OpenAiReply
from plancha.server.protocols.prompts import chat_prompt, prepare_chat
from plancha.server.protocols.reply import clamped
from plancha.server.protocols.reply_size import check_echo
from plancha.server.protocols.schemas import ChatBody
from plancha.server.service import Service
from plancha.text.choice import Choice, Delta
from plancha.text.messages import normalise
from plancha.text.outputs import Logprob, Logprobs

_ABSENT_FROM_MESSAGE = dict.fromkeys(("refusal", "audio", "function_call", "reasoning"))


class ChatReply(OpenAiReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    body: ChatBody

    def __init__(self, service: Service, body: ChatBody) -> None:
        choices = prepare_chat(service, body)
        # A whole reply tells of the prompt once, and a stream as each choice begins.
        scored = choices if body.stream else choices[:1]
        super().__init__(service, body, choices, scored)
        self._calls: Counter[Choice] = Counter()
        self._bytes = cache(lambda token: tuple(service.generator.tokenizer.token_bytes(token)))
        last = normalise(body.messages[-1])
        # With no prompt for an answer, the model goes on in the last message's role.
        self._role = "assistant" if body.add_generation_prompt else last["role"]
        self._echo = last["content"] if body.echo and last["role"] == self._role else ""
        self._prompt_text = chat_prompt(service, body)[1] if body.return_prompt_text else None
        self._opening: Json | None = None
        # With forwarded ids, the echo was never checked for lone surrogates.
        echo, text = (
            each.encode(errors="replace") for each in (self._echo, self._prompt_text or "")
        )
        check_echo(len(choices) * len(echo) + len(scored) * len(text))

    def whole_fields(self, deltas: list[list[Delta]]) -> Json:
        choices = []
        for each in deltas:
            message = self._message(each)
            for call in message.get("tool_calls", ()):
                del call["index"]
            content = self._echo + message.get("content", "")
            is_silent = not content and bool(message)
            message |= {"role": self._role, "content": None if is_silent else content}
            fields = {"message": _ABSENT_FROM_MESSAGE | message, "routed_experts": None}
            choices.append(self._choice(each) | fields)
        return {"choices": choices, "prompt_logprobs": None} | self._of_prompt()

    def opening_fields(self, choice: Choice) -> Json:
        opening = {
            "index": self.indices[choice],
            "delta": {"role": self._role, "content": self._echo},
            "logprobs": None,
            "finish_reason": None,
        }
        return {"choices": [opening]} | self._of_prompt()

    def chunk_choice(self, deltas: list[Delta], *, is_first: bool) -> Json:
        return self._choice(deltas) | {"delta": self._message(deltas) or {"content": ""}}

    def _of_prompt(self) -> Json:
        if self._opening is None:
            self._opening = self.prompt_fields(self.choices[0]) | {"prompt_text": self._prompt_text}
        return self._opening

    def _message(self, deltas: Sequence[Delta]) -> Json:
        """A message with only the fields that these deltas add to."""
        choice = deltas[0].choice
        texts: dict[str, list[str]] = {}
        calls: list[tuple[Json, list[str]]] = []
        for kind, text in (part for delta in deltas for part in delta.parts):
            if kind == "call":
                call: Json = {
                    "index": self._calls[choice],
                    "id": f"chatcmpl-tool-{uuid.uuid4().hex}",
                }
                calls.append((call | {"type": "function", "function": {"name": text}}, []))
                self._calls[choice] += 1
            elif kind == "arguments":
                calls = calls or [({"index": self._calls[choice] - 1, "function": {}}, [])]
                calls[-1][1].append(text)
            elif kind == "content" or self.body.include_reasoning:
                texts.setdefault(kind, []).append(text)

        message: Json = {kind: "".join(pieces) for kind, pieces in texts.items()}
        if "reasoning" in message:
            message["reasoning_content"] = message["reasoning"]  # its name in older clients
        for call, pieces in calls:
            call["function"]["arguments"] = "".join(pieces)
            message.setdefault("tool_calls", []).append(call)
        return message

    def _choice(self, deltas: Sequence[Delta]) -> Json:
        fields, choice = self.choice_fields(deltas), deltas[0].choice
        if fields["finish_reason"] == "stop" and choice.has_calls and not self.body.names_one_tool:
            fields["finish_reason"] = "tool_calls"
        if choice.params.reported_logprobs is None:
            return fields
        content = [
            self._scored(choice, delta.token, delta.logprobs)
            for delta in deltas
            if delta.token is not None and delta.logprobs
        ]
        return fields | {"logprobs": {"content": content}}

    def _scored(self, choice: Choice, token: int, scores: Logprobs) -> Json:
        checkpoint()
        listed = list(scores.items())  # the sampled token, and then any that were named
        if not self.body.logprob_token_ids:
            listed = sorted(listed, key=lambda item: item[1].rank)[: choice.params.logprobs]
        top = [self._entry(*item) for item in listed]
        return self._entry(token, scores[token]) | {"top_logprobs": top}

    def _entry(self, token: int, score: Logprob) -> Json:
        return {"token": self.spell(token), "logprob": clamped(score), "bytes": self._bytes(token)}
