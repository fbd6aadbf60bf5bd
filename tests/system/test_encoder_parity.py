"""Real encoders against sentence-transformers in float32. `-s` prints the figures."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from plancha import LLM
from tests.support.encoders import vectors
from tests.support.models import SMALL, download
from tests.support.servers import launched
from tests.support.texts import AWKWARD, PROSE

MINILM, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [PROSE, *PROSE.split(". ")[:20], *AWKWARD, "Wie geht's? Ça va très bien. 你好。"]
CUT = {"truncate_prompt_tokens": -1}
EXAMPLE = Path(__file__).parents[2] / "examples/document_search.py"


def large(*names):
    return [pytest.param(name, marks=pytest.mark.large) for name in names]


@pytest.mark.parametrize(
    "name",
    [
        MINILM,
        *large(
            "sentence-transformers/all-mpnet-base-v2",
            "intfloat/e5-small-v2",
            "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
            "FacebookAI/roberta-base",
            "FacebookAI/xlm-roberta-base",
        ),
    ],
)
def test_embeddings(name):
    expected = SentenceTransformer(download(name)).encode(TEXTS, normalize_embeddings=True)
    for quantization, least in [(None, 0.9999), ("q8", 0.999)]:
        with LLM(name, quantization=quantization) as llm:
            together = vectors(llm, TEXTS, **CUT)
            assert [vectors(llm, text, **CUT)[0] for text in TEXTS] == together
        worst = (
            (together * expected.astype(float)).sum(1) / np.linalg.norm(together, axis=1)
        ).min()
        print(f"{name}, {quantization}: the lowest cosine is {worst:.6f}")
        assert worst >= least


@pytest.mark.large
def test_modernbert_on_a_long_text():
    name, texts = "answerdotai/ModernBERT-base", TEXTS
    expected = SentenceTransformer(download(name)).encode(
        texts, normalize_embeddings=True, batch_size=1
    )
    assert (vectors(LLM(name), texts) * expected).sum(1).min() >= 0.9999


@pytest.mark.parametrize("quantization", [None, *large("q8")])
def test_reranking(quantization):
    """With q8, it is the sigmoids that are within the limit. This model's own scores are logits."""
    query, llm = "What is a derivative work?", LLM(RERANKER, quantization=quantization)
    expected = CrossEncoder(download(RERANKER)).predict([(query, text) for text in TEXTS])
    ours = [each.outputs.score for each in llm.score(query, TEXTS, **CUT)]
    assert [llm.score(query, text, **CUT)[0].outputs.score for text in TEXTS] == ours
    errors = [
        float((f(torch.tensor(ours)) - f(torch.tensor(expected))).abs().max())
        for f in (torch.clone, torch.sigmoid)
    ]
    print(
        f"{RERANKER}, {quantization}: logits differ by {errors[0]:.6f}, sigmoids by {errors[1]:.6f}"
    )
    assert errors[bool(quantization)] < 0.01


@pytest.mark.parametrize(
    "name", large("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
)
def test_classes(name):
    theirs = transformers.pipeline("text-classification", download(name), top_k=None)
    found = theirs(TEXTS, truncation=True)
    expected = np.array(
        [[x["score"] for x in sorted(each, key=lambda x: x["label"])] for each in found]
    )
    errors = []
    for quantization in (None, "q8"):
        results = LLM(name, quantization=quantization).classify(TEXTS, **CUT)
        errors.append(np.abs([each.outputs.probs for each in results] - expected).max())
    print(f"{name}: probabilities differ by {errors[0]:.6f}, and with q8 by {errors[1]:.6f}")
    assert errors[0] < 0.01


def test_the_example_finds_each_of_8_documents_through_one_port(tmp_path):
    documents = {
        "How do I get my money back?": "Refunds are paid to the original card within five days.",
        "I forgot my login secret": "To reset a password, follow the link that we email to you.",
        "When can I visit?": "The shop is open from nine to five, Monday to Saturday.",
        "Do you deliver abroad?": "We ship to forty countries, and customs fees may apply.",
        "What if it breaks after a year?": "Every product has a two-year warranty against defects.",
        "Can I bring my dog?": "Pets on a lead are welcome in all our stores.",
        "Where do I leave the car?": "Free parking is available behind the main building.",
        "Are you hiring?": "Open jobs are listed on our careers page, where you can apply.",
    }
    for number, text in enumerate(documents.values()):
        (tmp_path / f"{number}.txt").write_text(text, "utf-8-sig")
    with launched(SMALL, MINILM, RERANKER) as (url, *_):
        command = [sys.executable, EXAMPLE, tmp_path, *documents, "--url", url, "--max-tokens", "4"]
        said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    sources = [line for line in said.splitlines() if line.startswith("Source: ")]
    assert sources == [f"Source: {tmp_path}/{number}.txt" for number in range(8)]
