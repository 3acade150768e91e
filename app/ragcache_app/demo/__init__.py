"""A small knowledge base about a ferry company that does not exist, so no model can know its facts."""

import json
from pathlib import Path

from ragcache.calibration.questions import Question

DOCUMENTS = Path(__file__).parent / "documents"


def questions() -> list[Question]:
    """The built-in benchmark set. Every question has all sections of all documents as its passages."""
    texts = [(DOCUMENTS / f"{name}.md").read_text(encoding="utf-8") for name in ("ferries", "fares", "crew", "harbour")]
    sections = [section.strip() for text in texts for section in text.split("\n## ")[1:]]
    lines = DOCUMENTS.with_name("questions.jsonl").read_text(encoding="utf-8").splitlines()
    return [
        Question(f"demo-{number}", "demo", row["question"], row["answers"], sections)
        for number, row in enumerate(map(json.loads, lines))
    ]
