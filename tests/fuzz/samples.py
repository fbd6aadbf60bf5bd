"""Sound files for the fuzzer to damage. Each function fills a folder with a target's samples."""

import shutil

import torch

from plancha.backends.cpu.schedule import Schedule, save_schedule
from tests.support.adapters import write_adapter
from tests.support.architectures import ARCHITECTURES, write_architecture
from tests.support.calibration import write_calibration
from tests.support.gguf_files import write_gguf
from tests.support.models import write_model
from tests.weights.test_prequantized import LAYOUTS, quantised_and_decoded


def write_calibrated_model(folder):
    """The model that the samples go with, unless they are models themselves."""
    write_model(folder, num_hidden_layers=3, hidden_size=48, intermediate_size=32)
    write_calibration(folder, folder / "calibration", 256, threads=1)
    return folder


def _wide_model(folder, width):
    sizes = {"hidden_size": width, "intermediate_size": width, "num_attention_heads": 8}
    return write_model(folder.with_name("wide"), num_hidden_layers=1, **sizes)


def _new(folder):
    folder.mkdir()
    return folder


def gguf(model, folder):
    write_gguf(model, _new(folder / "floats") / "m.gguf", "F16")
    write_gguf(model, _new(folder / "split") / "m.gguf", split_max_tensors=12)
    wide = _wide_model(folder, 256)
    for types in [("Q4_0", "Q8_0"), ("Q4_K", "Q6_K"), ("Q3_K", "MXFP4")]:
        write_gguf(wide, _new(folder / types[0]) / "m.gguf", *types)


def safetensors(model, folder):
    write_model(folder / "sharded", dtype=torch.bfloat16, shard_size="200KB")
    for name in ARCHITECTURES:
        write_architecture(folder / name, name)


def prequantised(model, folder):
    wide = _wide_model(folder, 128)
    for name, (_, layout) in LAYOUTS.items():
        quantised_and_decoded(wide, folder.with_name("both"), *layout)[0].rename(folder / name)


def adapters(model, folder):
    write_adapter(model, folder / "adapter", alpha_pattern={"q_proj": 3})
    (folder / "adapter/README.md").unlink()


def calibrations(model, folder):
    shutil.copy(model / "calibration", _new(folder / "calibration") / "file.safetensors")


def schedules(model, folder):
    save_schedule(_new(folder / "schedule") / "file.json", Schedule(tile_tokens=5), "a note")


def pages(model, folder):
    for name in ("auto", "fp8", "k8v4", "int4-kmeans"):
        _new(folder / name)


def peer_replies(model, folder):
    """Pages are computed afresh, as they depend on the build."""


peer_queries = peer_replies
