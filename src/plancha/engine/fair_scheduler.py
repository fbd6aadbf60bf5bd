"""Dividing steps, seats and pages among clients, each of which spends its part as usual."""

from collections import Counter
from collections.abc import Callable, Collection

from plancha.engine.fairness import TokenCounters, is_within_share
from plancha.engine.queue import Key, S
from plancha.engine.scheduler import Plan, Scheduler
from plancha.kv.manager import KvCacheManager
from plancha.kv.sequence import Client

# A step that is smaller than either mostly waits for the weights, so fairness does not shrink it.
_LEAST_SHARED_TOKENS = 8
_LEAST_SHARED_SECONDS = 0.01


class FairScheduler(Scheduler[S]):
    def __init__(
        self, cache: KvCacheManager, max_sequences: int, rank: Callable[[S], Key] = lambda _: ()
    ) -> None:
        super().__init__(cache, max_sequences, rank)
        self._counters = TokenCounters()
        self._shared_steps = 0

    def _spend(self, plan: Plan[S]) -> None:
        budget, clients = plan.budget, self._clients()
        if len(clients) > 1:
            self._share(plan, clients)
        else:
            super()._spend(plan)
            self._counters.charge(dict.fromkeys(clients, budget - plan.budget))

    def _share(self, plan: Plan[S], clients: Collection[Client]) -> None:
        self._shared_steps += 1
        order = sorted(clients, key=lambda each: (self._counters.of(each), each))
        for client in order:
            self._reclaim_pages(plan, client)
        demands = {each: tokens for each in order if (tokens := self._demand(plan, each))}
        budget, plan.budget = plan.budget, 0
        for client, tokens in self._counters.allowances(demands, self._least_step, budget).items():
            plan.budget += tokens  # with what the last one could not use
            self._take_turn(plan, client)
        for client in order:
            if not plan.ends:
                plan.budget, plan.is_closed = budget, False
                self._take_turn(plan, client)
        used = Counter[Client]()
        for sequence, end in plan.ends.items():
            used[sequence.client] += end - sequence.computed
            sequence.last_turn = self._shared_steps
        self._counters.charge(used, [each for each in demands if used[each] < demands[each]])
        plan.budget = 0  # or drafts would take what other clients are waiting for

    @property
    def _least_step(self) -> int:
        return max(_LEAST_SHARED_TOKENS, int(_LEAST_SHARED_SECONDS / self.token_seconds))

    def _demand(self, plan: Plan[S], client: Client) -> int:
        """The tokens that it could compute in this step, with one more sequence at most."""
        own = (each for each in self.running if each.client == client)
        tokens = sum(each.remaining for each in own if self._may_run(plan, each))
        first = self.waiting.first_of(client)
        if first and self._may_run(plan, first) and self._has_seat(client):
            match = self._match_that_fits(first, 1)
            tokens += len(first.tokens) - match.length if match else 0
        return tokens

    def _take_turn(self, plan: Plan[S], client: Client) -> None:
        """With too few tokens for all its streams, they rotate, and its prompts get half."""
        decoding = [each for each in self.running if each.client == client and each.remaining == 1]
        decoding.sort(key=lambda each: each.last_turn)
        ahead = len(decoding)
        if plan.budget <= ahead:
            ahead = (plan.budget + self._shared_steps % 2) // 2
        self._decode(plan, decoding[:ahead])
        self._prefill(plan, client)
        self._decode(plan, decoding[ahead:])

    def _reclaim_pages(self, plan: Plan[S], client: Client) -> None:
        """If the pool keeps it out, take from the client with the most, but leave that the most."""
        first = self.waiting.first_of(client)
        if not (first and self.running and self._may_run(plan, first) and self._has_seat(client)):
            return
        if self._match_that_fits(first, 1):
            return
        held, victims = self._held(), list[S]()
        largest = max(held, key=held.__getitem__)
        spare = held[largest] - held.get(client, 0) - len(first.tokens) / client.weight
        for each in self.running[:0:-1]:
            if each.client == largest and each not in plan.ends:
                spare -= each.computed / largest.weight
                victims[:0] = [each] * (spare >= 0)
        self.make_room(first, victims)
        if self._can_start(first):  # at once, or the victims could have the pages back
            self._give(plan, first, 1)

    def _held(self) -> dict[Client, float]:
        """Each client's tokens in the pool, over its weight."""
        held: dict[Client, float] = {}
        for each in self.running:
            held[each.client] = held.get(each.client, 0) + each.computed / each.client.weight
        return held

    def _has_seat(self, client: Client) -> bool:
        """A client gets its share even if others hold them all, as a step has its own limit."""
        if super()._has_seat(client):
            return True
        seated = [each.client for each in (*self.running, *self.loading)]
        clients = *seated, *self.waiting.lanes
        return is_within_share(client, seated.count(client), self.max_sequences, clients)

    def _victim(self) -> S:
        """The last of the client that holds the most, but never the first of all, so that ends."""
        largest = max(held := self._held(), key=held.__getitem__)
        return next((x for x in self.running[:0:-1] if x.client == largest), self.running[-1])
