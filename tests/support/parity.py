"""What it means to match transformers."""

import numpy as np

from plancha import SamplingParams
from tests.support.models import transformers_logprobs

NEAR_TIE = 0.02
LOGPROB_TOLERANCE = 0.03


def assert_matches_transformers(llm, model, prompts, new_tokens=16, **options):
    """Our greedy tokens are theirs, but for near ties, and our five best logprobs are too.

    Theirs are found by feeding them our tokens, so that a near tie does not end the comparison.
    Returns the largest gap between logprobs, and how many tokens differed.
    """
    params = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, logprobs=5)
    largest_gap, differing = 0, 0
    for result in llm.generate(prompts, params, **options):
        ours = result.outputs[0]
        assert len(ours.token_ids) == new_tokens
        rows = transformers_logprobs(
            model, result.prompt_token_ids + ours.token_ids[:-1], new_tokens
        )
        gap, count = assert_scores_match(ours, rows)
        largest_gap, differing = max(largest_gap, gap), differing + count
    return largest_gap, differing


def assert_scores_match(ours, rows):
    largest_gap, differing = 0, 0
    for token, scores, theirs in zip(ours.token_ids, ours.logprobs, rows, strict=True):
        assert theirs.max() - theirs[token] <= NEAR_TIE, "another token was clearly better"
        gap = np.abs(theirs[list(scores)] - [each.logprob for each in scores.values()]).max()
        assert gap <= LOGPROB_TOLERANCE, "the logprobs differ"
        largest_gap, differing = max(largest_gap, gap), differing + (theirs.argmax() != token)
    return largest_gap, differing
