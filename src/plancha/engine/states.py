"""Telling a back end where a sequence's recurrent state is."""

from plancha.backends.batch import State
from plancha.kv.manager import KvCacheManager
from plancha.kv.sequence import Sequence


def plan_state(
    cache: KvCacheManager, sequence: Sequence, end: int, drafts: int = 0
) -> State | None:
    """For a chunk that runs up to `end` and is then committed, with some drafts after that."""
    if not sequence.state:
        return None
    return State(sequence.state, cache.plan_checkpoints(sequence, end), drafts)
