"""A model's tokenizer and chat template, under the names that transformers gives their methods."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from plancha.text.messages import Message
from plancha.text.template import ChatTemplate
from plancha.text.vocabulary import Vocabulary


class Encoded(dict[str, Any]):
    @property
    def input_ids(self) -> Any:
        return self["input_ids"]


class TokenizerView:
    def __init__(self, vocabulary: Vocabulary, template: ChatTemplate) -> None:
        self._tokenizer, self._template = vocabulary.tokenizer, template
        self.vocab_size, self.chat_template = self._tokenizer.size, template.source
        self.all_special_ids = sorted(self._tokenizer.special_ids)
        pieces = [vocabulary.special_tokens.get(f"{x}_token") for x in ("bos", "eos", "pad", "unk")]
        ids = [None if piece is None else self._tokenizer.token_id(piece) for piece in pieces]
        self.bos_token, self.eos_token, self.pad_token, self.unk_token = pieces
        self.bos_token_id, self.eos_token_id, self.pad_token_id, self.unk_token_id = ids

    def __len__(self) -> int:
        return self.vocab_size

    def __call__(self, text: str | Sequence[str], add_special_tokens: bool = True) -> Encoded:
        if isinstance(text, str):
            return Encoded(input_ids=self.encode(text, add_special_tokens))
        return Encoded(input_ids=[self.encode(each, add_special_tokens) for each in text])

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        ids = [token_ids] if isinstance(token_ids, int) else list(map(int, token_ids))
        return self._tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)

    def batch_decode(
        self, sequences: Iterable[Iterable[int]], skip_special_tokens: bool = False
    ) -> list[str]:
        return [self.decode(each, skip_special_tokens) for each in sequences]

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        if not isinstance(tokens, str):
            return list(map(self.convert_tokens_to_ids, tokens))
        token = self._tokenizer.token_id(tokens)
        return self.unk_token_id if token is None else token

    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> Any:
        piece = self._tokenizer.piece
        return piece(ids) if isinstance(ids, int) else list(map(piece, ids))

    def apply_chat_template(
        self,
        conversation: Sequence[Message] | Sequence[Sequence[Message]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        **variables: Any,
    ) -> Any:
        def apply(messages: Any) -> str | list[int]:
            text = self._template.render(
                messages,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                chat_template_kwargs=variables,
            )
            return self.encode(text, add_special_tokens=False) if tokenize else text

        is_batch = conversation and isinstance(conversation[0], list | tuple)
        return list(map(apply, conversation)) if is_batch else apply(conversation)
