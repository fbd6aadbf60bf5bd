import pytest

from plancha import LLM, ModelError, RequestError, machine
from tests.support.loading import load_generator
from tests.support.models import write_model

PAGE_BYTES = 20 << 10  # two layers of two heads, with padding


def test_the_pool_follows_the_memory_that_is_available(tiny_model, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 356 << 20)
    pool_bytes = load_generator(tiny_model).engine.backend.pages * PAGE_BYTES
    assert 48 << 20 < pool_bytes <= 50 << 20


def test_a_share_of_memory_covers_the_weights_and_the_pool(tiny_model, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 712 << 20)
    engine = load_generator(tiny_model, gpu_memory_utilization=0.5).engine
    assert 97 << 20 < engine.backend.pages * PAGE_BYTES <= 99 << 20


def test_the_logits_of_a_whole_step_are_set_aside(tmp_path, monkeypatch):
    model = str(write_model(tmp_path, vocab_size=1 << 15))
    monkeypatch.setattr(machine, "available_memory", lambda: 400 << 20)

    def pool_bytes(rows):
        generator = load_generator(model, gpu_memory_utilization=1, max_num_batched_tokens=rows)
        return generator.engine.backend.pages * PAGE_BYTES

    assert 32 << 20 < pool_bytes(256) - pool_bytes(512) < 34 << 20
    with pytest.raises(ModelError, match="working space"):
        pool_bytes(2048)


def test_a_default_context_is_lowered_aloud(tiny_model, caplog):
    llm = LLM(tiny_model, kv_cache_memory_bytes=4 * PAGE_BYTES)
    assert "Lowering max_model_len to 128" in caplog.text
    with pytest.raises(RequestError, match="maximum context length is 128 tokens"):
        llm.generate([5] * 128)


def test_a_model_too_large_for_memory_is_refused(tiny_model, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 256 << 20)
    with pytest.raises(ModelError, match=r"do not fit the 256\.0 MiB"):
        LLM(tiny_model)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"max_model_len": 1025}, "the model allows 1024"),
        ({"max_model_len": 512, "kv_cache_memory_bytes": PAGE_BYTES}, "needs 320.0 KiB"),
        ({"kv_cache_memory_bytes": 1}, "but there is 1 bytes"),
        ({"kv_cache_memory_bytes": 1 << 49}, "do not fit"),
        ({"threads": 0}, "threads must be"),
        ({"max_num_seqs": None}, "max_num_seqs must be"),
        ({"instruction_set": "mmx"}, "no 'mmx' kernels"),
        ({"quantization": "q3"}, "quantization must be one of"),
    ],
)
def test_impossible_options_are_named(tiny_model, options, complaint):
    with pytest.raises(ModelError, match=complaint):
        LLM(tiny_model, **options)
