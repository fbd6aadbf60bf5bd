"""Text to token ids, and token ids to bytes."""

import json
import re
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import tokenizers

from plancha.errors import ModelError, RequestError

# Byte-level vocabularies spell a printable byte as itself, and the rest as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = sorted(set(range(0x100)) - set(_PRINTABLE))
_BYTE_OF = {chr(byte): bytes([byte]) for byte in _PRINTABLE} | {
    chr(0x100 + i): bytes([byte]) for i, byte in enumerate(_UNPRINTABLE)
}


class Frame(NamedTuple):
    """The special tokens that go around a text, or around and between the two of a pair."""

    before: list[int]
    between: list[int]
    after: list[int]
    second_type: int | None = None  # how far after the first text a pair's type 1 begins


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        # Files are sometimes saved with these on, and they would change prompts silently.
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self._added = backend.get_added_tokens_decoder()
        self._piece_bytes = _choose_spelling(backend)
        self.special_ids = frozenset(id_ for id_, token in self._added.items() if token.special)
        self._bytes = {id_: str(token.content).encode() for id_, token in self._added.items()}

    @property
    def size(self) -> int:
        return int(self._backend.get_vocab_size())

    @property
    def keeps_spacing(self) -> bool:
        """WordPiece does not, so its tokens cannot be turned back into exact text."""
        return self._piece_bytes is not _word_piece_bytes

    @cached_property
    def frame(self) -> Frame:
        bare, framed = (self.encode("a", add_special_tokens=adds) for adds in (False, True))
        at = next(at for at in range(len(framed) + 1) if framed[at : at + len(bare)] == bare)
        return Frame(framed[:at], [], framed[at + len(bare) :])

    @cached_property
    def pair_frame(self) -> Frame:
        pair = self._backend.encode("a", "a")
        ids, own = pair.ids, [at for at, added in enumerate(pair.special_tokens_mask) if not added]
        end, start = own[len(own) // 2 - 1] + 1, own[len(own) // 2]
        second_type = pair.type_ids.index(1) - end if 1 in pair.type_ids else None
        return Frame(ids[: own[0]], ids[end:start], ids[own[-1] + 1 :], second_type)

    def to_json(self) -> str:
        return str(self._backend.to_str())

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"the text is not valid Unicode: it has a lone surrogate at character {error.start}"
            ) from error
        # Unlike `encode`, this releases the GIL, so a long text does not stall the engine.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def defuse(self, text: str) -> str:
        """Untrusted text, with a zero-width space inside whatever would be read as a marker."""
        return self._markers.sub("\\g<0>\u200b", text)

    @cached_property
    def _markers(self) -> re.Pattern[str]:
        """It matches only a marker's first character, so that overlapping ones are all found."""
        added = (each for each in self._added.values() if each.content[1:].strip())
        texts = [each.content for each in added if each.special or each.content[0] in "<["]
        return re.compile(f"(?={'|'.join(map(re.escape, texts)) or '(?!)'}).", re.DOTALL)

    def first_tokens(self, text: str, count: int) -> str:
        """The start of a text that has so many tokens."""
        self.encode(text)  # to refuse what is not Unicode
        offsets = self._backend.encode(text, add_special_tokens=False).offsets
        return text[: offsets[count][0]] if len(offsets) > count else text

    def decode(self, ids: list[int], *, skip_special_tokens: bool = False) -> str:
        return str(self._backend.decode_batch([ids], skip_special_tokens=skip_special_tokens)[0])

    def piece(self, token: int) -> str:
        """A token as the vocabulary spells it. Models may have more ids than their tokenizer."""
        return self._backend.id_to_token(token) or ""

    def token_id(self, piece: str) -> int | None:
        token: int | None = self._backend.token_to_id(piece)
        return token

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")

    def token_bytes(self, token: int) -> bytes:
        if (found := self._bytes.get(token)) is None:
            found = self._bytes[token] = self._piece_bytes(self.piece(token))
        return found


def _choose_spelling(backend: tokenizers.Tokenizer) -> Callable[[str], bytes]:
    decoder = json.loads(backend.decoder.__getstate__()) if backend.decoder else {}
    steps = decoder.get("decoders", [decoder])
    if any(step.get("type") == "ByteLevel" for step in steps):
        return _byte_level_bytes
    if any(step.get("type") in ("Metaspace", "ByteFallback", "Replace") for step in steps):
        return _sentencepiece_bytes
    if any(step.get("type") == "WordPiece" for step in steps):
        return _word_piece_bytes
    raise ModelError(
        "the tokenizer is not byte-level, SentencePiece or WordPiece, so is not supported"
    )


def _word_piece_bytes(piece: str) -> bytes:
    return (piece[2:] if piece.startswith("##") else f" {piece}").encode()


def _byte_level_bytes(piece: str) -> bytes:
    return b"".join(_BYTE_OF.get(character) or character.encode() for character in piece)


def _sentencepiece_bytes(piece: str) -> bytes:
    if byte := re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", piece):
        return bytes.fromhex(byte[1])
    return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()
