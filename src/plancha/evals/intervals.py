"""Confidence intervals."""

import math

_Z = 1.96


def wilson(hits: float, count: int) -> tuple[float, float]:
    """Wilson's 95% interval for a proportion."""
    if not count:
        return 0.0, 1.0
    share, pull = hits / count, _Z**2 / count
    centre = (share + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return max(0.0, centre - reach), min(1.0, centre + reach)


def span(interval: tuple[float, float]) -> str:
    return f"{interval[0]:.1%} to {interval[1]:.1%}"
