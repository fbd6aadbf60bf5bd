"""The disk tier: what it saves, and that nothing on disk can change an answer."""

import errno
import os
import random
import shutil
import stat
from pathlib import Path

import pytest
import torch

from plancha import LLM, LoRARequest, ModelError, SamplingParams
from plancha.kv.disk import DiskStore
from tests.support.adapters import write_adapter
from tests.support.models import edited_copy, random_tokens, write_model

FIXTURE = Path(__file__).parents[1] / "fixtures/kv-pages-v1"
PROMPT = random_tokens(320)
PAGE = 1000


def ask(model, folder, prompt=PROMPT, adapter=None, **options):
    """From a new engine, as after a restart: how much was cached, and the answer."""
    llm = LLM(model, kv_disk_dir=folder, **options)
    [output] = llm.generate(
        prompt, SamplingParams(seed=1, max_tokens=8, logprobs=5), lora_request=adapter
    )
    if folder:
        llm._generator.engine.cache.tiers.disk.flush()
    return output.num_cached_tokens, output.outputs[0].logprobs


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def page(number):
    return memoryview(random.Random(number).randbytes(PAGE))


def fill(store, numbers):
    for number in numbers:
        assert store.write(b"%d" % number, page(number), number)
        store.flush()


@pytest.mark.parametrize("dtype", ["auto", "int4"])
def test_pages_survive_a_restart(tiny_model, tmp_path, dtype):
    _, answer = ask(tiny_model, None, kv_cache_dtype=dtype)
    assert ask(tiny_model, tmp_path, kv_cache_dtype=dtype) == (0, answer)
    assert ask(tiny_model, tmp_path, kv_cache_dtype=dtype) == (319, answer)
    assert ask(tiny_model, tmp_path, PROMPT[:100] + [5] * 9, kv_cache_dtype=dtype)[0] == 96


def test_pages_of_anything_else_are_not_used(tiny_model, tmp_path):
    folder = tmp_path / "pages"
    ask(tiny_model, folder)
    write_adapter(tiny_model, tmp_path / "adapter")
    adapter = LoRARequest("a", 1, str(tmp_path / "adapter"))
    others = [
        (edited_copy(tiny_model, tmp_path / "rope", rope_parameters={"rope_theta": 500.0}), {}),
        (edited_copy(tiny_model, tmp_path / "norm", rms_norm_eps=1e-3), {}),
        (write_model(tmp_path / "weights", dtype=torch.bfloat16), {}),
        (tiny_model, {"quantization": "q8"}),
        (tiny_model, {"kv_cache_dtype": "int4"}),
        (tiny_model, {"kv_cache_dtype": "int4-plain"}),
        (tiny_model, {"instruction_set": "portable"}),
        (tiny_model, {"adapter": adapter}),
    ]
    assert [ask(model, folder, **options)[0] for model, options in others] == [0] * len(others)
    moved = edited_copy(tiny_model, tmp_path / "moved")
    assert ask(moved, folder, threads=3, max_num_batched_tokens=50)[0] == 319


DAMAGE = {
    "flipped bit": lambda data, other: data[:999] + bytes([data[999] ^ 1]) + data[1000:],
    "cut off": lambda data, other: data[:-1],
    "longer": lambda data, other: data + b"\0",
    "empty": lambda data, other: b"",
    "zeroed": lambda data, other: bytes(len(data)),
    "later version": lambda data, other: data[:8] + b"\2" + data[9:],
    "another page": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_pages_are_computed_again_and_replaced(tiny_model, tmp_path, damage):
    _, answer = ask(tiny_model, tmp_path)
    contents = {path: path.read_bytes() for path in files(tmp_path)}
    for (path, data), other in zip(
        contents.items(), [*contents.values()][1:] + [*contents.values()][:1], strict=True
    ):
        path.write_bytes(DAMAGE[damage](data, other))
    assert ask(tiny_model, tmp_path) == (0, answer)
    assert ask(tiny_model, tmp_path) == (319, answer)


def test_a_full_disk_is_one_warning_and_no_outage(tiny_model, tmp_path, monkeypatch, caplog):
    _, answer = ask(tiny_model, None)

    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("plancha.kv.disk._header", refuse)
    assert ask(tiny_model, tmp_path) == (0, answer)
    assert [message for message in caplog.messages if "not being saved" in message] == [
        "KV pages are not being saved: [Errno 28] No space left on device"
    ]
    assert files(tmp_path) == []


def test_the_folder_may_be_deleted_while_it_is_used(tmp_path):
    store = DiskStore(tmp_path / "pages", 100 * PAGE, b"", PAGE)
    shutil.rmtree(tmp_path / "pages")
    fill(store, [1, 2])
    assert store.read(b"2") == page(2)


def test_everything_is_private(tiny_model, tmp_path):
    ask(tiny_model, folder := tmp_path / "pages")
    modes = {stat.S_IMODE(path.stat().st_mode) for path in [folder, *folder.rglob("*")]}
    assert modes == {0o700, 0o600}


def test_two_servers_share_the_pages_and_the_cap(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    stores = [DiskStore(tmp_path, 60 * PAGE, b"", PAGE) for _ in range(2)]
    for number in range(200):
        fill(stores[number % 2], [number])
        assert stores[1 - number % 2].read(b"%d" % number) == page(number)
        assert sum(path.stat().st_size for path in files(tmp_path)) <= 60 * PAGE
    assert len(files(tmp_path)) > 45
    assert (tmp_path / "notes.txt").exists()


def test_pages_that_were_used_again_survive_a_scan(tmp_path):
    store = DiskStore(tmp_path, 40 * PAGE, b"", PAGE)
    fill(store, range(2))
    assert store.renew(b"0", 0)
    fill(store, range(2, 100))
    assert (store.read(b"0"), store.read(b"1")) == (page(0), None)


def test_a_prompt_larger_than_the_cap_keeps_its_start(tiny_model, tmp_path):
    cap = 7 * LLM(tiny_model)._generator.engine.backend.page_bytes
    ask(tiny_model, tmp_path, kv_disk_bytes=cap)
    assert ask(tiny_model, tmp_path, kv_disk_bytes=cap)[0] >= 4 * 32


def test_a_folder_that_cannot_be_used_is_named_at_start_up(tiny_model, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ModelError, match=r"cannot use kv_disk_dir: .*file"):
        LLM(tiny_model, kv_disk_dir=tmp_path / "file")


def test_version_1_is_read(tmp_path):
    shutil.copytree(FIXTURE, tmp_path / "pages")
    assert DiskStore(tmp_path / "pages", 1 << 20, b"model", 8).read(b"name") == b"8 bytes."
