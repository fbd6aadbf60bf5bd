"""Sharing among clients by weight, after "Fairness in Serving Large Language Models".

A client's virtual token counter is the tokens that were computed for it, over its weight. The paper
lets the lowest counter choose whom to admit. Here it chooses each token of a step, as a CPU is
saturated long before its seats are full.
"""

from collections.abc import Collection, Iterable, Mapping
from heapq import heapify, heappop, heappush

from plancha.kv.sequence import Client

# The most tokens that a client can save up by idling. They let a short question go at once.
CREDIT_TOKENS = 64


def is_within_share(client: Client, held: int, limit: int, clients: Iterable[Client]) -> bool:
    """Whether one that holds so many of some places is owed another."""
    return held * sum(each.weight for each in {client, *clients}) < limit * client.weight


class TokenCounters:
    def __init__(self) -> None:
        self._counters: dict[Client, float] = {}
        self._clock = 0.0  # the lowest counter of those that were last left wanting

    def of(self, client: Client) -> float:
        least = self._clock - CREDIT_TOKENS / client.weight
        return max(self._counters.get(client, least), least)

    def allowances(self, demands: Mapping[Client, int], least: int, most: int) -> dict[Client, int]:
        """The step ends once a client has all that it can use, or it would wait for the others'."""
        given = dict.fromkeys(demands, 0)
        line = [(self.of(each) + 1 / each.weight, each) for each in demands]
        heapify(line)
        for total in range(most):
            if not line or (len(line) < len(demands) and total >= least):
                break
            counter, client = heappop(line)
            given[client] += 1
            if given[client] < demands[client]:
                heappush(line, (counter + 1 / client.weight, client))
        return given

    def charge(self, tokens: Mapping[Client, int], wanting: Collection[Client] = ()) -> None:
        for client, count in tokens.items():
            self._counters[client] = self.of(client) + count / client.weight
        if wanting or tokens:
            level = min(map(self.of, wanting)) if wanting else max(map(self.of, tokens))
            self._clock = max(self._clock, level)
