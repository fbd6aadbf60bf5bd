"""Rebuilding a tokenizer from a GGUF file's metadata."""

from dataclasses import dataclass
from enum import IntEnum

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, processors
from tokenizers.pre_tokenizers import ByteLevel, Digits, Metaspace, PreTokenizer, Sequence, Split

from plancha.errors import ModelError, brief
from plancha.weights.settings import Settings

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _by_word(digits: str) -> str:
    return (
        rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
    )


def _by_case(digits: str, ending: str) -> str:
    words = rf"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class _Family:
    pattern: str | None = None  # GPT-2's if none
    single_digits: bool = False
    composes: bool = False  # normalises to NFC
    whole_words: bool = False  # takes a word from the vocabulary even if merges would not reach it
    starts_with_bos: bool = False


# A file names its pre-tokenizer without describing it, and the wrong one quietly harms answers.
_LLAMA3 = _Family(_by_word("{1,3}"), whole_words=True, starts_with_bos=True)
_QWEN2 = _Family(_by_word(""), composes=True)
_FAMILIES = {
    "dbrx": _Family(_LLAMA3.pattern),
    "deepseek-r1-qwen": _QWEN2,
    "gpt-2": _Family(),
    "gpt-4o": _Family(_by_case("{1,3}", f"{_CONTRACTION}?"), whole_words=True),
    "llama-bpe": _LLAMA3,
    "llama-v3": _LLAMA3,
    "llama3": _LLAMA3,
    "qwen2": _QWEN2,
    "smaug-bpe": _Family(_LLAMA3.pattern, whole_words=True),
    "smollm": _Family(single_digits=True),
    "tekken": _Family(_by_case("", ""), whole_words=True, starts_with_bos=True),
}
# These change a text before it is cut into pieces, in ways that are not implemented.
_UNSUPPORTED = (
    "dna_auto_tags",
    "normalizer.lowercase",
    "normalizer.strip_accents",
    "precompiled_charsmap",
    "remove_extra_whitespaces",
)
_COMPOSES = "tokenizer.ggml.normalizer.nfc"


def build_tokenizer(metadata: Settings) -> tokenizers.Tokenizer:
    pieces = metadata.items("tokenizer.ggml.tokens", str)
    types = metadata.items("tokenizer.ggml.token_type", int, [int(TokenType.NORMAL)] * len(pieces))
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    for key in _UNSUPPORTED:
        metadata.expect(f"tokenizer.ggml.{key}", False, [])
    match metadata.text("tokenizer.ggml.model"):
        case "gpt2":
            tokenizer, starts_with_bos = _byte_level(metadata, vocabulary)
        case "llama":
            tokenizer, starts_with_bos = _sentencepiece(metadata, vocabulary), True
        case other:
            raise ModelError(f"{metadata.origin} has an unsupported tokenizer: {brief(other)}")

    # Phi-3's markers swallow the white space after them, which its files do not record.
    is_phi3 = metadata.text("general.architecture", "") == "phi3" and "<s>" in vocabulary
    tokenizer.add_tokens(
        [
            AddedToken(
                piece,
                special=kind != TokenType.USER_DEFINED,
                rstrip=is_phi3 and piece not in ("<unk>", "<s>", "<|endoftext|>"),
                normalized=False,
            )
            for piece, kind in zip(pieces, types, strict=True)
            if kind in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
    )
    template, specials = ["$A"], []
    for role, default, place in (("bos", starts_with_bos, 0), ("eos", False, 2)):
        if metadata.flag(f"tokenizer.ggml.add_{role}_token", default):
            template.insert(place, role)
            specials.append((role, metadata.get(f"tokenizer.ggml.{role}_token_id", int)))
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=specials)
    return tokenizer


def _byte_level(
    metadata: Settings, vocabulary: dict[str, int]
) -> tuple[tokenizers.Tokenizer, bool]:
    name = metadata.text("tokenizer.ggml.pre")
    if name not in _FAMILIES:
        raise ModelError(
            f"{metadata.origin} has the unsupported pre-tokenizer {brief(name)}; "
            f"supported: {', '.join(_FAMILIES)}"
        )
    family = _FAMILIES[name]
    merges = [merge.partition(" ")[::2] for merge in metadata.items("tokenizer.ggml.merges", str)]
    tokenizer = tokenizers.Tokenizer(
        models.BPE(vocabulary, merges, ignore_merges=family.whole_words)
    )
    steps: list[PreTokenizer] = [Digits(individual_digits=True)] * family.single_digits
    if family.pattern:
        steps.append(Split(Regex(family.pattern), "isolated"))
    steps.append(ByteLevel(add_prefix_space=False, use_regex=not family.pattern))
    tokenizer.pre_tokenizer = Sequence(steps)
    if metadata.flag(_COMPOSES, family.composes):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, family.starts_with_bos


def _sentencepiece(metadata: Settings, vocabulary: dict[str, int]) -> tokenizers.Tokenizer:
    # SentencePiece joins whichever neighbours make the best-scoring piece, so every way of
    # cutting a piece into two others is a merge, ranked by the piece's score.
    scores = metadata.items("tokenizer.ggml.scores", float)
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(vocabulary, key=lambda piece: -scores[vocabulary[piece]])
        for cut in range(1, len(piece))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]
    unknown = metadata.items("tokenizer.ggml.tokens", str)[
        metadata.get("tokenizer.ggml.unknown_token_id", int, 0)
    ]
    tokenizer = tokenizers.Tokenizer(
        models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    # Newer files say where a space is put in. In older ones, it follows every special token too.
    scheme_key = "tokenizer.ggml.metaspace.prepend_scheme"
    metadata.expect(scheme_key, "always", "first", "never")
    scheme = metadata.text(scheme_key, "")
    prefixed = metadata.flag("tokenizer.ggml.add_space_prefix", True) and scheme != "never"
    steps: list[normalizers.Normalizer] = [normalizers.NFC()] * metadata.flag(_COMPOSES, False)
    if scheme and prefixed:
        tokenizer.pre_tokenizer = Metaspace(_SPACE, scheme, split=False)
    else:
        steps += [normalizers.Prepend(_SPACE)] * prefixed + [normalizers.Replace(" ", _SPACE)]
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        + [decoders.Strip(" ", left=1)] * prefixed
    )
    return tokenizer
