"""How many chunks one edit changes, each of which costs a prefill.

    python -m benchmarks.ingest_edits FOLDER_OF_MARKDOWN [--edits 20]

Each edit inserts a sentence from another file, deletes a sentence or replaces a word, at a random place.
"""

import argparse
import random
import re
from functools import cache
from pathlib import Path

import numpy as np

from ragcache.knowledge.cutting import cut
from ragcache.knowledge.embedder import ModelEmbedder
from ragcache.knowledge.records import Document
from ragcache.knowledge.validation import clean_document
from ragcache.settings import DEFAULT_EMBEDDER, Settings

SENTENCE = re.compile(r"(?<=[.\n] )[A-Z][^.\n]{20,400}\. ")


def edited(text, sentences, rng):
    sentence = rng.choice(list(SENTENCE.finditer(text)))
    match rng.choice(["insert", "delete", "replace"]):
        case "insert":
            return text[: sentence.start()] + rng.choice(sentences) + text[sentence.start() :]
        case "delete":
            return text[: sentence.start()] + text[sentence.end() :]
    word = rng.choice(list(re.finditer(r"\w+", text)))
    return text[: word.start()] + "something else" + text[word.end() :]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--edits", type=int, default=20, help="for each file")
    arguments = parser.parse_args()
    texts = [file.read_text(encoding="utf-8") for file in sorted(arguments.folder.glob("*.md"))]
    sentences = [sentence for text in texts for sentence in SENTENCE.findall(text)]
    fits, size = cache(ModelEmbedder(DEFAULT_EMBEDDER).reads_whole), Settings().chunk_size

    def chunks(text):
        return {piece.chunk.text for piece in cut(clean_document(Document("document", text)), size, fits)}

    rng = random.Random(0)
    one_line = [" ".join(text.lstrip("# ").split()) for text in texts]
    for label, corpus in (("with paragraph breaks", texts), ("without", one_line)):
        changed = []
        for text in corpus:
            before = chunks(text)
            changed += [len(chunks(edited(text, sentences, rng)) - before) for _ in range(arguments.edits)]
        share = np.mean(np.array(changed) <= 3)
        spread = f"mean {np.mean(changed):.2f}, most {max(changed)}"
        print(f"{label}: {share:.1%} of {len(changed)} edits change at most 3; {spread}")


if __name__ == "__main__":
    main()
