"""What comes of a request's parameters is worked out once, however many sequences it has."""

import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plancha import RequestError, SamplingParams, StructuredOutputsParams
from plancha.engine.bad_phrases import BadPhrases
from plancha.engine.inputs import RequestSpec
from tests.support.scripted import scripted_generator

TOKENS = st.lists(st.integers(0, 2), max_size=6)


@given(st.lists(TOKENS.filter(len), max_size=8), TOKENS, TOKENS)
def test_a_token_is_banned_if_it_would_end_a_phrase_within_the_output(phrases, prompt, output):
    expected = {
        token
        for token in range(3)
        if any([*output, token][-len(phrase) :] == phrase for phrase in phrases)
    }
    assert set(BadPhrases(phrases).banned(prompt + output, len(prompt))) == expected


@pytest.mark.parametrize(
    "field",
    [
        {"logit_bias": dict.fromkeys(range(259), 1.5)},
        {"allowed_token_ids": range(259)},
        {"bad_words": [f"word {at}" for at in range(100)]},
        {"structured_outputs": StructuredOutputsParams(regex="[a-z]+")},
    ],
    ids=lambda field: next(iter(field)),
)
def test_a_field_costs_many_prompts_little_more_memory_than_none(field):
    generator = scripted_generator([1])

    def held(**fields):
        generator.prepare([5], SamplingParams(**fields))
        tracemalloc.start()
        try:
            groups = generator.prepare_all([[5]] * 512, RequestSpec(SamplingParams(**fields)))
            return tracemalloc.get_traced_memory()[0] / len(groups)
        finally:
            tracemalloc.stop()

    assert held(**field) - held() < 1000


def test_bad_words_are_limited_in_all():
    with pytest.raises(RequestError, match="102400 bytes, and the limit is 65536"):
        scripted_generator([1]).prepare([5], SamplingParams(bad_words=["é" * 512] * 100))
