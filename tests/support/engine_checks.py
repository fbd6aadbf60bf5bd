"""Parity and invariance for a GPU's back end, on whichever device and dtype the options name."""

import numpy as np
import torch

from plancha import LLM, SamplingParams
from plancha.kv.manager import pages_needed
from tests.support.logits import all_logits, answers
from tests.support.models import (
    load_transformers,
    log_softmax,
    random_tokens,
    transformers_logprobs,
)
from tests.support.parity import assert_matches_transformers

ROOMY = {"max_model_len": 640, "kv_cache_memory_bytes": 256 << 20, "max_num_seqs": 8}


def load(folder, **options):
    return LLM(folder, **{"backend": "torch", "threads": 1} | ROOMY | options)


def engine_of(llm):
    return llm._generator.engine


def check_parity_in_float32(folder, device):
    prompts = [random_tokens(length, length) for length in (1, 40, 330)]
    ours, theirs = load(folder, device=device, dtype="float32"), load_transformers(folder)
    assert_matches_transformers(ours, theirs.to(device), prompts)


def check_parity_in_16_bits(folder, backend, length=330):
    """Ours strays from transformers in float32 at most twice as far as it does itself in our type.

    The median token decides, as at any other a router's near tie may go the other way.
    """
    tokens, device = random_tokens(length), backend.device

    def theirs(dtype):
        return transformers_logprobs(load_transformers(folder, dtype).to(device.target), tokens)

    def stray(logprobs):
        return np.median(np.abs(logprobs - exact).mean(axis=1))

    exact = theirs(torch.float32)
    ours = stray(log_softmax(all_logits(backend, tokens, (length - 30, 1, 9))))
    allowed = stray(theirs(device.dtype))
    assert ours <= 2 * allowed, f"logprobs are off by {ours:.4f}, and theirs by {allowed:.4f}"


def crowd():
    """Jobs that share prefixes up to the edges of pages and segments."""
    lengths = [300, 290, 70, 256, 3, 300]
    sampling = {"max_tokens": 110, "top_p": 0.9, "logprobs": 2, "ignore_eos": True}
    return [
        (random_tokens(shared) + random_tokens(5, seed), SamplingParams(seed=seed, **sampling))
        for seed, shared in enumerate(lengths)
    ]


def check_invariance(folder, has_host_tier=True, **options):
    """In company, preempted, from either tier and in graphs, the bits are as when alone."""
    uncached = load(folder, enable_prefix_caching=False, enforce_eager=True, **options)
    jobs, backend = crowd(), engine_of(uncached).backend
    pages = pages_needed(backend.windows, 640, 37, 32) + 2 * backend.state_pages
    one_context = pages * backend.page_bytes
    host_bytes = 60 * (len(backend.windows) + backend.state_pages) * backend.page_bytes
    cramped = {"kv_cache_memory_bytes": one_context, "kv_host_bytes": host_bytes}
    if not has_host_tier:
        del cramped["kv_host_bytes"]
    with uncached, load(folder, max_num_batched_tokens=37, **cramped, **options) as llm:
        lone, crowded = engine_of(uncached), engine_of(llm)
        together = answers(crowded, jobs, range(len(jobs)))
        assert together == [answers(lone, [job])[0] for job in jobs]
        assert crowded.scheduler.preemptions and bool(crowded.cache.restored) == has_host_tier
