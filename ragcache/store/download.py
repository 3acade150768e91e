"""An entry on its way from the shared tier, whose first layers can be read before the last have come."""

import threading
import time
from collections.abc import Callable, Iterable


class Download:
    """A `Read` that waits for bytes until the deadline, and past it calls `on_late` and raises TimeoutError."""

    def __init__(self, deadline: float, on_late: Callable[[], None]) -> None:
        self.data = bytearray()
        self._deadline, self._on_late = deadline, on_late
        self._changed = threading.Condition()
        self._ended = False

    def receive(self, pieces: Iterable[memoryview]) -> None:
        """Goes on past the deadline, so that the next request may find the entry at hand."""
        try:
            for piece in pieces:
                with self._changed:
                    self.data += piece
                    self._changed.notify_all()
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify_all()

    def __call__(self, start: int, stop: int) -> bytearray:
        with self._changed:
            patience = self._deadline - time.monotonic()
            if not self._changed.wait_for(lambda: self._ended or len(self.data) >= stop, patience):
                self._on_late()
                raise TimeoutError("the shared store is slower than recomputing")
            return self.data[start:stop]
