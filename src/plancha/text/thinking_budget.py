"""Ending a model's reasoning when it has used its share of tokens."""

import copy
from collections.abc import Sequence

from plancha.engine.masks import Constraint
from plancha.text.dialects import ThinkTags
from plancha.text.tokenizer import Tokenizer


class ThinkingBudget:
    """A token mask that forces the closing marker, at a point where any grammar allows it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        thinking: ThinkTags,
        budget: int,
        grammar: Constraint | None,
        *,
        is_open: bool,
    ) -> None:
        self._tokenizer = tokenizer
        self._mask_bytes = -(-vocab_size // 8)
        self._opening, self._closing = thinking.opening.encode(), thinking.closing.encode()
        self._unwritten = tokenizer.encode(thinking.closing, add_special_tokens=False)
        self._left = budget
        self._grammar = grammar
        self._state = "thinking" if is_open else "before"
        self._recent = b""

    @property
    def failure(self) -> str | None:
        return self._grammar.failure if self._grammar else None

    @property
    def forced(self) -> Sequence[int]:
        return self._grammar.forced if self._grammar else ()

    def copy(self) -> "ThinkingBudget":
        twin = copy.copy(self)
        twin._grammar = self._grammar and self._grammar.copy()
        return twin

    def allowed(self) -> bytes:
        mask = self._grammar.allowed() if self._grammar else b""
        if self._state != "thinking" or self._left > 0 or not self._unwritten:
            return mask
        byte, bit = divmod(self._unwritten[0], 8)
        if mask and not mask[byte] >> bit & 1:
            return mask
        return (1 << self._unwritten[0]).to_bytes(self._mask_bytes, "little")

    def accept(self, token: int) -> None:
        if self._grammar:
            self._grammar.accept(token)
        text = self._recent + self._tokenizer.token_bytes(token)
        if self._state == "before":
            self._recent = text = text.lstrip()
            if text.startswith(self._opening):
                self._state = "thinking"
            elif not self._opening.startswith(text):
                self._state = "answer"
        elif self._state == "thinking":
            if self._left <= 0 and self._unwritten[:1] == [token]:
                self._unwritten = self._unwritten[1:]
            self._left -= 1
            self._recent = text[-len(self._closing) :]
            if self._closing in text:
                self._state = "answer"
