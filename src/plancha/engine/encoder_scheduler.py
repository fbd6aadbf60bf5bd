"""Scheduling for an encoder, which takes each input whole and keeps nothing of it."""

from itertools import islice

from plancha.engine.queue import S
from plancha.engine.scheduler import Plan, Scheduler


class EncoderScheduler(Scheduler[S]):
    def remove(self, sequence: S) -> None:
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        elif sequence in self.running:
            self.running.remove(sequence)

    def schedule(self, budget: int, max_sequences: int = 1 << 30) -> Plan[S]:
        """The last input may overrun the budget, by less than its own length."""
        plan: Plan[S] = Plan(budget, max_sequences)
        for sequence in list(islice(self.waiting, min(max_sequences, self.max_sequences))):
            if plan.budget <= 0:
                break
            self.waiting.remove(sequence)
            self.running.append(sequence)
            plan.ends[sequence] = len(sequence.tokens)
            plan.budget -= len(sequence.tokens)
        return plan

    def commit(self, plan: Plan[S]) -> None:
        pass

    def _enqueue(self, sequence: S) -> None:
        self.waiting.add(sequence, self.key(sequence), self.key(sequence))
