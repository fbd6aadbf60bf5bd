from dataclasses import dataclass


@dataclass
class FixedCosts:
    """In place of a speculator's own, so that a test does not depend on this machine."""

    weights: float = 100  # the seconds that a step takes before its rows
    row: float = 0

    def step_seconds(self, rows):
        return self.weights + rows * self.row

    def row_share(self, rows):
        return self.row / self.step_seconds(rows)

    def observe(self, *_):
        pass
