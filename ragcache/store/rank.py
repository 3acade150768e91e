"""Which entries leave a tier first: those with the fewest recent uses."""

import math

MEMORY_HORIZON = 600.0
DISK_HORIZON = 86_400.0


def combined(first: float, second: float, horizon: float) -> float:
    """The rank of two sets of uses together. One use's rank is its time, and it fades by 1/e in `horizon` seconds."""
    return max(first, second) + horizon * math.log1p(math.exp(-abs(first - second) / horizon))
