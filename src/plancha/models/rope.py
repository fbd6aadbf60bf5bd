"""Rotary position embeddings, and the ways in which models stretch them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from plancha.errors import ModelError, brief
from plancha.graph.layers import Rope
from plancha.weights.formats import Floats
from plancha.weights.settings import Settings


def read_scaling(config: Settings) -> Settings:
    """The RoPE settings in one place. Older configs keep some of them at the top."""
    newer = config.section("rope_parameters")
    scaling = config.section(_scaling_key(config))
    for layer_type in ("full_attention", "sliding_attention"):
        scaling.expect(layer_type)
    at_top = {key: config.values.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    scaling = Settings(
        scaling.origin, at_top | {"rope_type": scaling.text("type", "default")} | scaling.values
    )
    # transformers would drop this base without a word.
    if "rope_theta" in newer and newer.number("rope_theta") != scaling.number("rope_theta", 10_000):
        raise ModelError(
            f"{config.origin} has both rope_scaling and rope_parameters, "
            "with different values of rope_theta; keep only one"
        )
    original = "original_max_position_embeddings"  # of the two, transformers takes that at the top
    return scaling.with_changes({original: config.values[original]} if original in config else {})


def scaling_by_type(config: Settings, layer_type: str, default: Mapping[str, Any]) -> Settings:
    """For a config that has a section for each type of layer."""
    sections = config.section("rope_parameters")
    config.expect("rope_scaling", {})
    own = sections.get(layer_type, dict) if sections.values else default
    return read_scaling(Settings(config.origin, {"rope_parameters": own}))


def _scaling_key(config: Settings) -> str:
    return "rope_scaling" if config.section("rope_scaling").values else "rope_parameters"


def with_overrides(config: Settings, overrides: Mapping[str, Any]) -> Settings:
    """Users write RoPE's old keys, which newer configs and GGUF files keep in one section."""
    config, asked = config.with_changes(overrides), Settings("hf_overrides", overrides)
    if not ("rope_theta" in asked or "rope_scaling" in asked):
        return config
    own = config.section("rope_parameters").values
    if "full_attention" in own or "text_config" in config:
        raise ModelError("this model has several RoPEs: override the section that holds them")
    theta = {"rope_theta": asked.values.get("rope_theta", own.get("rope_theta"))}
    theta = {key: value for key, value in theta.items() if value}
    section = config.section(_scaling_key(config)).values
    section = section | theta if "rope_theta" in asked else theta | section
    return config.with_changes({"rope_scaling": None, "rope_parameters": section})


def build_rope(
    scaling: Settings, head_dim: int, positions: int, context: int | None
) -> tuple[Rope, int]:
    """The rotation, and how many positions it serves.

    `positions` is the config's limit, and `context` is the user's, if they set one.
    """
    part = int(head_dim * scaling.number("partial_rotary_factor", 1))
    is_proportional = scaling.text("rope_type", "default") == "proportional"
    turned = head_dim if is_proportional else scaling.size("rotary_dim", part)
    if turned % 2 or turned > head_dim:
        raise ModelError(f"{scaling.origin} would turn {turned} of {head_dim} dimensions")
    base, magnitude = scaling.number("rope_theta", 10_000), 1.0
    exponents = np.arange(0, turned, 2, dtype=np.float32) / np.float32(turned)
    frequencies: Floats = np.reciprocal(np.float32(base) ** exponents)

    # LongRoPE has gone by three names, one of them "yarn".
    match "longrope" if "long_factor" in scaling else scaling.text("rope_type", "default"):
        case "default":
            scaling.expect("attention_factor", 1)
        case "linear":
            frequencies /= scaling.number("factor")
        case "proportional":  # the pairs are those of a whole head, but only the first turn
            frequencies /= scaling.number("factor", 1)
            frequencies[part // 2 :] = 0
        case "llama3":
            frequencies = _llama3(frequencies, scaling)
        case "yarn":
            original = scaling.size("original_max_position_embeddings", positions)
            factor = scaling.number("factor", positions / original)
            frequencies = _yarn(frequencies, scaling, base, original, factor)
            magnitude = scaling.number("attention_factor", _yarn_magnitude(scaling, factor))
            positions = max(positions, int(original * factor))
        case "longrope":
            # transformers switches factors as a sequence outgrows the original context, which
            # would change keys that are already cached. Here the context length decides, once.
            original = max(2, scaling.size("original_max_position_embeddings"))
            stretch = math.log(max(1, scaling.number("factor", positions / original)), original)
            magnitude = scaling.number("attention_factor", math.sqrt(1 + stretch))
            is_long = (context or 0) > original
            frequencies /= _divisors(scaling, "long_factor" if is_long else "short_factor", turned)
            positions = positions if is_long else min(positions, original)
        case other:
            raise ModelError(f"{scaling.origin} asks for unsupported RoPE scaling: {brief(other)}")
    if "divisors" in scaling:  # how GGUF stores Llama 3's scaling
        frequencies /= _divisors(scaling, "divisors", turned)
    return Rope(head_dim, frequencies, magnitude), positions


def _divisors(scaling: Settings, key: str, turned: int) -> Floats:
    divisors = scaling.items(key, float)
    if len(divisors) != turned // 2 or not all(0 < each < 1e38 for each in divisors):
        raise scaling.wrong(key, f"{turned // 2} positive numbers")
    return np.array(divisors, np.float32)


def _yarn(
    frequencies: Floats, scaling: Settings, base: float, original: int, factor: float
) -> Floats:
    """Like Llama 3's, but the blend is even in a pair's number, not in its frequency."""
    if base <= 1:
        raise scaling.wrong("rope_theta", "more than 1")
    pairs = len(frequencies)
    fast, slow = (
        pairs * math.log(original / (2 * math.pi * scaling.number(key, turns)), base)
        for key, turns in (("beta_fast", 32), ("beta_slow", 1))
    )
    if scaling.flag("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    edges = [max(fast, 0), min(slow, 2 * pairs - 1) + 1e-9]
    return np.asarray(frequencies * np.interp(np.arange(pairs), edges, [1, 1 / factor]), np.float32)


def _yarn_magnitude(scaling: Settings, factor: float) -> float:
    growth = 0.1 * math.log(max(1, factor))
    if scaling.values.get("mscale") and scaling.values.get("mscale_all_dim"):
        return (1 + growth * scaling.number("mscale")) / (
            1 + growth * scaling.number("mscale_all_dim")
        )
    return 1 + growth


def _llama3(frequencies: Floats, scaling: Settings) -> Floats:
    """Slow down those that turned few times over the original context, blending in between."""
    turns = frequencies * scaling.size("original_max_position_embeddings") / (2 * math.pi)
    edges = [scaling.number("low_freq_factor"), scaling.number("high_freq_factor")]
    slowing = np.interp(turns, edges, [1 / scaling.number("factor"), 1])
    return np.asarray(frequencies * slowing, np.float32)
