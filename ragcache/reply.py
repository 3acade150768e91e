"""From a backend's tokens to text: decodes as they come, and stops at stop strings."""

from collections.abc import Callable, Sequence

from ragcache.stream import Emit


class Reply:
    """Emits only text that is final: no half of a character, and nothing that may yet begin a stop string."""

    def __init__(
        self, decode: Callable[[Sequence[int]], str], before: Sequence[int], stop: Sequence[str], emit: Emit
    ) -> None:
        self._decode, self._stop, self._emit = decode, stop, emit
        # A token's text depends on what precedes it, so each is decoded behind the ones settled last.
        self._window = list(before[-4:])
        self._settled = len(self._window)
        self._held = ""
        self._emitted: list[str] = []
        self.stopped = False

    def add(self, token: int) -> None:
        self._window.append(token)
        if (text := self._unsettled()) and not text.endswith("\ufffd"):
            self._window = self._window[self._settled :]
            self._settled = len(self._window)
            self._take(text)

    def finish(self) -> str:
        """Emits what was held back, and returns the whole text."""
        if not self.stopped:
            self._take(self._unsettled())
            self._release(len(self._held))
        return "".join(self._emitted)

    def _unsettled(self) -> str:
        return self._decode(self._window)[len(self._decode(self._window[: self._settled])) :]

    def _take(self, text: str) -> None:
        held = self._held = self._held + text
        if found := [held.index(stop) for stop in self._stop if stop in held]:
            self._release(min(found))
            self._held, self.stopped = "", True
        else:
            risky = (at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in self._stop))
            self._release(next(risky, len(held)))

    def _release(self, length: int) -> None:
        text, self._held = self._held[:length], self._held[length:]
        if text:
            self._emitted.append(text)
            self._emit(text)
