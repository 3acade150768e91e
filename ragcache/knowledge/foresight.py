"""Interleaved scheduling (MiniPIC, arXiv 2606.13126): a chunk that several prompts lack is computed once."""

import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

from ragcache.knowledge.keeper import Keeper, by_span
from ragcache.knowledge.records import Changes


class Foresight:
    """Thread-safe. There is no barrier: a prompt waits for its own chunks only. One that fails is prefilled as text."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self._worker = ThreadPoolExecutor(1, "ragcache-foresight")
        self._lock = threading.Lock()
        self._coming: dict[str, Future[None]] = {}

    def expect(self, prompts: Sequence[str]) -> None:
        """Queues the chunks in the order of their first use. One that a single prompt holds is not worth a pass."""
        recogniser = self._keeper.recogniser()
        needs = [by_span(match.text for match in recogniser.find(prompt)) for prompt in prompts]
        uses = Counter(span for spans in needs for span in spans)
        cold = set(self._keeper.cold([span for span, count in uses.items() if count > 1]))
        with self._lock:
            for spans in needs:
                if texts := [text for span, text in spans.items() if span in cold and text not in self._coming]:
                    self._coming |= dict.fromkeys(texts, self._worker.submit(self._compute, texts))

    def wait(self, texts: Iterable[str]) -> None:
        """Returns once the chunks that these texts contain are no longer on their way."""
        with self._lock:
            coming = list(self._coming.items())
        if coming:
            prompt = "\n".join(texts)
            wait({future for text, future in coming if text in prompt})

    def close(self) -> None:
        self._worker.shutdown(cancel_futures=True)

    def _compute(self, texts: list[str]) -> None:
        try:
            self._keeper.warm(texts, len(texts), Changes(), forced=len(texts))
        finally:
            with self._lock:
                for text in texts:
                    del self._coming[text]
