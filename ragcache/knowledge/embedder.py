"""Text to vectors: a sentence-transformers model, or the caller's function."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ragcache.errors import InputError
from ragcache.knowledge.window import TokenWindow
from ragcache.threads import on_brief_thread

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer

EmbedFunction = Callable[[list[str]], Sequence[Sequence[float]] | NDArray[Any]]
Vectors = NDArray[np.float32]


class Embedder(Protocol):
    """Thread-safe."""

    name: str | None
    """What another process can load it by."""

    def passages(self, texts: list[str]) -> Vectors: ...

    def question(self, text: str) -> Vectors: ...

    def reads_whole(self, text: str) -> bool:
        """Whether every part of `text` reaches its vector."""


class FunctionEmbedder:
    """A function from a list of texts to one vector each. Its window is unknown, so `chunk_size` must fit it."""

    name: str | None = None

    def __init__(self, function: EmbedFunction) -> None:
        self._function = function

    def passages(self, texts: list[str]) -> Vectors:
        problem = "The embedder must take a list of texts and return a finite vector for each, all of one length."
        returned = self._function(texts)
        try:
            vectors = np.asarray(returned, dtype=np.float32)
        except (TypeError, ValueError) as error:
            raise InputError(problem) from error
        if vectors.ndim != 2 or len(vectors) != len(texts) or not vectors.size or not np.isfinite(vectors).all():
            raise InputError(problem)
        return vectors

    def question(self, text: str) -> Vectors:
        return self.passages([text]).ravel()

    def reads_whole(self, text: str) -> bool:
        return True


class ModelEmbedder:
    """A sentence-transformers model, loaded on first use."""

    name: str | None

    def __init__(self, name: str, device: str = "auto") -> None:
        self.name = name
        self._device = None if device == "auto" else device
        self._loading = threading.Lock()
        self._loaded: tuple[SentenceTransformer, TokenWindow] | None = None

    def passages(self, texts: list[str]) -> Vectors:
        vectors = on_brief_thread(partial(self._load()[0].encode_document, texts, show_progress_bar=False))
        return np.asarray(vectors, dtype=np.float32)

    def question(self, text: str) -> Vectors:
        vector = on_brief_thread(partial(self._load()[0].encode_query, text, show_progress_bar=False))
        return np.asarray(vector, dtype=np.float32)

    def reads_whole(self, text: str) -> bool:
        return self._load()[1].holds(text)

    def _load(self) -> "tuple[SentenceTransformer, TokenWindow]":
        with self._loading:
            if self._loaded is None:
                from sentence_transformers import SentenceTransformer

                try:
                    model = on_brief_thread(partial(SentenceTransformer, self.name, device=self._device))
                except (AssertionError, OSError, RuntimeError, ValueError) as error:  # torch asserts that it has CUDA
                    raise InputError(
                        f"The embedder {self.name} cannot be loaded ({type(error).__name__}): "
                        "give the name or folder of a sentence-transformers model, and a device that is there."
                    ) from error
                # The first call sets the tokenizer's truncation, which must not happen on two threads at once.
                on_brief_thread(partial(model.encode_query, "", show_progress_bar=False))
                self._loaded = model, TokenWindow(model.tokenizer, model.max_seq_length, model.prompts.values())
            return self._loaded
