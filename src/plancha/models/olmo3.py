"""OLMo 3: norms after the blocks and not before, and one norm over all heads."""

from dataclasses import replace
from typing import Any, ClassVar

from plancha.graph.layers import Rope
from plancha.models.blocks import Attention, Residual
from plancha.models.llama import Llama
from plancha.models.rope import read_scaling, scaling_by_type
from plancha.weights.settings import Settings


class Olmo3(Llama):
    defaults: ClassVar[dict[str, Any]] = {
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "sliding_window": 4096,
    }

    def read_rope(self) -> tuple[Rope, int]:
        """Only the full layers' is scaled."""
        config, dim = self.config, self.heads.dim
        if "full_attention" in config.section("rope_parameters"):
            full, local = (
                scaling_by_type(config, f"{x}_attention", {}) for x in ("full", "sliding")
            )
        else:
            full = read_scaling(config)
            local = Settings(full.origin, {"rope_theta": full.number("rope_theta")})
        self.local_rope, _ = self.rope_from(local, dim)
        return self.rope_from(full, dim)

    def layer(self, name: str, index: int) -> list[Residual]:
        mlp = self.mlp(f"{name}.mlp", index)
        return [
            Residual(None, self.mixer(name, index), self.norm(f"{name}.post_attention_layernorm")),
            Residual(None, mlp, self.norm(f"{name}.post_feedforward_layernorm")),
        ]

    def slides(self, index: int) -> bool:
        return (index + 1) % 4 != 0

    def attention(self, name: str, index: int) -> Attention:
        attention = super().attention(name, index)
        query_norm = self.norm(f"{name}.q_norm", attention.query.weight.rows)
        key_norm = self.norm(f"{name}.k_norm", attention.key.weight.rows)
        rope = self.local_rope if attention.state.window else self.rope
        return replace(attention, head_norms=(query_norm, key_norm), rope=rope)
