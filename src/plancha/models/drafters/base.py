"""What drafters have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Protocol

from plancha.graph.drafts import with_follower
from plancha.graph.layers import AttentionState
from plancha.graph.nodes import Graph, Value
from plancha.graph.ops import Ops, record, record_more


class Guest(Protocol):
    def graphs(self, target: Graph) -> tuple[Graph, Graph]:
        """The target's graph as it must now be, and the drafter's."""


class Trained(ABC):
    """It reads its target's residual stream.

    The target's own steps fill the drafter's part of each page. So whatever brings a page back, be
    it the prefix cache, the disk or a peer, brings that part too.
    """

    vocab_size: int
    max_positions: int

    @abstractmethod
    def follow(self, ops: Ops, residuals: Sequence[Value]) -> None:
        """Store what it needs of a token, given the target's embedding and layers' outputs."""

    @abstractmethod
    def forward(self, ops: Ops) -> Value: ...

    def graphs(self, target: Graph) -> tuple[Graph, Graph]:
        follower = record_more(target, partial(self.follow, residuals=target.residuals))
        return with_follower(target, follower), record(self, target.states)


class Recursive(Trained):
    """It takes a token with a feature of the one before, and makes that token's feature.

    The pair lies at the later token's position, so that a page depends on no token past its end.
    Position 0 has no pair.
    """

    feature_width: int

    @abstractmethod
    def feature(self, ops: Ops, residuals: Sequence[Value]) -> Value:
        """The true one."""

    @abstractmethod
    def advance(self, ops: Ops, previous: Value) -> Value:
        """The feature that it expects."""

    @abstractmethod
    def read_out(self, ops: Ops, feature: Value) -> Value:
        """The logits."""

    def follow(self, ops: Ops, residuals: Sequence[Value]) -> None:
        ops.keep_row(self.feature(ops, residuals))
        self.advance(ops, ops.previous_row(self.feature_width))

    def forward(self, ops: Ops) -> Value:
        ops.keep_row(x := self.advance(ops, ops.previous_row(self.feature_width)))
        return self.read_out(ops, ops.select(x))

    @staticmethod
    def paired(state: AttentionState) -> AttentionState:
        return replace(state, only_drafts=True, skips_first=True, index=None)


def side_by_side(ops: Ops, parts: Iterable[Value]) -> Value:
    return reduce(lambda x, y: ops.join(x, y, 1), parts)
