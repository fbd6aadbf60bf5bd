"""Text that is tokenized in pieces has the tokens that it would have whole."""

import random
from pathlib import Path

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from plancha import RequestError
from plancha.errors import PromptTooLongError
from plancha.text import long_text
from plancha.text.tokenizer import Tokenizer
from tests.support.scripted import scripted_generator
from tests.support.texts import AWKWARD, PROSE

# Its runs of three digits depend on where a number began, however long ago.
THREE_DIGITS = (
    r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s+(?!\S)|\s+"
)
SCRAPS = [
    *AWKWARD,
    "<|im_end|>",
    "1234567" * 60,
    " " * 300,
    "it's",
    "e\u0301 ",
    "漢字。",
    "a" * 400,
]


def mixed_text(seed):
    rng = random.Random(seed)
    return "".join(rng.choice(rng.choice([SCRAPS, PROSE.splitlines(True)])) for _ in range(300))


def trained(kind):
    backend = tokenizers.Tokenizer(models.Unigram() if kind == "unigram" else models.BPE())
    backend.decoder = decoders.Metaspace()
    if kind == "whole text":  # as Llama 2's, which merges across words
        backend.normalizer = normalizers.Sequence(
            [normalizers.NFC(), normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    elif kind == "unigram":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    else:
        backend.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex(THREE_DIGITS), "isolated")
    trainer = trainers.UnigramTrainer if kind == "unigram" else trainers.BpeTrainer
    special = ["<s>", "<|im_end|>"]
    corpus = [*PROSE.splitlines(), *SCRAPS]
    backend.train_from_iterator(
        corpus, trainer(vocab_size=600, special_tokens=special, show_progress=False)
    )
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A <|im_end|>", special_tokens=[("<s>", 0), ("<|im_end|>", 1)]
    )
    return backend


@pytest.mark.parametrize("kind", ["real", "whole text", "unigram", "three digits"])
def test_pieces_join_to_the_librarys_own_tokens(kind, small_model, monkeypatch):
    monkeypatch.setattr(long_text, "PIECE_CHARACTERS", 97)
    path = Path(small_model) / "tokenizer.json"
    backend = tokenizers.Tokenizer.from_file(str(path)) if kind == "real" else trained(kind)
    tokenizer, lengths = Tokenizer(backend), []
    encode = tokenizer.encode
    tokenizer.encode = lambda text, **how: lengths.append(len(text)) or encode(text, **how)
    for seed, special in enumerate([True, False]):
        text = mixed_text(seed)
        expected = backend.encode(text, add_special_tokens=special).ids
        assert long_text.encode_in_pieces(tokenizer, text, special) == expected
        assert max(lengths) < len(text) / 4


@pytest.mark.parametrize("word", ["word ", "a"])
def test_a_prompt_far_past_the_context_is_refused_after_its_first_pieces(word):
    generator, lengths = scripted_generator([1]), []
    encode = generator.tokenizer.encode
    generator.tokenizer.encode = lambda text, **how: (
        lengths.append(len(text)) or encode(text, **how)
    )
    text = word * (2_000_000 // len(word))
    with pytest.raises(PromptTooLongError, match="maximum context length is 65536") as refusal:
        generator.encode(text, add_special_tokens=True, must_fit=True)
    assert refusal.value.length == pytest.approx(2_000_000, rel=0.01)
    assert sum(lengths) < 100_000


def test_what_cannot_be_cut_or_is_not_text_is_refused():
    generator = scripted_generator([1])
    with pytest.raises(RequestError, match="from character 0 for more than 524288 bytes"):
        generator.encode("a" * 600_000, add_special_tokens=True)
    with pytest.raises(RequestError, match="surrogate at character 40000"):
        generator.encode("a " * 20_000 + "\ud800", add_special_tokens=True)
