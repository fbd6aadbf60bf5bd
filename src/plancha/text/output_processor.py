"""Turning an engine's outputs into the deltas of choices, on its client's thread."""

import logging
from collections.abc import Callable, Iterable, Sequence

from plancha.engine.engine import Engine
from plancha.engine.request import Output, Request
from plancha.engine.thread import EngineThread, Step
from plancha.errors import first_line
from plancha.text.choice import Choice, Delta

logger = logging.getLogger(__name__)


class OutputProcessor:
    """It starts the engine's thread. What that reports is to be passed to `process`."""

    def __init__(self, engine: Engine, report: Callable[[Step | Exception], object]) -> None:
        self.thread = EngineThread(engine, report)
        self.unfinished: dict[Request, Choice] = {}

    def add(self, choices: Sequence[Choice]) -> None:
        self.unfinished |= {choice.request: choice for choice in choices}
        self._tell(self.thread.engine.add, choices)

    def abort(self, choices: Iterable[Choice]) -> list[Choice]:
        """Returns those that had not already finished."""
        if aborted := [each for each in choices if self.unfinished.pop(each.request, None)]:
            self._tell(self.thread.engine.abort, aborted)
        return aborted

    def process(self, step: Step) -> list[Delta]:
        deltas = []
        for output in step.outputs:
            if choice := self.unfinished.get(output.request):  # or it ran on past a stop string
                deltas.append(delta := _advance(choice, output))
                if output.finish_reason:
                    del self.unfinished[output.request]
                elif delta.finish_reason:
                    self.abort([choice])
        self.thread.acknowledge()
        return deltas

    def _tell(self, method: Callable[[Request], None], choices: Sequence[Choice]) -> None:
        requests = [choice.request for choice in choices]
        self.thread.call(lambda: list(map(method, requests)))


def _advance(choice: Choice, output: Output) -> Delta:
    try:
        return choice.advance(output)
    except Exception as error:  # it touched only this choice, so the others can go on
        logger.exception("A request's output could not be turned into text")
        return choice.fail(first_line(error))
