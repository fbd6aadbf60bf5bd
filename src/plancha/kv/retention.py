"""Which of a sequence's tokens stay in the cache, and so how many pages it holds.

Every policy attends to the prompt in full. The back end reads these fields; see backends/batch.py.
"""

import sys
from dataclasses import dataclass

USUAL_WINDOW = 4096
USUAL_SHARE = 0.2
# A share of a short prompt would leave nothing to attend to.
MIN_BUDGET = 64
# InfiniGen passes over keys that score this much less than the best.
_MARGIN = 7.0
# Nearly every head attends to the nearest tokens, so they are always fetched.
_ALWAYS_FETCHED = 16


@dataclass(frozen=True)
class Retention:
    """Everything stays."""

    prompt: int = 2**31 - 1
    recent: int = 0
    chosen: int = 0
    share: float = 0.0
    margin: float = 0.0

    def exact(self, page_tokens: int) -> int:
        """How many tokens have the keys and values that full attention gives, and may be shared."""
        return sys.maxsize

    def slots(self, computed: int, end: int, known: int) -> int:
        """What to hold for a step that computes up to `end`, out of `known` tokens."""
        return max(known, end)

    def unused(self, computed: int, page_tokens: int, pages: int) -> range:
        """Which of its `pages` no later token will read."""
        return range(0)


EVERYTHING = Retention()


class PrefixSliding(Retention):
    """The prompt, and a window of recent tokens."""

    def exact(self, page_tokens: int) -> int:
        # Whole pages only, as a part of one would be published after it had been given back.
        return (self.prompt + self.recent) // page_tokens * page_tokens

    def slots(self, computed: int, end: int, known: int) -> int:
        return max(self.prompt, end)

    def unused(self, computed: int, page_tokens: int, pages: int) -> range:
        return range(-(-self.prompt // page_tokens), (computed - self.recent + 1) // page_tokens)


class HeavyHitters(Retention):
    """H2O. Each head packs the tokens that it keeps into the first slots, so nothing is shared."""

    def exact(self, page_tokens: int) -> int:
        return 0

    def slots(self, computed: int, end: int, known: int) -> int:
        kept = min(end, self.recent + self.chosen + 1)
        return max(self.prompt, kept) if computed < self.prompt else kept

    def unused(self, computed: int, page_tokens: int, pages: int) -> range:
        kept = -(-(self.recent + self.chosen + 1) // page_tokens)
        return range(kept, pages if computed >= self.prompt else 0)


class Fetching(Retention):
    """InfiniGen. Everything stays, but each token reads only some of it."""

    def exact(self, page_tokens: int) -> int:
        return self.prompt


def retention_for(policy: str, budget: float | None, prompt: int) -> Retention:
    """A budget is a number of tokens, or a float for a share."""
    if policy == "full":
        return EVERYTHING
    if policy == "prefix-sliding":
        return PrefixSliding(prompt, recent=int(budget or USUAL_WINDOW))
    share, tokens = (0, budget) if isinstance(budget, int) else (budget or USUAL_SHARE, MIN_BUDGET)
    if policy == "h2o":
        tokens = max(tokens, int(share * prompt))
        return HeavyHitters(prompt, recent=tokens - tokens // 2, chosen=tokens // 2)
    recent = min(_ALWAYS_FETCHED, tokens - tokens // 2)
    return Fetching(prompt, recent, tokens - recent, share, _MARGIN)
