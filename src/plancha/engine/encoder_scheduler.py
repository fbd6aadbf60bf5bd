"""Scheduling for an encoder, which takes each input whole and keeps nothing of it."""

from plancha.engine.fair_scheduler import FairScheduler
from plancha.engine.queue import S
from plancha.engine.scheduler import Plan
from plancha.kv.sequence import Client


class EncoderScheduler(FairScheduler[S]):
    def remove(self, sequence: S) -> None:
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        elif sequence in self.running:
            self.running.remove(sequence)

    def schedule(self, budget: int, max_sequences: int = 1 << 30) -> Plan[S]:
        """The last input may overrun the budget, by less than its own length."""
        plan: Plan[S] = Plan(0, min(max_sequences, self.max_sequences))
        lines = {
            client: [each for _, each in self.waiting.lane(client).by_rank[: plan.max_sequences]]
            for client in sorted(self.waiting.lanes, key=self._counters.of)
        }
        demands = {client: sum(len(x.tokens) for x in line) for client, line in lines.items()}
        allowances = dict.fromkeys(demands, budget)
        if len(demands) > 1:
            allowances = self._counters.allowances(demands, 1, budget)
        used: dict[Client, int] = {}
        for client, tokens in allowances.items():
            plan.budget += tokens
            used[client] = self._take(plan, lines[client])
        self._counters.charge(used, [each for each in demands if used[each] < demands[each]])
        return plan

    def commit(self, plan: Plan[S]) -> None:
        pass

    def _take(self, plan: Plan[S], line: list[S]) -> int:
        """Returns their tokens."""
        before = plan.budget
        for sequence in line:
            if plan.budget <= 0 or len(plan.ends) == plan.max_sequences:
                break
            self.waiting.remove(sequence)
            self.running.append(sequence)
            plan.ends[sequence] = len(sequence.tokens)
            plan.budget -= len(sequence.tokens)
        return before - plan.budget

    def _enqueue(self, sequence: S) -> None:
        self.waiting.add(sequence, self.key(sequence), self.key(sequence))
