"""The prompt shapes that RAG pipelines use, for measuring under more than one."""

from collections.abc import Callable, Sequence

from ragcache.options import Message
from ragcache.prompt.rag import rag_messages

ANSWER_OPENING = 'The short answer is "'
"""Small models ramble. Opened like this and stopped at the quote, they give answers that F1 can score."""
ANSWER_END = '"'
ANSWER_TOKENS = 16


def _system(question: str, passages: Sequence[str]) -> list[Message]:
    context = "\n\n".join(passages)
    system = f"You answer questions about the material between the rules.\n-----\n{context}\n-----"
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]


def _question_first(question: str, passages: Sequence[str]) -> list[Message]:
    context = "\n\n".join(passages)
    return [{"role": "user", "content": f"Be brief.\nQuestion: {question}\nContext: {context}\nAnswer:"}]


def _numbered(question: str, passages: Sequence[str]) -> list[Message]:
    sources = "".join(f"Source {number}:\n{passage}\n\n" for number, passage in enumerate(passages, 1))
    return [{"role": "user", "content": f"{sources}Using only the sources above, reply to this query.\n{question}"}]


TEMPLATES: dict[str, Callable[[str, Sequence[str]], list[Message]]] = {
    "ask": rag_messages,
    "system": _system,
    "question-first": _question_first,
    "numbered": _numbered,
}


def short_answer_prompt(template: str, question: str, passages: Sequence[str]) -> list[Message]:
    return [*TEMPLATES[template](question, passages), {"role": "assistant", "content": ANSWER_OPENING}]
