"""The multi-token prediction (MTP) heads of Qwen3.5 to Qwen4, DeepSeek V3 and GLM."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from plancha.graph.nodes import Value
from plancha.graph.ops import Model, Ops
from plancha.models.blocks import Attention, Residual
from plancha.models.deepseek_v3 import DeepseekV3
from plancha.models.drafters.base import Recursive, side_by_side
from plancha.models.llama import Llama
from plancha.models.parameters import Parameters
from plancha.models.qwen3_5 import Qwen35
from plancha.models.qwen4 import Qwen4, SparseAttention
from plancha.models.recurrent import DeltaNet
from plancha.weights.formats import F32, Floats

_LAYER = "mtp.layers.0"
_EMBEDDING_NORM, _HIDDEN_NORM = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"
# Qwen's names, each with DeepSeek's and speculators'.
_OTHER_NAMES = {
    "mtp.fc": ("eh_proj", "input_proj"),
    _EMBEDDING_NORM: ("enorm", "token_layernorm"),
    _HIDDEN_NORM: ("hnorm", "hidden_layernorm"),
    "mtp.norm": ("shared_head.norm", "final_layernorm"),
    "mtp.hyper_connection_mixer": ("hyper_connection_mixer",),
}


def can_have_mtp(model: Model) -> bool:
    return isinstance(model, Qwen35 | DeepseekV3)


def read_mtp(model: Llama) -> Recursive | None:
    """The first head, if the checkpoint has any. It is used again for each further guess."""
    weights = model.weights
    weights.move("model.mtp.", "mtp.")
    weights.move("mtp_layers.", "mtp.layers.")
    for name, others in _OTHER_NAMES.items():
        for other in others:
            weights.move(f"{_LAYER}.{other}.", f"{name}.")
    if f"{_HIDDEN_NORM}.weight" not in weights:
        return None
    return _StreamsMtp(model) if isinstance(model, Qwen4) else _Mtp(model)


def _read_layer(model: Llama) -> list[Residual]:
    """Like the model's last one that attends. It is never sparse, which only alters guesses."""
    blocks = (layer[0].block for layer in model.layers)
    index = max((at for at, x in enumerate(blocks) if not isinstance(x, DeltaNet)), default=0)
    mixer, mlp = model.layer(_LAYER, len(model.layers) if isinstance(model, DeepseekV3) else index)
    if isinstance(block := mixer.block, DeltaNet):
        raise model.weights.error("has an MTP head, but no layer that attends")
    attention = block.attention if isinstance(block, SparseAttention) else cast(Attention, block)
    return [replace(mixer, block=replace(attention, state=Recursive.paired(attention.state))), mlp]


class _Mtp(Recursive):
    def __init__(self, model: Llama) -> None:
        self.vocab_size, self.max_positions = model.vocab_size, model.max_positions
        self._model, self.feature_width = model, model.width
        self._norms = model.norm(_EMBEDDING_NORM), model.norm(_HIDDEN_NORM)
        self._join = model.weights.linear("mtp.fc", model.width, 2 * model.width)
        self._layer, self._final_norm = _read_layer(model), model.norm("mtp.norm")

    def feature(self, ops: Ops, residuals: Sequence[Value]) -> Value:
        return ops.norm(residuals[-1], self._model.final_norm)

    def advance(self, ops: Ops, previous: Value) -> Value:
        token, hidden = map(ops.norm, (ops.embed(self._model.embedding), previous), self._norms)
        x = ops.linear(ops.join(token, hidden, 1), self._join)
        for block in self._layer:
            x = block(ops, x)
        return ops.norm(x, self._final_norm)

    def read_out(self, ops: Ops, feature: Value) -> Value:
        return ops.linear(feature, self._model.head)


class _StreamsMtp(Recursive):
    """Qwen4's, whose feature is all of the residual streams."""

    def __init__(self, model: Qwen4) -> None:
        self.vocab_size, self.max_positions = model.vocab_size, model.max_positions
        self._model, self.feature_width = model, model.streams * model.width
        hidden_norm = model.norm(_HIDDEN_NORM, self.feature_width, model.streams)
        self._norms = model.norm(_EMBEDDING_NORM), hidden_norm
        if "mtp.fc.weight" not in model.weights:
            _join_projections(model.weights, model.width)
        self._join = model.weights.linear("mtp.fc", model.width, 2 * model.width)
        names = (f"{_LAYER}.{part}_hyper_connection" for part in ("attn", "mlp"))
        self._layer = list(zip(map(model.connection, names), _read_layer(model), strict=True))
        self._mixer = model.connection("mtp.hyper_connection_mixer", injects=False)

    def feature(self, ops: Ops, residuals: Sequence[Value]) -> Value:
        return residuals[-1]

    def advance(self, ops: Ops, previous: Value) -> Value:
        token, hidden = map(ops.norm, (ops.embed(self._model.embedding), previous), self._norms)
        width = token.width
        streams = (
            ops.linear(ops.join(token, ops.columns(hidden, range(at, at + width)), 1), self._join)
            for at in range(0, hidden.width, width)
        )
        x = side_by_side(ops, streams)
        for connection, block in self._layer:
            x = connection.run(ops, x, block)
        return x

    def read_out(self, ops: Ops, feature: Value) -> Value:
        return ops.linear(self._mixer.mix(ops, feature)[0], self._model.head)


def _join_projections(weights: Parameters, width: int) -> None:
    """Side by side, as GGUF has them."""
    parts = [weights.tensor(f"mtp.fc_{x}.weight", width, width) for x in ("embedding", "hidden")]

    def read(start: int, stop: int) -> Floats:
        return np.hstack([part.decode(start, stop) for part in parts])

    weights.put("mtp.fc.weight", replace(parts[0], shape=(width, 2 * width), format=F32, read=read))
