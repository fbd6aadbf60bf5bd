"""Choosing a device for the wgpu back end, fitting its limits, and losing it."""

import gc
import resource

import httpx
import psutil
import pytest

from plancha import LLM, ModelError, PlanchaError, SamplingParams
from plancha.backends.cpu.backend import CpuBackend
from plancha.backends.wgpu import device as devices
from plancha.backends.wgpu import loader, sizing
from plancha.backends.wgpu.device import Device, shared_device
from tests.support.encoders import write_encoder
from tests.support.engine_checks import engine_of
from tests.support.loading import load_generator
from tests.support.models import random_tokens, write_model
from tests.support.servers import serving, wait_until
from tests.support.shaders import plant

pytestmark = pytest.mark.usefixtures("gpu_adapter")
on_software = pytest.mark.usefixtures("software_adapter")
GREEDY = SamplingParams(temperature=0, max_tokens=5, logprobs=1, ignore_eos=True)


def answer(llm):
    return llm.generate(random_tokens(90), GREEDY)[0].outputs[0].logprobs


@pytest.fixture
def software_adapter(gpu_adapter):
    if gpu_adapter.kind != "software":
        pytest.skip("it watches a software adapter's memory")


@pytest.fixture
def own_device(monkeypatch):
    """Opens one that the next models take, with some of its adapter's fields changed."""

    def open_(**changes):
        device = Device()
        monkeypatch.setattr(devices, "_shared", {"auto": device})
        return device.open(device.find("auto")._replace(**changes))

    return open_


@pytest.fixture
def posing(monkeypatch):
    """Makes the usual device tell of other properties than it has."""
    device = shared_device("auto")
    return lambda **fields: monkeypatch.setattr(
        device, "adapter", device.adapter._replace(**fields)
    )


def test_auto_takes_no_adapter_of_any_kind(tiny_model, posing):
    assert type(engine_of(LLM(tiny_model)).backend) is CpuBackend
    posing(kind="discrete")
    assert type(engine_of(LLM(tiny_model)).backend) is CpuBackend


def test_a_device_is_chosen_by_its_name(tiny_model):
    name = shared_device("auto").adapter.name
    assert engine_of(LLM(tiny_model, device=name)).backend.device is shared_device("auto")
    with pytest.raises(ModelError, match=f"no device 'vulkan99'; it has {name}"):
        LLM(tiny_model, device="vulkan99")
    with pytest.raises(ModelError, match=f"device {name} cannot be used with the cpu back end"):
        LLM(tiny_model, backend="cpu", device=name)


def test_a_missing_extra_or_driver_is_one_line(tiny_model, monkeypatch):
    monkeypatch.setattr(devices, "_shared", {})
    for name in ("VK_DRIVER_FILES", "VK_ICD_FILENAMES"):
        monkeypatch.setenv(name, "none.json")
    with pytest.raises(ModelError, match="finds no Vulkan or Metal device"):
        LLM(tiny_model, backend="wgpu")
    monkeypatch.setattr(loader, "find_spec", lambda _: None)
    with pytest.raises(ModelError, match=r"pip install 'plancha\[wgpu\]'"):
        LLM(tiny_model, backend="wgpu")


@pytest.mark.parametrize(
    ("fields", "options", "reason"),
    [
        ({"bindings": 8}, {}, "gives a shader 8 buffers"),
        ({"has_f16": False}, {"dtype": "half"}, "dtype cannot be float16"),
        ({"workgroup_bytes": 3200}, {}, "room for heads of 4 dimensions"),
    ],
)
def test_a_device_that_falls_short_is_refused(tiny_model, posing, fields, options, reason):
    posing(**fields)
    with pytest.raises(ModelError, match=reason):
        LLM(tiny_model, backend="wgpu", **options)


def test_low_limits_cut_the_weights_the_pool_and_the_steps(tmp_path, own_device, caplog):
    """wgpu itself refuses a binding beyond the limit."""
    folder = write_model(tmp_path, vocab_size=1000, intermediate_size=700)
    expected = answer(LLM(folder, backend="wgpu"))
    own_device(binding_bytes=200_000)
    llm = LLM(folder, backend="wgpu", max_num_batched_tokens=64, kv_cache_memory_bytes=1 << 30)
    program = engine_of(llm).backend.program
    assert max(len(each.slabs) for each in program.matrices.values()) > 1
    assert len(program.pool.buffers) == 2 * 8 and 17 < program.settings.rows < 64
    assert "Lowering max_num_batched_tokens" in caplog.text
    assert "Lowering kv_cache_memory_bytes" in caplog.text
    assert answer(llm) == expected
    with pytest.raises(ModelError, match="lower max_model_len"):
        LLM(write_encoder(tmp_path / "encoder"), backend="wgpu")


def test_a_cards_cache_takes_a_share_of_what_it_gives(tiny_model, posing, monkeypatch):
    posing(kind="discrete")
    monkeypatch.setattr(sizing, "_MOST_MEMORY", 512 << 20)
    half, more = (
        engine_of(LLM(tiny_model, backend="wgpu", gpu_memory_utilization=share)).backend.kv_bytes
        for share in (0.55, 0.6)
    )
    assert more - half == pytest.approx(0.05 * (512 << 20), rel=0.01)
    with pytest.raises(ModelError, match=r"do not fit the 204\.8 MiB"):
        LLM(tiny_model, backend="wgpu", gpu_memory_utilization=0.4)


def limit_memory(device, spare):
    """A software adapter's memory is its process's."""
    size = psutil.Process(device.process.pid).memory_info().vms + spare
    resource.prlimit(device.process.pid, resource.RLIMIT_AS, (size, size))


def test_an_integrated_gpus_cache_is_fitted_to_what_it_may_have(tmp_path, posing, monkeypatch):
    folder = write_model(tmp_path, max_position_embeddings=1 << 20)
    posing(kind="integrated")
    monkeypatch.setattr(Device, "free_bytes", lambda _, most: min(most, 384 << 20))
    with pytest.raises(ModelError, match=r"do not fit the 384\.0 MiB"):
        LLM(folder, backend="wgpu", kv_cache_memory_bytes=1 << 30)
    assert 50 << 20 < engine_of(LLM(folder, backend="wgpu")).backend.kv_bytes < 100 << 20


@on_software
def test_exhausted_memory_is_measured_and_named_and_the_device_goes_on(tiny_model, own_device):
    device = own_device()
    expected = answer(llm := LLM(tiny_model, backend="wgpu"))
    limit_memory(device, 450 << 20)
    assert device.call("free_bytes", 1 << 40) == 384 << 20
    with pytest.raises(ModelError, match="the GPU has run out of memory; lower kv_cache_memory"):
        LLM(tiny_model, backend="wgpu", kv_cache_memory_bytes=1 << 30)
    assert answer(llm) == expected


@on_software
def test_memory_that_runs_out_in_a_step_fails_the_health_check(tmp_path, own_device):
    device = own_device()
    generator = load_generator(write_model(tmp_path, vocab_size=120_000), backend="wgpu")
    body = {"model": "tiny", "prompt": random_tokens(190), "prompt_logprobs": 1}
    with serving(generator) as url:
        limit_memory(device, 30 << 20)
        replies = httpx.post(f"{url}/v1/completions", json=body), httpx.get(f"{url}/health")
    assert [each.status_code for each in replies] == [500, 503]
    assert all("the GPU has run out of memory" in each.text for each in replies)


@on_software
def test_a_closed_or_dropped_model_gives_its_memory_back(tiny_model, own_device):
    device = own_device()
    driver, sizes = psutil.Process(device.process.pid), []
    for _ in range(2):
        with LLM(tiny_model, backend="wgpu", kv_cache_memory_bytes=400 << 20):
            sizes.append(driver.memory_info().rss)
        assert driver.memory_info().rss < sizes[-1] - (300 << 20)
    LLM(tiny_model, backend="wgpu", kv_cache_memory_bytes=400 << 20)
    gc.collect()
    device.call("adapters")
    assert driver.memory_info().rss < sizes[-1] - (300 << 20)


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_lost_device_fails_the_health_check_and_says_so(tiny_model, own_device, is_busy):
    device, body = own_device(), {"model": "tiny", "prompt": "a", "ignore_eos": True}
    with serving(load_generator(tiny_model, backend="wgpu")) as url:
        assert httpx.get(f"{url}/health").status_code == 200
        if is_busy:
            long = body | {"stream": True, "max_tokens": 1000}
            with httpx.stream("POST", f"{url}/v1/completions", json=long) as reply:
                next(lines := reply.iter_lines())
                device.process.kill()
                assert "the GPU was lost" in "".join(lines)
        device.process.kill()
        wait_until(lambda: httpx.get(f"{url}/health").status_code == 503)
        for reply in httpx.get(f"{url}/health"), httpx.post(f"{url}/v1/completions", json=body):
            assert reply.status_code == 503 and "the GPU was lost" in reply.text
    assert shared_device("auto") is not device


def test_wgpus_abort_ends_only_the_driver_and_its_cause_is_told(tiny_model, own_device):
    """A submission that uses a destroyed buffer takes the path that one to a lost device does."""
    device = own_device()
    llm = LLM(tiny_model, backend="wgpu")
    device.call("release", [engine_of(llm).backend.program.pool.buffers[0].number])
    with pytest.raises(PlanchaError, match=r"GPU was lost: Error in wgpuQueueSubmit.*destroyed"):
        answer(llm)
    assert device.failure()


def test_tilings_that_differ_give_way_to_one(tiny_model, monkeypatch, caplog):
    expected = answer(LLM(tiny_model, backend="wgpu"))
    plant(monkeypatch, "many_rows", "(block + 1) % settings.span == 0 || ", "")
    llm = LLM(tiny_model, backend="wgpu")
    assert engine_of(llm).backend.has_one_tiling and "tilings differ" in caplog.text
    assert answer(llm) == expected


@pytest.mark.parametrize(
    ("new", "reason"),
    [("sum / total + f32(batch[ROWS])", "depend on the batch"), ("sqrt(-total)", "not numbers")],
)
def test_a_device_whose_bits_cannot_be_trusted_is_refused(tiny_model, monkeypatch, new, reason):
    plant(monkeypatch, "merge", "sum / total", new)
    with pytest.raises(ModelError, match=reason):
        LLM(tiny_model, backend="wgpu")
