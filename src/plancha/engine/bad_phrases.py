"""Runs of tokens that an output must not have."""

from collections.abc import Iterable, Sequence


class BadPhrases:
    """A tree of the phrases read backwards, so that a step looks only at those that could end."""

    __slots__ = ("_before", "_lasts")

    def __init__(self, phrases: Iterable[Sequence[int]] = ()) -> None:
        self._before: dict[int, BadPhrases] = {}
        self._lasts: list[int] = []
        for *lead, last in phrases:
            node = self
            for token in reversed(lead):
                if token not in node._before:
                    node._before[token] = BadPhrases()
                node = node._before[token]
            node._lasts.append(last)

    def banned(self, tokens: Sequence[int], start: int) -> list[int]:
        """The tokens that would complete a phrase, in an output that begins at `start`."""
        node, at, banned = self, len(tokens) - 1, self._lasts.copy()
        while at >= start and tokens[at] in node._before:
            node, at = node._before[tokens[at]], at - 1
            banned += node._lasts
        return banned
