"""Keeps the model's thread the only one with an OpenMP team."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor


def on_brief_thread[T](work: Callable[[], T]) -> T:
    """Runs PyTorch work on a thread that then ends.

    A thread keeps its OpenMP team for life. While there are two, both sleep between operations instead of spinning,
    and a fused answer on a CPU takes a quarter longer.
    """
    with ThreadPoolExecutor(1, "ragcache-brief") as thread:
        return thread.submit(work).result()
