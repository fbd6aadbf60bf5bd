"""Pipeline parallelism: cutting a trace between its layers."""

from collections.abc import Callable
from itertools import accumulate

from plancha.backends.cpu.trace import Op, Trace, Value


def keep_layers(
    trace: Trace, layers: range, receive: Callable[..., None], send: Callable[..., None]
) -> None:
    """The two functions are given the activations that cross into the stage, and out of it."""
    ops = trace.ops
    born: dict[Value, int] = {}
    for index, op in reversed(list(enumerate(ops))):
        born |= dict.fromkeys(op.values, index)
    changes = [0] * (len(ops) + 1)
    for value, index in born.items():
        changes[index + 1] += value.width
        changes[value.last_use + 1] -= value.width
    widths = list(accumulate(changes))  # of all that is alive before each op
    attentions = [index for index, op in enumerate(ops) if op.method.startswith("attend")]

    def cut(layer: int) -> int:
        """Where the least has to be sent, which is just before the layer's first norm."""
        if layer in (0, len(attentions)):
            return layer and len(ops)
        return min(range(attentions[layer], attentions[layer - 1], -1), key=widths.__getitem__)

    def crossing(function: Callable[..., None], at: int) -> list[Op]:
        alive = [value for value in born if born[value] < at <= value.last_use]
        return [Op("exchange", (function, *alive))] if alive else []

    start, stop = cut(layers.start), cut(layers.stop)
    trace.narrow([*crossing(receive, start), *ops[start:stop], *crossing(send, stop)])
