"""A grammar that is slow, huge or broken harms only its own request."""

import gc
import threading

import psutil
import pytest

from plancha import LLM, RequestError, SamplingParams, StructuredOutputsParams
from plancha.engine.masks import Masks
from plancha.text import grammar
from tests.support.hard_grammars import AMBIGUOUS, COSTLY, DEEP
from tests.support.models import byte_ids
from tests.support.scripted import scripted_generator
from tests.support.servers import wait_until

[A] = byte_ids("a")


@pytest.fixture(scope="module")
def generator():
    return scripted_generator([A])


def prepare(generator, form, **params):
    structured = StructuredOutputsParams(**form)
    return generator.prepare([5], SamplingParams(structured_outputs=structured, **params))


def text_of(generator, choices):
    return "".join(delta.text for delta in generator.run(choices))


def processes(generator):
    return psutil.Process(generator._grammars._process.pid).children()


@pytest.mark.parametrize("name", DEEP | COSTLY)
def test_a_hard_grammar_is_compiled_or_refused_and_the_next_works(generator, name):
    try:
        [choice] = prepare(generator, (DEEP | COSTLY)[name])
    except RequestError as error:
        assert "too complex" in str(error) or "too big" in str(error)
    else:
        assert name in DEEP and any(choice.request.constraint.allowed())
    assert text_of(generator, prepare(generator, {"regex": "a+"}, max_tokens=3)) == "aaa"


def test_masks_that_grow_ever_slower_end_their_request(generator, monkeypatch):
    monkeypatch.setattr(grammar, "MAX_GRAMMAR_SECONDS", 0.1)
    monkeypatch.setattr(grammar, "MASK_SECONDS", 0.001)
    [choice] = prepare(generator, AMBIGUOUS, max_tokens=60_000)
    constraint = choice.request.constraint
    for _ in range(5000):
        constraint.accept(A)
        if not any(constraint.allowed()):
            break
    assert "more CPU time" in constraint.failure


def test_a_request_holds_a_process_only_while_it_runs(generator):
    gc.collect()
    # The engine runs some steps ahead of its reader, and must not reach the end.
    choices = prepare(generator, {"regex": "a+"}, n=3, max_tokens=1000)
    wait_until(lambda: not processes(generator))
    deltas = generator.run(choices)
    while next(deltas).choice.generated < 3:
        pass
    assert len(processes(generator)) == 1
    deltas.close()
    wait_until(lambda: not processes(generator))


def test_the_process_for_grammars_is_started_again_if_it_dies(generator):
    prepare(generator, {"regex": "a+"})
    generator._grammars._process.kill()
    generator._grammars._process.wait()
    assert text_of(generator, prepare(generator, {"regex": "a+"}, max_tokens=3)) == "aaa"


class Stuck:
    """Its second mask comes only once it is released, and its third is an exception."""

    failure, forced = None, ()

    def __init__(self):
        self.released, self.tokens = threading.Event(), 0

    def copy(self):
        return self

    def accept(self, token):
        self.tokens += 1

    def allowed(self):
        if self.tokens == 1:
            self.released.wait()
        if self.tokens == 2:
            raise ZeroDivisionError("broken")
        return b"\xff" * 64


def test_a_slow_mask_delays_and_a_broken_one_ends_only_its_own_request(tiny_model):
    generator = LLM(tiny_model)._generator
    params = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)
    slow, plain = (generator.prepare([token], params)[0] for token in (5, 6))
    [slow.request.constraint] = Masks.for_sequences(stuck := Stuck(), 1, 300)
    deltas = generator.run([slow, plain])
    try:
        next(delta for delta in deltas if delta.finish_reason)
        assert (slow.generated, plain.generated) == (1, 20)
    finally:
        stuck.released.set()
    with pytest.raises(RequestError, match="grammar could not be followed: broken"):
        list(deltas)
    assert slow.generated == 2
    assert text_of(generator, generator.prepare([6], params))
