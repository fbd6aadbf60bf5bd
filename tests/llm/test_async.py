import asyncio
import threading

import pytest

from plancha import LLM, AsyncEngineArgs, AsyncLLM, PlanchaError, RequestError, SamplingParams
from plancha.sampling_params import RequestOutputKind
from tests.support.encoders import TEXTS
from tests.support.servers import wait_until

LONG = SamplingParams(max_tokens=1000, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tiny_model):
    with AsyncLLM.from_engine_args(AsyncEngineArgs(tiny_model, speculation=False)) as llm:
        yield llm


async def collect(stream):
    return [output async for output in stream]


def test_streams_of_each_kind_run_together_and_add_up_to_the_blocking_answer(llm, tiny_model):
    def params(**more):
        return SamplingParams(n=2, seed=1, max_tokens=6, logprobs=1, ignore_eos=True, **more)

    async def main():
        streams = [llm.generate("hi", params(output_kind=kind)) for kind in RequestOutputKind]
        return await asyncio.gather(*map(collect, streams))

    cumulative, deltas, [final] = asyncio.run(main())
    expected = LLM(tiny_model).generate("hi", params())[0].outputs
    assert cumulative[-1].outputs == final.outputs == expected
    assert [each.finished for each in cumulative] == [False] * 11 + [True]
    assert sum(len(each.token_ids) for each in cumulative[2].outputs) == 3
    second = [piece for output in deltas for piece in output.outputs if piece.index == 1]
    assert "".join(each.text for each in second) == expected[1].text
    assert [each.token_ids for each in second] == [[token] for token in expected[1].token_ids]


@pytest.fixture
def held(llm):
    """The engine takes one step, and the rest only once this is set."""
    backend, gate, steps = llm._generator.engine.backend, threading.Event(), []
    run = backend.run
    backend.run = lambda batch: (steps.append(1), len(steps) < 2 or gate.wait()) and run(batch)
    yield gate
    gate.set()
    del backend.run


@pytest.mark.parametrize("way", ["abort", "cancel", "close"])
def test_a_request_can_be_ended_and_frees_its_pages(llm, held, way):
    async def main():
        await anext(stream := llm.generate("hi", LONG, "mine"))
        with pytest.raises(RequestError, match="'mine' is running"):
            await anext(llm.generate("hi", LONG, "mine"))
        if way == "abort":
            await llm.abort("mine")
            assert (await collect(stream))[-1].outputs[0].finish_reason == "abort"
        elif way == "cancel":
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(collect(stream), 0.01)
        else:
            await stream.aclose()
        held.set()
        return await collect(
            llm.chat([{"role": "user", "content": "hi"}], SamplingParams(max_tokens=1), "mine")
        )

    assert asyncio.run(main())[-1].finished
    wait_until(lambda: llm._generator.engine.cache.pool.usage == 0)


def test_it_pools_and_closes(tiny_embedder):
    async def main():
        async with AsyncLLM(tiny_embedder) as llm:
            results = await asyncio.gather(llm.embed(TEXTS), llm.score("a", TEXTS))
        with pytest.raises(PlanchaError, match="closed"):
            await llm.embed("a")
        return results

    threads, blocking = {*threading.enumerate()}, LLM(tiny_embedder)
    for ours, theirs in zip(
        asyncio.run(main()), [blocking.embed(TEXTS), blocking.score("a", TEXTS)], strict=True
    ):
        assert [each.outputs for each in ours] == [each.outputs for each in theirs]
    assert not [each for each in {*threading.enumerate()} - threads if each.name == "engine"]
