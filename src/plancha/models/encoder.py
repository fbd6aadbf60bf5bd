"""What encoders share."""

import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

from plancha.graph.layers import GELU, GELU_TANH, RELU, SILU, Linear, Norm
from plancha.graph.nodes import Value
from plancha.graph.ops import Ops
from plancha.models.blocks import Heads
from plancha.models.heads import Classifier, Dense, classifies
from plancha.models.parameters import Parameters
from plancha.weights.settings import Settings
from plancha.weights.tensor import Tensor

_ACTIVATIONS = {
    "gelu": GELU,
    "gelu_new": GELU_TANH,
    "gelu_pytorch_tanh": GELU_TANH,
    "relu": RELU,
    "silu": SILU,
    "swish": SILU,
}
_OLD_NORM_NAMES = {"gamma": "weight", "beta": "bias"}


class Encoder(ABC):
    # What transformers assumes where a config is silent.
    defaults: ClassVar[dict[str, Any]] = {}
    # The keys that it names in its own way, each with the usual name.
    own_keys: ClassVar[dict[str, str]] = {}
    # What is put before the tensors' names if they were saved with a head.
    wrapper: ClassVar[str]
    # The tensors of pre-training's heads, and buffers.
    unused = r"cls\.|lm_head\.|pooler\.|embeddings\.(position|token_type)_ids$"

    def __init__(self, config: Settings, weights: Parameters, context: int | None) -> None:
        given = {usual: config.values[own] for own, usual in self.own_keys.items() if own in config}
        usual = {"hidden_act": "gelu", "layer_norm_eps": 1e-12, "max_position_embeddings": 512}
        self.config = config = config.with_defaults(usual | self.defaults | given)
        for key in ("is_decoder", "add_cross_attention"):
            config.expect(key, False)
        config.expect("hidden_act", *_ACTIVATIONS)
        self.weights, self.context, self.heads = weights, context, Heads.read(config)
        self.vocab_size, self.width = config.size("vocab_size"), config.size("hidden_size")
        self.max_positions = config.size("max_position_embeddings")
        self.inner, self.depth = config.size("intermediate_size"), config.size("num_hidden_layers")
        self.activation = _ACTIVATIONS[config.text("hidden_act")]
        self.epsilon = config.number("layer_norm_eps")
        self.check_config()
        weights.rename(self.usual_name)
        self.classifier = None
        if kind := classifies(config):
            self.classifier = self.sequence_head() if kind == "Sequence" else self.token_head()
        weights.ignore(self.unused)
        self.read_layers()

    @abstractmethod
    def check_config(self) -> None:
        """Refuse what is not implemented, before the weights are downloaded."""

    @abstractmethod
    def read_layers(self) -> None: ...

    @abstractmethod
    def forward(self, ops: Ops) -> Value: ...

    @abstractmethod
    def sequence_head(self) -> Classifier: ...

    def token_head(self) -> Classifier:
        return Classifier("all", [], Dense.read(self.weights, "classifier", self.width))

    def usual_name(self, name: str) -> str:
        name = re.sub(f"^({self.wrapper})[.]", "", name)
        return re.sub(r"\b(gamma|beta)$", lambda found: _OLD_NORM_NAMES[found[0]], name)

    def table(self, name: str) -> Tensor:
        return self.weights.matrix(name, self.vocab_size, self.width, is_vocabulary=True)

    def norm(self, name: str) -> Norm:
        zeros = Tensor.holding("zeros", np.zeros(self.width, np.float32))
        weight = self.weights.tensor(f"{name}.weight", self.width)
        return Norm(weight, self.epsilon, self.weights.bias(name, self.width) or zeros)

    def smoothed(self, norm: Norm, layer: str, *names: str) -> Norm:
        return self.weights.smoothed(norm, *(f"{layer}.{name}" for name in names))

    def projections(self, fused: str, *names: str) -> list[Linear]:
        """Those of queries, keys and values, which may be stored as one."""
        parts = self.heads.projections(*names)
        self.weights.unfuse(fused, parts, self.width)
        return [self.weights.linear(name, len(rows), self.width) for name, rows in parts.items()]
