"""Each image tower, on random weights."""

import logging
from unittest.mock import Mock

import pytest

from plancha import LLM, ModelError, RequestError, SamplingParams
from plancha.engine.speculation.costs import StepCosts
from plancha.errors import PlanchaError
from plancha.text.beams import BeamSearch
from tests.support.loading import load_generator
from tests.support.models import edited_copy, load_transformers
from tests.support.speculation import FixedCosts
from tests.support.vision import (
    TOWERS,
    asking,
    assert_sees_as_transformers,
    picture,
    transformers_inputs,
    write_seeing_model,
)

PARAMS = SamplingParams(seed=1, max_tokens=40, ignore_eos=True, logprobs=3)


@pytest.fixture(scope="module", params=TOWERS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def folder(name, tmp_path_factory):
    return write_seeing_model(tmp_path_factory.mktemp(name), name)


def ask(llm, *chats, params=PARAMS):
    return llm.chat(list(chats), params, use_tqdm=False)


def prompt_of(generator, chat):
    return generator.encode(generator.render(chat), add_special_tokens=False)


def scores(results):
    return [each.outputs[0].logprobs for each in results]


def test_matches_transformers(name, folder):
    llm, model = LLM(folder), load_transformers(folder)
    for pieces in (
        [picture(), "What is this?"],
        ["x" * 200, picture(50, 170, 1), "and", picture(33, 31, 2)],
    ):
        inputs = transformers_inputs(folder, name, *pieces)
        assert_sees_as_transformers(llm, model, asking(*pieces), *inputs)


def test_pictures_of_any_shape_take_the_tokens_that_transformers_gives_them(name, folder):
    generator = load_generator(folder)
    for size in [(4, 4), (5, 400), (640, 480), (97, 96), (333, 7), (96, 64), (17, 64)]:
        pieces = [picture(*size)]
        ours = prompt_of(generator, asking(*pieces))
        assert ours == transformers_inputs(folder, name, *pieces)[0]


def test_same_bits_in_company_in_any_chunks_from_the_cache_and_after_preemption(folder):
    first, second = picture(seed=1), picture(60, 90, 2)
    chats = [
        asking("x" * 40, first, "a"),
        asking("x" * 40, second, "a"),
        asking("x" * 40, first, "b", second),
        asking("only words"),
        asking(first, first),
    ]
    apart = LLM(folder, enable_prefix_caching=False, speculation=False, threads=1)
    expected = [scores(ask(apart, each))[0] for each in chats]
    longest = max(len(each.prompt_token_ids) for each in ask(apart, *chats)) + 40
    backend = apart._generator.engine.backend
    pages = len(backend.windows) * -(-longest // 32) + backend.state_pages
    tight = LLM(
        folder,
        max_num_batched_tokens=23,
        max_model_len=longest,
        kv_cache_memory_bytes=pages * backend.page_bytes,
    )
    for llm in (LLM(folder), tight):
        assert scores(ask(llm, *chats)) == expected
        assert scores(ask(llm, *chats[::-1])) == expected[::-1]
    engine = tight._generator.engine
    [request] = engine.prepare(prompt_of(tight._generator, chats[2]), PARAMS)
    engine.add(request)
    while request.generated < 5:
        engine.step()
    engine.scheduler.preempt(request)
    assert engine.cache.pool.forget()
    while engine.has_work:
        engine.step()
    assert request.tokens[request.prompt_length :] == [next(iter(each)) for each in expected[2]]


def test_another_image_with_the_same_text_shares_no_page_from_its_start(folder):
    llm, opening = LLM(folder), "x" * 70
    images = [picture(seed=seed) for seed in (1, 2, 1)]
    first, other, again = (ask(llm, asking(opening, x, "y" * 70))[0] for x in images)
    assert first.prompt_token_ids == other.prompt_token_ids
    assert scores([other]) != scores([first]) == scores([again])
    assert (
        other.num_cached_tokens <= 64 < len(first.prompt_token_ids) - 64 < again.num_cached_tokens
    )
    # Nor does a prompt that has an image's tokens, and no image.
    [bare] = llm.generate(first.prompt_token_ids, PARAMS, use_tqdm=False)
    assert bare.num_cached_tokens <= 64 and llm._generator.engine.sight.encoded == 2


def test_a_tower_runs_only_for_images_that_neither_cache_has(tiny_seer):
    llm = LLM(tiny_seer)
    sight = llm._generator.engine.sight
    ask(llm, asking(picture(), "a" * 40))
    ask(llm, asking("moved", picture()))
    assert sight.encoded == 1
    sight._cache.clear()
    ask(llm, asking(picture(), "a" * 40, picture(seed=5)))
    assert sight.encoded == 2


def test_many_requests_with_images_are_all_answered(tiny_seer):
    llm, params = (
        LLM(tiny_seer, max_num_seqs=3),
        SamplingParams(seed=1, max_tokens=2, logprobs=0, n=2),
    )
    chats = [asking(picture(seed=seed)) for seed in range(24)]
    assert scores(ask(llm, *chats, params=params))[-1:] == scores(
        ask(LLM(tiny_seer), chats[-1], params=params)
    )
    assert llm._generator.engine.sight.encoded == 24


def test_pages_of_images_come_from_the_disk_and_from_peers(tiny_seer, tmp_path):
    chat, other = (
        asking("x" * 40, picture(seed=seed), "y" * 40, picture(), "z" * 40) for seed in (1, 2)
    )
    peer = {"kv_peer_key": "sixteen letters!"}
    with LLM(tiny_seer, kv_disk_dir=tmp_path, kv_peer_address="127.0.0.1:0", **peer) as holder:
        [first], address = ask(holder, chat), str(holder._generator.engine.cache.tiers.address)
        asker = LLM(tiny_seer, kv_peers=[address], **peer)
        [fetched], [unlike] = ask(asker, chat), ask(asker, other)
    [stored] = ask(reader := LLM(tiny_seer, kv_disk_dir=tmp_path), chat)
    for each in (fetched, stored):
        assert (
            scores([each]) == scores([first])
            and each.num_cached_tokens > len(each.prompt_token_ids) - 33
        )
    assert unlike.num_cached_tokens == 32 and not reader._generator.engine.sight.encoded


def test_an_images_own_word_in_the_text_is_only_text(tiny_seer):
    generator = load_generator(tiny_seer)
    prompt = prompt_of(generator, asking("<image>", picture(), "<image>"))
    spans = [span for image in prompt.images for span in image.spans]
    assert (
        len(prompt.images) == 1 and prompt.count(prompt[spans[0].start]) == sum(map(len, spans)) + 2
    )


def test_beams_keep_their_images(tiny_seer):
    generator = load_generator(tiny_seer)
    prompt = prompt_of(generator, asking(picture()))
    choices = generator.prepare(prompt, SamplingParams(n=2, max_tokens=2))
    assert BeamSearch(generator, choices, 1).probes()[0].request.prompt.images == prompt.images


def test_a_failure_in_a_tower_ends_only_its_request(tiny_seer, monkeypatch):
    llm = LLM(tiny_seer)
    with (
        monkeypatch.context() as patch,
        pytest.raises(PlanchaError, match="could not be encoded: no room"),
    ):
        patch.setattr(
            llm._generator.engine.sight.vision, "embed", Mock(side_effect=MemoryError("no room"))
        )
        ask(llm, asking(picture()))
    assert scores(ask(llm, asking(picture()))) == scores(ask(LLM(tiny_seer), asking(picture())))


def test_flags_size_images_and_leave_the_tower_out(tiny_seer):
    def length(**options):
        return len(ask(LLM(tiny_seer, **options), asking(picture()))[0].prompt_token_ids)

    small = {"size": {"longest_edge": 64}}
    assert (
        length(mm_processor_kwargs={"do_image_splitting": False})
        < length(mm_processor_kwargs=small)
        < length()
    )
    with pytest.raises(ModelError, match="max_pixels, but this model takes size"):
        LLM(tiny_seer, mm_processor_kwargs={"max_pixels": 1})
    for options in ({"language_model_only": True}, {"limit_mm_per_prompt": {"image": 0}}):
        with pytest.raises(RequestError, match="images are turned off"):
            length(**options)
    with pytest.raises(RequestError, match="needs the cpu back end"):
        length(backend="torch", device="cpu", max_model_len=512, kv_cache_memory_bytes=1 << 22)


def test_a_tower_that_cannot_be_loaded_leaves_the_text(tiny_seer, tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        llm = LLM(edited_copy(tiny_seer, tmp_path, scale_factor=4))
    assert "Images are off" in caplog.text and ask(llm, asking("words"))
    with pytest.raises(RequestError, match="could not be loaded"):
        ask(llm, asking(picture()))


def test_q8_stays_near(tiny_seer):
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=5)
    [exact], [rounded] = (
        scores(ask(LLM(tiny_seer, quantization=q), asking(picture()), params=params))[0]
        for q in (None, "q8")
    )
    best = next(iter(exact))
    assert 0 < abs(exact[best].logprob - rounded[best].logprob) < 0.1


def test_a_model_s_own_copy_drafts_after_an_image(folder):
    chat = asking("Look.", picture(200, 120), "Well?")
    llm = LLM(folder, speculative_config={"method": "self"})
    speculator = llm._generator.engine.speculator
    speculator.costs, speculator.sources[-1].drafter.costs = FixedCosts(), StepCosts(0, 0, 0)
    assert ask(llm, chat)[0].outputs == ask(LLM(folder), chat)[0].outputs
    assert sum(speculator.stats.accepted_at) > 15
