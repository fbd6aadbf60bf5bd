"""How a model's final states become an embedding or scores, as its files describe that."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np

from plancha.errors import ModelError, brief
from plancha.graph.nodes import Project
from plancha.graph.ops import Model, record
from plancha.models import heads
from plancha.models.heads import Classifier, Dense, LayerNorm, Step
from plancha.weights.checkpoint import Checkpoint, FolderCheckpoint, GgufCheckpoint
from plancha.weights.formats import Floats
from plancha.weights.sentence_files import MODEL_FILE, TRANSFORMER_FILE, Stage
from plancha.weights.settings import Settings
from plancha.weights.tensor import Tensor

# In the order that sentence-transformers joins them, each with the end of its older key.
MODES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


@dataclass(frozen=True, kw_only=True)
class Pooler:
    width: int  # of its result
    modes: Sequence[str]  # those of MODES, whose results are joined, or else only "all"
    steps: Sequence[Step] = ()
    activation: Step = heads.unit  # which a request may turn on or off
    activates: bool = True
    labels: Sequence[str] = ()  # if it classifies
    is_trained: bool = False  # for this, unlike a chat model

    max_length: int | None = None
    lowers_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)  # prefixes, by name
    default_prompt: str = ""
    pools_prompt: bool = True
    # If its inputs go through the chat template, that template's variables.
    template_variables: Mapping[str, Any] | None = None
    pair_pattern: str = ""  # GGUF's template for a {query} and a {document}

    def finish(self, pooled: Floats) -> Floats:
        return reduce(lambda x, step: step(x), self.steps, pooled)

    def then(self, step: Dense, **changes: Any) -> "Pooler":
        return replace(self, steps=[*self.steps, step], width=len(step.weight), **changes)


def read_pooler(
    checkpoint: Checkpoint, network: Model, token_id: Callable[[str], int | None]
) -> Pooler:
    graph, config = record(network), checkpoint.config
    assert graph.hidden
    # An encoder that says nothing is pooled as sentence-transformers would pool it.
    mode = "mean" if graph.is_encoder else "lasttoken"
    pooler = Pooler(width=graph.hidden.width, modes=[mode], is_trained=graph.is_encoder)
    if words := config.items("classifier_from_token", str, []):  # vLLM's key: no, and then yes
        pooler = _with_logit_score(pooler, checkpoint, network, [*map(token_id, words[::-1])])
    elif classifier := getattr(network, "classifier", None):
        pooler = _with_classifier(pooler, classifier, config)
    if isinstance(checkpoint, GgufCheckpoint):
        return _from_gguf(pooler, checkpoint)
    stages = checkpoint.stages()
    for stage in stages if not pooler.labels else ():
        pooler = _with_stage(pooler, checkpoint, network, stage)
    if stages and not pooler.labels:
        ends_in_unit = pooler.steps[-1:] == [heads.unit]
        steps = pooler.steps[: len(pooler.steps) - ends_in_unit]
        pooler = replace(pooler, steps=steps, activates=ends_in_unit or not graph.is_encoder)
    return (
        _with_inputs(replace(pooler, is_trained=True), checkpoint)
        if stages or pooler.is_trained
        else pooler
    )


def _with_classifier(pooler: Pooler, classifier: Classifier, config: Settings) -> Pooler:
    count, names = len(classifier.output.weight), config.section("id2label")
    problem = config.text("problem_type", "")
    is_exclusive = count > 1 and problem != "multi_label_classification"
    return replace(pooler, steps=classifier.hidden).then(
        classifier.output,
        modes=[classifier.mode],
        labels=[names.text(str(at), f"LABEL_{at}") for at in range(count)],
        activation=heads.softmax if is_exclusive else heads.sigmoid,
        activates=problem != "regression",
        is_trained=True,
    )


def _with_logit_score(
    pooler: Pooler, checkpoint: Checkpoint, network: Model, tokens: Sequence[int | None]
) -> Pooler:
    """The score is the first token's logit, less that of the second if there is one."""
    head = record(network).nodes[-1]
    if not isinstance(head, Project) or head.layer.weight.column_order is not None:
        raise ModelError(f"{checkpoint.name} has no plain output head, so its logits cannot score")
    known = [token for token in tokens if token is not None and 0 <= token < network.vocab_size]
    if len(known) != len(tokens) or len(known) > 2:
        raise ModelError(f"{checkpoint.name} must score by one or two tokens of its vocabulary")
    first, *others = (head.layer.weight.decode(token, token + 1) for token in known)
    score = Classifier("lasttoken", [], Dense(first - sum(others)))
    return _with_classifier(pooler, score, Settings(checkpoint.name, {}))


def _with_stage(
    pooler: Pooler, checkpoint: FolderCheckpoint, network: Model, stage: Stage
) -> Pooler:
    if stage.kind == "Dropout":
        return pooler
    if stage.kind == "Normalize":
        return replace(pooler, steps=[*pooler.steps, heads.unit])
    config = checkpoint.settings(f"{stage.folder}/config.json", required=True)
    if stage.kind == "Pooling":
        older = [mode for mode, key in MODES.items() if config.flag(f"pooling_mode_{key}", False)]
        modes = config.items("pooling_mode", str, older or ["mean"])
        if not modes or set(modes) - MODES.keys() or pooler.steps:
            raise config.wrong("pooling_mode", f"some of {', '.join(MODES)}, ahead of any layer")
        changes: dict[str, Any] = {"pools_prompt": config.flag("include_prompt", True)}
        return replace(pooler, modes=modes, width=len(modes) * pooler.width, **changes)
    if stage.kind == "LogitScore":
        tokens = [config.get("true_token_id", int), *config.items("false_token_id", int, [])]
        return _with_logit_score(pooler, checkpoint, network, tokens)
    tensors, origin = checkpoint.stage_tensors(stage), f"{checkpoint.name}/{stage.folder}"
    if stage.kind == "LayerNorm":
        parts = (_values(origin, tensors, f"norm.{x}", pooler.width) for x in ("weight", "bias"))
        return replace(pooler, steps=[*pooler.steps, LayerNorm(next(parts), next(parts), 1e-5)])
    config.expect("use_residual", False)
    config.expect("module_input_name", "sentence_embedding")
    activation = heads.head_activation(config, "activation_function", "tanh")
    dense = _dense(origin, tensors, "linear", pooler.width, activation)
    if config.text("module_output_name", "") != "scores":
        return pooler.then(dense)
    scoring = _with_classifier(pooler, Classifier("", pooler.steps, dense), checkpoint.config)
    return replace(scoring, modes=pooler.modes)


def _with_inputs(pooler: Pooler, checkpoint: FolderCheckpoint) -> Pooler:
    model, transformer = map(checkpoint.settings, (MODEL_FILE, TRANSFORMER_FILE))
    named = model.section("prompts")
    prompts = {name: named.text(name) for name in named.values}
    if (default := model.text("default_prompt_name", "")) and default not in prompts:
        raise model.wrong("default_prompt_name", "one of its prompts")
    # transformers writes 1e30 for a tokenizer that has no limit.
    limit = checkpoint.settings("tokenizer_config.json").get("model_max_length", float, 1e30)
    length = int(min(max(limit, 1), (1 << 31) - 1))
    variables = None
    if "message" in transformer.section("modality_config"):
        variables = transformer.section("processing_kwargs").section("chat_template").values
    config = checkpoint.config
    activation = (
        model.text("activation_fn", "")
        or config.section("sentence_transformers").text("activation_fn", "")
        or config.text("sbert_ce_default_activation_function", "")
    )
    if len(pooler.labels) == 1 and activation:
        step = heads.head_activation(
            Settings(config.origin, {"activation_fn": activation}), "activation_fn", ""
        )
        is_off = step is heads.identity
        pooler = replace(pooler, activation=heads.sigmoid if is_off else step, activates=not is_off)
    return replace(
        pooler,
        max_length=transformer.size("max_seq_length", length),
        lowers_case=transformer.flag("do_lower_case", False),
        prompts=prompts,
        default_prompt=prompts.get(default, ""),
        template_variables=variables,
    )


def _from_gguf(pooler: Pooler, checkpoint: GgufCheckpoint) -> Pooler:
    pattern = checkpoint.metadata.text("tokenizer.chat_template.rerank", "")
    last = pooler.steps[-1] if pooler.steps else None
    if pattern and pooler.labels == ["yes", "no"] and isinstance(last, Dense):
        score = Dense(last.weight[:1] - last.weight[1:])
        changes = {"labels": ["LABEL_0"], "activation": heads.sigmoid, "pair_pattern": pattern}
        return replace(pooler, steps=[]).then(score, **changes)
    if pooler.labels:
        return pooler
    if mode := checkpoint.pooling_mode():
        pooler = replace(pooler, modes=[mode], is_trained=True)
    tensors = checkpoint.dense_layers()
    for name in sorted({name.rpartition(".")[0] for name in tensors}):
        pooler = pooler.then(_dense(checkpoint.name, tensors, name, pooler.width, heads.identity))
    return pooler


def _dense(
    origin: str, tensors: Mapping[str, Tensor], name: str, inputs: int, activation: Step
) -> Dense:
    stored = tensors.get(f"{name}.weight")
    outputs = max(1, stored.rows) if stored else 1
    weight, bias = _values(origin, tensors, f"{name}.weight", outputs, inputs), f"{name}.bias"
    return Dense(
        weight, _values(origin, tensors, bias, outputs) if bias in tensors else 0, activation
    )


def _values(origin: str, tensors: Mapping[str, Tensor], name: str, *shape: int) -> Floats:
    if name not in tensors or tensors[name].shape != shape:
        raise ModelError(f"{origin} does not have {brief(name)} in the shape {shape}")
    return np.asarray(tensors[name].values(), np.float32)
