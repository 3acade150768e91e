"""Whether a text fits an embedder's input. Tokenising every chunk would be most of the cost of chunking."""

import json
import string
from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Any


class TokenWindow:
    """Thread-safe. `tokenizer` is from transformers; any of `prompts` may be put before a text."""

    def __init__(self, tokenizer: Any, max_tokens: int | None, prompts: Iterable[str | None]) -> None:
        backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
        description = backend.to_str()
        self._tokenizer = type(backend).from_str(description)  # a copy, since the embedder's own truncates
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        overhead = max(len(self._tokenizer.encode(prompt or "")) for prompt in ["", *prompts])
        self._room = (max_tokens or float("inf")) - overhead
        self._ceiling = _word_piece_ceiling(json.loads(description))

    def holds(self, text: str) -> bool:
        if self._ceiling and self._ceiling(text) <= self._room:
            return True
        return len(self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0]) <= self._room


def _word_piece_ceiling(tokenizer: dict[str, Any]) -> Callable[[str], int] | None:
    """For BERT's tokenizer, a quick count that is never too low.

    A word of the vocabulary that stands between spaces or punctuation is one token. Any other byte is one at most.
    """
    stages = [(tokenizer[stage] or {}).get("type") for stage in ("normalizer", "pre_tokenizer", "model")]
    if stages != ["BertNormalizer", "BertPreTokenizer", "WordPiece"]:
        return None
    if not all(token["special"] for token in tokenizer["added_tokens"]):
        return None
    saved = {word.encode(): len(word) - 1 for word in tokenizer["model"]["vocab"] if word.isascii() and word.isalnum()}
    capitals = string.ascii_uppercase if tokenizer["normalizer"]["lowercase"] else ""
    words_only = bytes.maketrans(  # BERT deletes \v and \f, so they must not part words
        f"{capitals}\v\f{string.punctuation}".encode(),
        f"{capitals.lower()}\0\0{' ' * len(string.punctuation)}".encode(),
    )

    def ceiling(text: str) -> int:
        data = text.encode()
        return len(data) - data.count(b" ") - sum(map(saved.get, data.translate(words_only).split(), repeat(0)))

    return ceiling
