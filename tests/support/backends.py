"""Running models on the native back end directly."""

from plancha._native import instruction_sets
from plancha.backends.cpu.backend import CpuBackend
from plancha.backends.cpu.plan import CpuPlan
from plancha.graph.ops import record

INSTRUCTION_SETS = instruction_sets()


def native(
    model, instruction_set=INSTRUCTION_SETS[0], threads=2, pages=80, max_tokens=256, layout=None
):
    """It has so many pages for each layer group, and those of one recurrent state."""
    plan = CpuPlan(record(model), layout)
    return CpuBackend(
        plan,
        pages=pages * len(plan.kv.windows) + plan.state.pages,
        max_tokens=max_tokens,
        threads=threads,
        instruction_set=instruction_set,
    )
