"""Architectures, each written once against `Ops`."""

from collections.abc import Callable

from plancha.errors import ModelError, brief
from plancha.graph.ops import Model
from plancha.models.gemma3 import Gemma3, gemma3_multimodal
from plancha.models.gpt2 import Gpt2
from plancha.models.gpt_oss import GptOss
from plancha.models.llama import Llama
from plancha.models.mistral import Mistral
from plancha.models.parameters import Parameters
from plancha.models.phi3 import Phi3
from plancha.models.qwen2 import Qwen2
from plancha.models.qwen3 import Qwen3
from plancha.models.qwen3_moe import Qwen3Moe
from plancha.models.smollm3 import SmolLm3
from plancha.weights.checkpoint import Checkpoint
from plancha.weights.settings import Settings

# By model_type. Each takes a config, the weights, and the context length that the user has set.
ARCHITECTURES: dict[str, Callable[[Settings, Parameters, int | None], Model]] = {
    "gemma3": gemma3_multimodal,
    "gemma3_text": Gemma3,
    "gpt2": Gpt2,
    "gpt_oss": GptOss,
    "llama": Llama,
    "mistral": Mistral,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "smollm3": SmolLm3,
}
# Settings that would change the maths of any architecture, each with the value that does not.
_UNSUPPORTED: dict[str, object] = {
    "is_causal": True,
    "llama_4_scaling": {},
    "per_layer_config": {},
    "use_bidirectional_attention": False,
}


def build_model(
    checkpoint: Checkpoint,
    quantization: str | None = None,
    context: int | None = None,
    *,
    needs_head: bool = True,
) -> Model:
    """Check a checkpoint against its architecture. No matrix is read until a back end asks."""
    model_type = checkpoint.config.text("model_type")
    if model_type not in ARCHITECTURES:
        raise ModelError(
            f"{checkpoint.name} has the unsupported architecture {brief(model_type)}; "
            f"supported: {', '.join(ARCHITECTURES)}"
        )
    for config in (checkpoint.config, checkpoint.config.section("text_config")):
        for key, neutral in _UNSUPPORTED.items():
            config.expect(key, neutral)
    parameters = Parameters(checkpoint, quantization, needs_head)
    model = ARCHITECTURES[model_type](checkpoint.config, parameters, context)
    parameters.check_all_used()
    return model
