"""Rebuilding a tokenizer from a GGUF file's metadata."""

from dataclasses import dataclass
from enum import IntEnum

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, processors
from tokenizers.pre_tokenizers import ByteLevel, Digits, Metaspace, PreTokenizer, Sequence, Split

from plancha.errors import ModelError, brief
from plancha.text.encoder_tokenizers import SPACE, bert_frame, gguf_unigram, gguf_word_piece
from plancha.weights.settings import Settings


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _by_word(digits: str, letters: str = r"\p{L}") -> str:
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|\p{{N}}{digits}|{signs}|{_SPACES}"


def _by_case(digits: str, ending: str) -> str:
    words = rf"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class _Family:
    patterns: tuple[str, ...] = ()  # each cuts the pieces of the one before; GPT-2's if none
    single_digits: bool = False
    composes: bool = False  # normalises to NFC
    whole_words: bool = False  # takes a word from the vocabulary even if merges would not reach it
    starts_with_bos: bool = False


# A file names its pre-tokenizer without describing it, and the wrong one quietly harms answers.
_LLAMA3 = _Family((_by_word("{1,3}"),), whole_words=True, starts_with_bos=True)
_QWEN2 = _Family((_by_word(""),), composes=True)
_TEKKEN = _Family((_by_case("", ""),), whole_words=True, starts_with_bos=True)
_EASTERN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
# The letters that have a case, less the scripts and blocks that DeepSeek's first list lacks.
_UNLISTED = (
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab6d"
    "\U00010570-\U000105bc\U00010d50-\U00010d85\U00016e40-\U0001df96"
)
_CASED = rf"[[\p{{Lu}}\p{{Ll}}\p{{Lt}}\x{{295}}]&&[^{_UNLISTED}]]"
_FAMILIES = {
    "dbrx": _Family(_LLAMA3.patterns),
    "deepseek-coder": _Family((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EASTERN, r"\p{N}")),
    "deepseek-llm": _Family(
        (
            r"[\r\n]",
            rf"\s?{_CASED}+",
            "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+\z",
            _EASTERN,
            r"\p{N}+",
        )
    ),
    "deepseek-r1-qwen": _QWEN2,
    "deepseek-v3": _Family(
        (
            r"\p{N}{1,3}",
            "[\u4e00-\u9fa5\u3040-\u30ff]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
            rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
        )
    ),
    "glm4": _Family(_LLAMA3.patterns, whole_words=True),
    "gpt-2": _Family(),
    "gpt-4o": _Family((_by_case("{1,3}", f"{_CONTRACTION}?"),), whole_words=True),
    "lfm2": _LLAMA3,
    "llama-bpe": _LLAMA3,
    "llama-v3": _LLAMA3,
    "llama3": _LLAMA3,
    "minicpm5": _Family((r"\p{N}{1,3}", _by_word("+")), whole_words=True),
    "modern-bert": _Family(composes=True),
    "pixtral": _TEKKEN,
    "qwen2": _QWEN2,
    "qwen35": _Family((_by_word("", r"\p{L}\p{M}"),), composes=True),
    "roberta-bpe": _Family(),
    "smaug-bpe": _Family(_LLAMA3.patterns, whole_words=True),
    "smollm": _Family(single_digits=True),
    "tekken": _TEKKEN,
}
# Aquila's files name no pre-tokenizer. They are known by this count of tokens, and have GPT-2's.
_AQUILA_TOKENS = 100_008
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
    model, starts_with_bos = metadata.text("tokenizer.ggml.model"), True
    for key in _UNSUPPORTED if model not in ("bert", "t5") else ():
        metadata.expect(f"tokenizer.ggml.{key}", False, [])
    match model:
        case "bert":
            tokenizer = gguf_word_piece(metadata, [kind == TokenType.CONTROL for kind in types])
        case "t5":
            tokenizer = gguf_unigram(metadata)
        case "gpt2":
            tokenizer, starts_with_bos = _byte_level(metadata, vocabulary)
        case "llama":
            tokenizer = _spelled_out(metadata, vocabulary, _scored_merges(metadata, vocabulary))
        case "gemma4":
            tokenizer = _spelled_out(metadata, vocabulary, _listed_merges(metadata))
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
            and tokenizer.token_to_id(piece) is not None
        ]
    )
    if model == "bert" or metadata.text("general.architecture", "").endswith("bert"):
        tokenizer.post_processor = _encoder_frame(metadata)
        return tokenizer
    template, specials = ["$A"], []
    for role, default, place in (("bos", starts_with_bos, 0), ("eos", False, 2)):
        if metadata.flag(f"tokenizer.ggml.add_{role}_token", default):
            template.insert(place, role)
            specials.append((role, metadata.get(f"tokenizer.ggml.{role}_token_id", int)))
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=specials)
    return tokenizer


def _encoder_frame(metadata: Settings) -> processors.PostProcessor:
    own = metadata.under("tokenizer.ggml.")
    first = own.get("bos_token_id", int, own.get("cls_token_id", int, 101))
    last = own.get("seperator_token_id", int, own.get("eos_token_id", int, 102))
    is_roberta = own.text("model") == "t5" or own.text("pre", "") == "roberta-bpe"
    return bert_frame(first, last, doubles=is_roberta)


def _byte_level(
    metadata: Settings, vocabulary: dict[str, int]
) -> tuple[tokenizers.Tokenizer, bool]:
    is_aquila = len(metadata.items("tokenizer.ggml.tokens", str)) == _AQUILA_TOKENS
    name = metadata.text("tokenizer.ggml.pre", "gpt-2" if is_aquila else None)
    if name not in _FAMILIES:
        raise ModelError(
            f"{metadata.origin} has the unsupported pre-tokenizer {brief(name)}; "
            f"supported: {', '.join(_FAMILIES)}"
        )
    family = _FAMILIES[name]
    tokenizer = tokenizers.Tokenizer(
        models.BPE(vocabulary, _listed_merges(metadata), ignore_merges=family.whole_words)
    )
    steps: list[PreTokenizer] = [Digits(individual_digits=True)] * family.single_digits
    steps += [Split(Regex(pattern), "isolated") for pattern in family.patterns]
    steps.append(ByteLevel(add_prefix_space=False, use_regex=not family.patterns))
    tokenizer.pre_tokenizer = Sequence(steps)
    if metadata.flag(_COMPOSES, family.composes):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, family.starts_with_bos


def _listed_merges(metadata: Settings) -> list[tuple[str, str]]:
    return [merge.partition(" ")[::2] for merge in metadata.items("tokenizer.ggml.merges", str)]


def _scored_merges(metadata: Settings, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    # SentencePiece joins whichever neighbours make the best-scoring piece, so every way of
    # cutting a piece into two others is a merge, ranked by the piece's score.
    scores = metadata.items("tokenizer.ggml.scores", float)
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(vocabulary, key=lambda piece: -scores[vocabulary[piece]])
        for cut in range(1, len(piece))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]


def _spelled_out(
    metadata: Settings, vocabulary: dict[str, int], merges: list[tuple[str, str]]
) -> tokenizers.Tokenizer:
    """As in SentencePiece, pieces are plain text with a mark for each space."""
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
        tokenizer.pre_tokenizer = Metaspace(SPACE, scheme, split=False)
    else:
        steps += [normalizers.Prepend(SPACE)] * prefixed + [normalizers.Replace(" ", SPACE)]
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        + [decoders.Strip(" ", left=1)] * prefixed
    )
    return tokenizer
