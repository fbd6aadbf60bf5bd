"""Building the WordPiece and Unigram tokenizers of encoders whose files have no tokenizer.json."""

from collections.abc import Sequence

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors

from plancha.weights.settings import Settings

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_ROLES = ("unk", "cls", "sep", "pad", "mask")


def from_word_list(pieces: Sequence[str], config: Settings) -> tokenizers.Tokenizer:
    """From vocab.txt and tokenizer_config.json."""
    config.expect("do_basic_tokenize", True)
    config.expect("never_split", [])
    special = []
    for role in _ROLES:
        match config.values.get(f"{role}_token", f"[{role.upper()}]"):
            case str(piece) | {"content": str(piece)}:
                special.append(piece)
    lowers = config.flag("do_lower_case", True)
    normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=config.flag("tokenize_chinese_chars", True),
        strip_accents=config.flag("strip_accents", lowers),
        lowercase=lowers,
    )
    tokenizer = _word_piece(pieces, special[0], normalizer)
    tokenizer.add_special_tokens([piece for piece in special if piece in pieces])
    first, separator = map(pieces.index, special[1:3])
    tokenizer.post_processor = bert_frame(first, separator)
    return tokenizer


def gguf_word_piece(metadata: Settings, are_special: Sequence[bool]) -> tokenizers.Tokenizer:
    """GGUF marks the pieces that begin a word, and WordPiece those that do not."""
    stored = metadata.items("tokenizer.ggml.tokens", str)
    pieces = [
        piece if is_special else piece[1:] if piece.startswith(SPACE) else f"##{piece}"
        for piece, is_special in zip(stored, are_special, strict=True)
    ]
    has_capitals = any(
        piece != piece.lower() and piece.isascii() and piece.lstrip("#").isalpha()
        for piece in pieces
    )
    lowers = metadata.flag("tokenizer.ggml.normalizer.lowercase", not has_capitals)
    strips = metadata.flag("tokenizer.ggml.normalizer.strip_accents", lowers)
    unknown = pieces[metadata.get("tokenizer.ggml.unknown_token_id", int, 100)]
    normalizer = normalizers.BertNormalizer(strip_accents=strips, lowercase=lowers)
    return _word_piece(pieces, unknown, normalizer)


def gguf_unigram(metadata: Settings) -> tokenizers.Tokenizer:
    own = metadata.under("tokenizer.ggml.")
    scored = list(zip(own.items("tokens", str), own.items("scores", float), strict=True))
    tokenizer = tokenizers.Tokenizer(models.Unigram(scored, own.get("unknown_token_id", int, 3)))
    steps: list[normalizers.Normalizer] = []
    if table := own.items("precompiled_charsmap", int, []):
        steps.append(normalizers.Precompiled(bytes(byte & 0xFF for byte in table)))
    if own.flag("remove_extra_whitespaces", False):
        steps += [normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]
    scheme = "always" if own.flag("add_space_prefix", True) else "never"
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme)
    tokenizer.decoder = decoders.Metaspace(SPACE, scheme)
    return tokenizer


def bert_frame(first: int, separator: int, *, doubles: bool = False) -> processors.PostProcessor:
    """RoBERTa doubles the separator within a pair, and has no token types."""
    pair = "first $A last last $B last" if doubles else "first $A last $B:1 last:1"
    return processors.TemplateProcessing(
        "first $A last", pair, [("first", first), ("last", separator)]
    )


def _word_piece(
    pieces: Sequence[str], unknown: str, normalizer: normalizers.Normalizer
) -> tokenizers.Tokenizer:
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    if unknown not in vocabulary:
        raise ValueError(f"it has no {unknown}")
    tokenizer = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token=unknown))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer
