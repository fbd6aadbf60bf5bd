"""gpt-oss: routed experts with a clamped gate, attention sinks, and alternating windows."""

from dataclasses import replace
from typing import Any, ClassVar

from plancha.graph.layers import Activation, Routing
from plancha.models.blocks import Attention, GatedMlp
from plancha.models.llama import Llama
from plancha.models.mixture import Mixture, unstack_experts


class GptOss(Llama):
    defaults: ClassVar[dict[str, Any]] = {
        "head_dim": 64,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32,
            "original_max_position_embeddings": 4096,
            "truncate": False,
        },
        "sliding_window": 128,
    }

    def slides(self, index: int) -> bool:
        return index % 2 == 0

    def attention(self, name: str, index: int) -> Attention:
        attention = super().attention(name, index)
        sinks = self.weights.tensor(f"{name}.sinks", self.heads.queries)
        return replace(attention, state=replace(attention.state, sinks=sinks))

    def mlp(self, name: str, index: int) -> Mixture:
        config, weights = self.config, self.weights
        count, inner = config.size("num_local_experts"), config.size("intermediate_size")
        activation = Activation(
            slope=config.number("swiglu_alpha", 1.702),
            limit=config.number("swiglu_limit", 7),
            shift=1,
        )
        unstack_experts(weights, f"{name}.experts", count, bare_are_transposed=True)
        mlps = []
        for expert in map(f"{name}.experts.{{}}".format, range(count)):
            alternating = {
                f"{expert}.gate_proj": range(0, 2 * inner, 2),
                f"{expert}.up_proj": range(1, 2 * inner, 2),
            }
            if config.flag("gate_and_up_alternate", True):  # GGUF puts one after the other
                weights.unfuse(f"{expert}.gate_up_proj", alternating, self.width)
            mlps.append(GatedMlp.read(weights, expert, self.width, inner, activation))
        chosen = config.size("num_experts_per_tok")
        return Mixture.of(weights, f"{name}.router", mlps, Routing(chosen, normalise=True))
