"""Quantised checkpoints, against their makers' packages where those run on a CPU."""

import math

import numpy as np
import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from plancha import ModelError
from plancha.weights.checkpoint import open_checkpoint
from tests.support.architectures import write_architecture
from tests.support.backends import native
from tests.support.logits import all_logits, open_model, reference
from tests.support.models import edited_copy, mean_kl, random_tokens, write_model

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def scales(*shape, size):
    """Few enough bits that every product is exact, whatever type a package computes it in."""
    return torch.randint(4, 8, shape) / 4 * 2.0 ** round(math.log2(size))


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def nibbles_of(packed, bits=4):
    return (packed[..., None] >> torch.arange(0, 32, bits) & (1 << bits) - 1).flatten(-2)


def compressed(container, **weights):
    arguments = QuantizationArgs(**weights)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    compressor = BaseCompressor.get_value_from_registry(container)

    def make(weight):
        rows, columns = weight.shape
        grid = {
            "tensor": [1],
            "channel": [rows, 1],
            "block": [-(-rows // 128), -(-columns // 128)],
        }.get(arguments.strategy) or [rows, columns // arguments.group_size]
        state = {
            "weight": weight,
            "weight_scale": scales(*grid, size=0.2 / 2 ** (arguments.num_bits - 1)),
        }
        if container.startswith("mxfp4"):
            state["weight_scale"] = state["weight_scale"].log2().floor().exp2()
        if container.startswith("nvfp4"):
            state |= {
                "weight_scale": state["weight_scale"] * 64,
                "weight_global_scale": torch.tensor([64.0]),
            }
        if not arguments.symmetric:
            state["weight_zero_point"] = torch.randint(-3, 4, grid, dtype=torch.int8)
        stored = compressor.compress(state, scheme)
        return stored, compressor.decompress(stored, scheme)["weight"].float()

    groups = {"group_0": {"weights": weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": container,
        "config_groups": groups,
    }, make


def awq(weight):
    rows, columns = weight.shape
    stored = {
        "qweight": words(columns, rows // 8),
        "qzeros": words(columns // 128, rows // 8),
        "scales": scales(columns // 128, rows, size=0.01).half(),
    }
    codes, scale, zeros = AutoAWQConverter()._convert_gemm_module(
        stored["qweight"], stored["scales"], stored["qzeros"]
    )
    return stored, (codes - zeros.repeat_interleave(128, 1)).float() * scale.repeat_interleave(
        128, 1
    )


def gptq(bits, group_size, desc_act, checkpoint_format="gptq", key="checkpoint_format"):
    # Zero points lie near the middle code, as real ones do.
    spread, middle = (0x11, 0x55555555) if bits == 4 else (1, 0x7D7D7D7D)
    middle += 0x01010101 * spread * (checkpoint_format == "gptq_v2")

    def make(weight):
        rows, columns = weight.shape
        group_of = torch.arange(columns, dtype=torch.int32) // (
            columns if group_size < 0 else group_size
        )
        groups = int(group_of[-1]) + 1
        stored = {
            "qweight": words(columns * bits // 32, rows),
            "qzeros": (words(groups, rows * bits // 32) & 0x03030303 * spread) + middle,
            "scales": scales(groups, rows, size=0.16 / 2**bits).half(),
            "g_idx": group_of[torch.randperm(columns)] if desc_act else group_of,
        }
        zeros = nibbles_of(stored["qzeros"], bits) + (checkpoint_format == "gptq")
        offsets = nibbles_of(stored["qweight"].T, bits) - zeros[stored["g_idx"]].T
        return stored, offsets.float() * stored["scales"][stored["g_idx"]].T

    config = {"bits": bits, "group_size": group_size, key: checkpoint_format}
    return {"quant_method": "gptq"} | config, make


def block_fp8(weight):
    rows, columns = weight.shape
    codes = (weight * 512).to(torch.float8_e4m3fn)
    grid = scales(-(-rows // 128), -(-columns // 128), size=1 / 512)
    spread = grid.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
    return {"weight": codes, "weight_scale_inv": grid}, codes.float() * spread


def modelopt_nvfp4(weight):
    rows, columns = weight.shape
    codes, factors = words(rows, columns // 8), scales(rows, columns // 16, size=1)
    stored = {
        "weight": codes.view(torch.uint8),
        "weight_scale": factors.to(torch.float8_e4m3fn),
        "weight_scale_2": torch.tensor(3 / 128),
        "input_scale": torch.tensor(1.0),
    }
    return stored, E2M1[nibbles_of(codes)] * factors.repeat_interleave(16, 1) * 3 / 128


INT4, INT8, FP8 = {"num_bits": 4}, {"num_bits": 8}, {"num_bits": 8, "type": "float"}
FP4 = {"num_bits": 4, "type": "float"}
LAYOUTS = {
    "int4 by 128": (
        "INT4_128",
        compressed("pack-quantized", **INT4, strategy="group", group_size=128),
    ),
    "int4 by 64, asymmetric": (
        "INT4_32",
        compressed("pack-quantized", **INT4, strategy="group", group_size=64, symmetric=False),
    ),
    "int8 packed by 32": (
        "INT8_32",
        compressed("pack-quantized", **INT8, strategy="group", group_size=32, symmetric=False),
    ),
    "int8 by row": ("INT8_128", compressed("int-quantized", **INT8, strategy="channel")),
    "fp8 by tensor": ("FP8", compressed("float-quantized", **FP8, strategy="tensor")),
    "fp8 by row": ("FP8", compressed("float-quantized", **FP8, strategy="channel")),
    "fp8 by tile": (
        "FP8",
        compressed("float-quantized", **FP8, strategy="block", block_structure=[128, 128]),
    ),
    "nvfp4": (
        "NVFP4",
        compressed("nvfp4-pack-quantized", **FP4, strategy="tensor_group", group_size=16),
    ),
    "mxfp4": ("MXFP4", compressed("mxfp4-pack-quantized", **FP4, strategy="group", group_size=32)),
    "awq": (
        "INT4_128",
        ({"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}, awq),
    ),
    "gptq": ("INT4_128", gptq(4, 128, desc_act=False)),
    "gptq by row": ("INT4_128", gptq(4, -1, desc_act=False, checkpoint_format="gptq_v2")),
    "gptq with a format": ("INT4_128", gptq(4, 128, False, "gptq_v2", key="format")),
    "gptq reordered": ("INT4_32", gptq(4, 32, desc_act=True)),
    "gptq 8 bits": ("INT8_128", gptq(8, 128, desc_act=True)),
    "fp8 native": ("FP8", ({"quant_method": "fp8", "weight_block_size": [128, 128]}, block_fp8)),
    "nvfp4 modelopt": (
        "NVFP4",
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, modelopt_nvfp4),
    ),
    "modelopt with no method": ("NVFP4", ({"quant_algo": "NVFP4"}, modelopt_nvfp4)),
}


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    shape = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 8}
    return write_model(tmp_path_factory.mktemp("wide"), **shape)


def quantised_and_decoded(model, folder, config, make):
    """Two checkpoints: a quantised one, and one in float32 with the same values."""
    torch.manual_seed(0)
    plain, stored = load_file(model / "model.safetensors"), {}
    for name, weight in plain.items():
        if name.endswith("_proj.weight"):
            parts, plain[name] = make(weight)
            stored |= {name.removesuffix("weight") + part: value for part, value in parts.items()}
        else:
            stored[name] = weight
    folders = (
        edited_copy(model, folder / "quantised", quantization_config=config),
        edited_copy(model, folder / "plain"),
    )
    for home, tensors in zip(folders, (stored, plain), strict=True):
        save_file(
            {name: each.contiguous() for name, each in tensors.items()}, home / "model.safetensors"
        )
    return folders


def assert_runs_alike(quantised, plain):
    model, tokens = open_model(quantised), random_tokens(60)
    expected = all_logits(reference(open_model(plain)), tokens)
    assert mean_kl(expected, all_logits(reference(model), tokens)) < 1e-5
    assert mean_kl(expected, all_logits(native(model), tokens)) <= 0.002


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_keeps_its_values_and_about_its_size(wide_model, tmp_path, layout):
    format_name, (config, make) = LAYOUTS[layout]
    quantised, plain = quantised_and_decoded(wide_model, tmp_path, config, make)
    name = "model.layers.1.mlp.down_proj.weight"
    ours, theirs = (
        open_checkpoint(str(quantised)).tensors()[name],
        load_file(plain / "model.safetensors")[name],
    )
    assert ours.format.name == format_name
    order = slice(None) if ours.column_order is None else ours.column_order
    np.testing.assert_array_equal(ours.values(), theirs.numpy()[:, order])
    stored = load_file(quantised / "model.safetensors")
    assert ours.nbytes <= 1.25 * sum(t.nbytes for n, t in stored.items() if "1.mlp.down_proj" in n)
    assert_runs_alike(quantised, plain)


def test_fp8_tiles_that_overhang_the_matrix(tiny_model, tmp_path):
    assert_runs_alike(*quantised_and_decoded(tiny_model, tmp_path, *LAYOUTS["fp8 native"][1]))


def test_gpt_oss_experts_in_mxfp4(tmp_path):
    plain = write_architecture(tmp_path / "plain", "gpt_oss", num_local_experts=2)
    quantised = edited_copy(
        plain, tmp_path / "quantised", quantization_config={"quant_method": "mxfp4"}
    )
    floats = load_file(plain / "model.safetensors")
    stored = dict(floats)
    for name in [name for name in floats if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = stored[f"{name}_blocks"] = words(experts, outputs, inputs // 32, 4).view(
            torch.uint8
        )
        exponents = stored[f"{name}_scales"] = torch.randint(
            120, 123, blocks.shape[:-1], dtype=torch.uint8
        )
        floats[name] = convert_moe_packed_tensors(blocks, exponents).float().contiguous()
    save_file(stored, quantised / "model.safetensors")
    save_file(floats, plain / "model.safetensors")
    assert open_model(quantised).layers[0][1].block.experts.gates[1].weight.format.name == "MXFP4"
    assert_runs_alike(quantised, plain)


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda parts: parts.pop("scales"), "has no scales"),
        (lambda parts: parts.update(qzeros=words(1, 1)), "does not fit"),
        (lambda parts: parts["g_idx"].zero_(), "not all of one size"),
    ],
)
def test_parts_that_do_not_fit_together_are_named(wide_model, tmp_path, damage, complaint):
    config, make = LAYOUTS["gptq"][1]

    def make_damaged(weight):
        parts, values = make(weight)
        damage(parts)
        return parts, values

    with pytest.raises(ModelError, match=complaint):
        open_model(quantised_and_decoded(wide_model, tmp_path, config, make_damaged)[0])
