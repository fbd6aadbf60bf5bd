"""EAGLE-3: a decoder layer that reads a token beside three of the target's states before it."""

from collections.abc import Sequence

from plancha.graph.layers import AttentionState
from plancha.graph.nodes import Value
from plancha.graph.ops import Ops
from plancha.models.blocks import Attention
from plancha.models.drafters.base import Recursive, side_by_side
from plancha.models.drafters.separate import Separate
from plancha.models.llama import Llama
from plancha.models.parameters import Parameters
from plancha.weights.settings import Settings

_TAPS = "eagle_aux_hidden_state_layer_ids"


class Eagle3(Recursive, Separate):
    def __init__(self, config: Settings, weights: Parameters, target: Llama) -> None:
        Separate.__init__(self, config, weights, target)
        config, count = (
            config.with_changes(config.section("eagle_config").values),
            len(target.layers),
        )
        self._taps = self.checked_taps(config.items(_TAPS, int, [2, count // 2, count - 3]))
        self.feature_width, tapped = self.width, len(self._taps) * target.width
        self._fuse = weights.linear("fc", self.width, tapped)
        self._input_norm = self._tap_norms = None
        if config.flag("norm_before_fc", False):
            self._input_norm = self.norm("input_norm", tapped)
        if config.flag("fc_norm", False):
            names = (f"fc_norm.{at}" for at in range(len(self._taps)))
            self._tap_norms = [self.norm(name, target.width) for name in names]
        self._hidden_norm = self.norm("model.layers.0.hidden_norm")
        self._norms_residual = config.flag("norm_before_residual", False)
        self._norms_feature = config.flag("norm_output", False)

    def attention(self, name: str, index: int) -> Attention:
        """The first layer's input is twice as wide."""
        heads, inputs = self.heads, self.width * (1 if index else 2)
        query, key, value = (
            self.weights.linear(f"{name}.{role}_proj", count * heads.dim, inputs)
            for role, count in zip("qkv", (heads.queries, heads.kv, heads.kv), strict=True)
        )
        output = self.weights.linear(f"{name}.o_proj", self.width, query.weight.rows)
        state = AttentionState(heads.kv, heads.dim, heads.dim**-0.5, self.window(index))
        attention = Attention(query, key, value, output, self.paired(state), self.rope)
        return self.with_head_norms(attention, name)

    def feature(self, ops: Ops, residuals: Sequence[Value]) -> Value:
        parts = [residuals[tap] for tap in self._taps]
        x = side_by_side(
            ops, [*map(ops.norm, parts, self._tap_norms)] if self._tap_norms else parts
        )
        return ops.linear(ops.norm(x, self._input_norm) if self._input_norm else x, self._fuse)

    def advance(self, ops: Ops, previous: Value) -> Value:
        first, *rest = (block for layer in self.layers for block in layer)
        assert first.before
        token = ops.norm(ops.embed(self.embedding), first.before)
        hidden = ops.norm(previous, self._hidden_norm)
        x = first.block(
            ops, ops.join(token, hidden, 1), hidden if self._norms_residual else previous
        )
        for block in rest:
            x = block(ops, x)
        return ops.norm(x, self.final_norm) if self._norms_feature else x

    def read_out(self, ops: Ops, feature: Value) -> Value:
        x = feature if self._norms_feature else ops.norm(feature, self.final_norm)
        return self.target_logits(ops, x)
