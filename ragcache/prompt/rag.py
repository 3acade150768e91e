"""The prompt that `ask` builds."""

from collections.abc import Sequence

from ragcache.options import Message

OPENING = "Answer the question at the end from these passages.\n\n"


def rag_messages(question: str, passages: Sequence[str]) -> list[Message]:
    """The question comes last, so that what precedes the passages is the same prefix every time."""
    context = "".join(f"{passage.strip()}\n\n" for passage in passages)
    return [{"role": "user", "content": f"{OPENING}{context}Question: {question}"}]
