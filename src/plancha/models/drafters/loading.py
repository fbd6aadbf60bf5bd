"""Finding a drafter's files, and fitting them to the model that it is to serve."""

from plancha.errors import ModelError
from plancha.graph.ops import Model
from plancha.models.drafters.base import Recursive
from plancha.models.drafters.dflash import DFlash
from plancha.models.drafters.eagle import Eagle3
from plancha.models.drafters.mtp import can_have_mtp, read_mtp
from plancha.models.llama import Llama
from plancha.models.parameters import Parameters
from plancha.models.qwen4 import Qwen4
from plancha.weights.checkpoint import Checkpoint, GgufCheckpoint
from plancha.weights.side_files import find_side_file


def method_of(checkpoint: Checkpoint) -> str:
    """The one that a drafter's files are for."""
    if isinstance(checkpoint, GgufCheckpoint):
        return "mtp" if checkpoint.only_drafts else "draft_model"
    config = checkpoint.config
    names = [config.text("speculators_model_type", ""), *config.items("architectures", str, [])]
    if names[0] in ("mtp", "eagle3", "dflash", "dflash2"):
        return names[0].removesuffix("2")
    config.expect("speculators_model_type")
    if any("DFlash" in name for name in names):
        return "dflash"
    is_eagle = "draft_vocab_size" in config or any("Eagle3" in name for name in names)
    return "eagle3" if is_eagle else "draft_model"


def read_separate(
    method: str, checkpoint: Checkpoint, quantization: str | None, target: Model
) -> Eagle3 | DFlash:
    if (found := method_of(checkpoint)) != method:
        raise ModelError(f"{checkpoint.name} is for the method {found}, and not for {method}")
    if not isinstance(target, Llama) or isinstance(target, Qwen4):
        raise ModelError(f"the method {method} cannot be used with this architecture")
    weights = Parameters(checkpoint, quantization, needs_head=True)
    drafter = (Eagle3 if method == "eagle3" else DFlash)(checkpoint.config, weights, target)
    weights.check_all_used()
    return drafter


def find_mtp(checkpoint: Checkpoint, model: Model, side: Checkpoint | None) -> Recursive | None:
    """The head in `side`, or else in the checkpoint, or else in a GGUF file beside it."""
    if not (isinstance(model, Llama) and can_have_mtp(model)):
        return None
    if not side:
        if own := read_mtp(model):
            return own
        if not (
            isinstance(checkpoint, GgufCheckpoint) and (path := find_side_file(checkpoint, "mtp"))
        ):
            return None
        side = GgufCheckpoint(path)
    if isinstance(side, GgufCheckpoint) != isinstance(checkpoint, GgufCheckpoint):
        raise ModelError("a model and its MTP head must both be GGUF files, or neither")
    if isinstance(side, GgufCheckpoint):
        side.config = checkpoint.config  # it has too few tensors to imply one
    model.weights.ignore(r"(model\.)?mtp")
    for name, tensor in side.tensors().items():
        if name.startswith("mtp"):
            model.weights.put(name, tensor)
    return read_mtp(model)
