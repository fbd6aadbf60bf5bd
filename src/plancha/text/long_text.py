"""Tokenizing text a piece at a time, as doing it at once takes some 200 bytes a character."""

import re
from itertools import islice

from plancha.cooperation import checkpoint
from plancha.errors import RequestError
from plancha.text.tokenizer import Frame, Tokenizer

PIECE_CHARACTERS = 32 << 10
MAX_PIECE_BYTES = 512 << 10
# Pre-tokenizers start afresh at the end of a word, whatever came before it.
_END_OF_WORD = re.compile(r"\w(?=[^\w'])")
_CONTEXT_CHARACTERS = 256
_TRIES = 64
_SURROGATE = re.compile("[\ud800-\udfff]")
# A text this short is counted exactly, however small the context.
_QUICK_CHARACTERS = 256 << 10
# The most that a blind cut adds, as when it goes through a special token.
_TOKENS_FROM_A_CUT = 32


def estimate_excess(tokenizer: Tokenizer, text: str, limit: int) -> int | None:
    """About how many tokens a very long text has, if its first part alone passes the limit."""
    if len(text) <= _QUICK_CHARACTERS:
        return None
    _check_unicode(tokenizer, text)
    count = 0
    for end in range(PIECE_CHARACTERS, len(text), PIECE_CHARACTERS):
        checkpoint()
        piece = text[end - PIECE_CHARACTERS : end]
        count += len(tokenizer.encode(piece, add_special_tokens=False)) - _TOKENS_FROM_A_CUT
        if count > limit:
            return count * len(text) // end
    return None


def encode_in_pieces(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    """Tokenize a piece at a time, with the same result as for the whole text."""
    if len(text) <= PIECE_CHARACTERS:
        return tokenizer.encode(text, add_special_tokens=add_special_tokens)
    _check_unicode(tokenizer, text)
    frame = tokenizer.frame if add_special_tokens else Frame([], [], [])
    tokens, start = frame.before.copy(), 0
    while start < len(text):
        checkpoint()
        end = _cut(tokenizer, text, start + PIECE_CHARACTERS)
        if len(text[start:end].encode()) > MAX_PIECE_BYTES:
            raise RequestError(
                f"the prompt runs on from character {start} for more than {MAX_PIECE_BYTES} "
                "bytes with hardly an end to a word, and that is the limit",
                "prompt",
            )
        if (following := _following(tokenizer, text, start, end)) is None:
            raise RequestError(f"the prompt cannot be tokenized near character {start}", "prompt")
        tokens += following
        start = end
    return tokens + frame.after


def _check_unicode(tokenizer: Tokenizer, text: str) -> None:
    """Check the whole text first, as the tokenizer's error would give an offset in a piece."""
    if found := _SURROGATE.search(text):
        tokenizer.encode(text[: found.end()])


def _cut(tokenizer: Tokenizer, text: str, least: int) -> int:
    """The first place from `least` on that no token crosses, or else the text's end."""
    ends = (found.end() for found in _END_OF_WORD.finditer(text, least, least + MAX_PIECE_BYTES))
    for end in islice(ends, _TRIES):
        if _following(tokenizer, text, end, end + _CONTEXT_CHARACTERS) is not None:
            return end
    return len(text)


def _following(tokenizer: Tokenizer, text: str, start: int, end: int) -> list[int] | None:
    """The tokens of a span in context, or None if it would change the tokens before it."""
    # Alone, a stretch might gain the space that some tokenizers put before a text.
    lead = text[max(0, start - _CONTEXT_CHARACTERS) : start]
    before = tokenizer.encode(lead, add_special_tokens=False)
    tokens = tokenizer.encode(lead + text[start:end], add_special_tokens=False)
    return tokens[len(before) :] if tokens[: len(before)] == before else None
