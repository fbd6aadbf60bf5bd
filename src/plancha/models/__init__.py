"""Architectures, each written once against `Ops`."""

from collections.abc import Callable

from plancha.errors import ModelError, brief
from plancha.graph.ops import Model
from plancha.models.bert import Bert, DistilBert, Mpnet, Roberta
from plancha.models.deepseek_v3 import DeepseekV3, Glm4MoeLite
from plancha.models.gemma3 import EmbeddingGemma, Gemma3
from plancha.models.gemma4 import Gemma4
from plancha.models.gpt2 import Gpt2
from plancha.models.gpt_oss import GptOss
from plancha.models.granite import Granite, GraniteHybrid
from plancha.models.lfm2 import Lfm2, Lfm2Moe
from plancha.models.lfm3 import Lfm3
from plancha.models.llama import Llama
from plancha.models.ministral3 import Ministral3
from plancha.models.mistral import Mistral
from plancha.models.modernbert import ModernBert
from plancha.models.nemotron_h import NemotronH
from plancha.models.nomic_bert import NomicBert
from plancha.models.olmo3 import Olmo3
from plancha.models.parameters import Parameters
from plancha.models.phi3 import Phi3
from plancha.models.qwen2 import Qwen2
from plancha.models.qwen3 import Qwen3
from plancha.models.qwen3_5 import Qwen35, Qwen35Moe
from plancha.models.qwen3_moe import Qwen3Moe, Qwen3VlMoe
from plancha.models.qwen4 import Qwen4, Qwen4Moe
from plancha.models.smollm3 import SmolLm3
from plancha.models.whisper import Whisper
from plancha.weights.checkpoint import Checkpoint
from plancha.weights.settings import Settings

# By model_type. Each takes a config, the weights, and the context length that the user has set.
Architecture = Callable[[Settings, Parameters, int | None], Model]
ENCODERS: dict[str, Architecture] = {
    "bert": Bert,
    "camembert": Roberta,
    "distilbert": DistilBert,
    "modernbert": ModernBert,
    "mpnet": Mpnet,
    "nomic_bert": NomicBert,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
}
ARCHITECTURES: dict[str, Architecture] = {
    "deepseek_v3": DeepseekV3,
    "gemma3_text": Gemma3,
    "gemma4_text": Gemma4,
    "gemma4_unified_text": Gemma4,
    "glm4_moe_lite": Glm4MoeLite,
    "gpt2": Gpt2,
    "gpt_oss": GptOss,
    "granite": Granite,
    "granitemoehybrid": GraniteHybrid,
    "lfm2": Lfm2,
    "lfm2_moe": Lfm2Moe,
    "lfm3": Lfm3,
    "llama": Llama,
    "ministral3": Ministral3,
    "mistral": Mistral,
    "nemotron_h": NemotronH,
    "olmo3": Olmo3,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_5_moe_text": Qwen35Moe,
    "qwen3_5_text": Qwen35,
    "qwen3_moe": Qwen3Moe,
    "qwen3_next": Qwen35Moe,
    "qwen3_vl_moe_text": Qwen3VlMoe,
    "qwen3_vl_text": Qwen3,
    "qwen4_exp_text": Qwen4Moe,
    "qwen4_moe_text": Qwen4Moe,
    "qwen4_text": Qwen4,
    "smollm3": SmolLm3,
    "whisper": Whisper,
}
# Each with the type of its text part, if the config names none.
MULTIMODAL = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "idefics3": "llama",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "qwen4": "qwen4_text",
    "qwen4_exp": "qwen4_exp_text",
    "qwen4_moe": "qwen4_moe_text",
    "smolvlm": "llama",
}
# Settings that would change the maths of any architecture, each with the values that do not.
_UNSUPPORTED: dict[str, list[object]] = {
    "is_causal": [True],
    "llama_4_scaling": [{}],
    "use_bidirectional_attention": [False, "vision"],
}


def build_model(
    checkpoint: Checkpoint,
    quantization: str | None = None,
    context: int | None = None,
    *,
    needs_head: bool = True,
) -> Model:
    """Check a checkpoint against its architecture. No matrix is read until a back end asks."""
    config = text_config(checkpoint.name, checkpoint.config)
    parameters = Parameters(checkpoint, quantization, needs_head)
    architecture = _encoder(config) or ARCHITECTURES[config.text("model_type")]
    model = architecture(config, parameters, context)
    parameters.check_all_used()
    return model


def text_config(name: str, whole: Settings) -> Settings:
    """That of the model's text, or the refusal of an architecture that cannot be run."""
    config = whole
    if usual_type := MULTIMODAL.get(whole.text("model_type")):
        config = whole.section("text_config").with_defaults({"model_type": usual_type})
        if whole.flag("tie_word_embeddings", usual_type == "mistral"):
            config = config.with_changes({"tie_word_embeddings": True})
        elif "tie_word_embeddings" in whole:
            config = config.with_defaults({"tie_word_embeddings": False})
    if _encoder(config):
        return config
    if (model_type := config.text("model_type")) not in ARCHITECTURES:
        raise ModelError(
            f"{name} has the unsupported architecture {brief(model_type)}; "
            f"supported: {', '.join(sorted([*ARCHITECTURES, *ENCODERS, *MULTIMODAL]))}"
        )
    for each in (whole, config):
        for key, neutral in _UNSUPPORTED.items():
            each.expect(key, *neutral)
        if ARCHITECTURES[model_type] is not Gemma4:
            each.expect("per_layer_config", {})
    return config


def is_encoder(config: Settings) -> bool:
    return _encoder(config) is not None


def transcribes(config: Settings) -> bool:
    return config.text("model_type") == "whisper"


def _encoder(config: Settings) -> Architecture | None:
    model_type = config.text("model_type")
    if model_type == "gemma3_text" and config.values.get("use_bidirectional_attention") is True:
        return EmbeddingGemma
    return ENCODERS.get(model_type)
