import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from ragcache.knowledge.chunker import split
from ragcache.knowledge.embedder import ModelEmbedder
from ragcache.knowledge.headings import heading_sections
from ragcache.knowledge.window import TokenWindow, _word_piece_ceiling
from ragcache.settings import DEFAULT_EMBEDDER
from tests.support import passage


def anything(text):
    return True


def sentences(rng, count):
    return [passage(rng.random(), rng.randint(6, 35)) for _ in range(count)]


def ideographs(rng, count):
    return ["".join(chr(rng.randint(0x4E00, 0x5E00)) for _ in range(40)) for _ in range(count)]


@given(st.text("ab. \n,X\u3002\u0301", max_size=600), st.integers(4, 80), st.integers(1, 30))
def test_chunks_keep_all_the_text_within_both_limits(text, size, most_a):
    chunks = split(text, size, lambda chunk: chunk.count("a") <= most_a)
    assert "".join("".join(chunks).split()) == "".join(text.split())
    assert all(chunk == chunk.strip() and 0 < len(chunk) <= size and chunk.count("a") <= most_a for chunk in chunks)


@pytest.mark.parametrize("unit", ["a", "ab ", "Same. ", "x\n\n", " ", "\u0301"])
def test_repetitive_text_is_cut_with_work_in_proportion_to_it(unit):
    text, checked = unit * (140_000 // len(unit)), []
    chunks = split(text, 1000, lambda chunk: checked.append(len(chunk)) or True)
    assert "".join("".join(chunks).split()) == "".join(text.split())
    assert len(chunks) <= len(text) / 240
    assert sum(checked) <= 2 * len(text)


@pytest.mark.parametrize(
    ("make", "joint"),
    [
        (lambda rng, count: [s + rng.choice([" ", " ", " ", "\n\n"]) for s in sentences(rng, count)], ""),
        (sentences, " "),
        (lambda rng, count: [s.lower().rstrip(".") for s in sentences(rng, count)], " "),
        (ideographs, ""),
    ],
    ids=["paragraphs", "one line", "no punctuation", "no spaces"],
)
def test_one_edit_changes_at_most_three_chunks_in_95_of_100(make, joint):
    rng = random.Random(0)
    parts = make(rng, 150)
    before = set(split(joint.join(parts), 1000, anything))
    changed = []
    for _ in range(200):
        at = rng.randrange(len(parts))
        edited = parts[:at] + make(rng, rng.randint(0, 1)) + parts[at + rng.randint(0, 1) :]
        changed.append(len(set(split(joint.join(edited), 1000, anything)) - before))
    assert sum(count <= 3 for count in changed) >= 190


def test_cuts_fall_at_the_strongest_boundary():
    first, second = " ".join(sentences(random.Random(1), 3)), " ".join(sentences(random.Random(2), 3))
    assert split(f"{first}\n\n{second}", max(len(first), len(second)) + 2, anything) == [first, second]


def test_markdown_headings_open_sections():
    text = "---\ntitle: x\n---\nIntro\n# A\n## B ##\nb\n```sh\n# comment\n```\n\nUsing C#\n===\nc\n\n## F#\nf"
    sections = heading_sections(text)
    assert [(text[s.start :].split("\n")[0], s.metadata["heading"]) for s in sections] == [
        ("# A", "B"),
        ("Using C#", "Using C#"),
        ("## F#", "F#"),
    ]


@pytest.fixture(scope="module")
def word_pieces():
    return AutoTokenizer.from_pretrained(DEFAULT_EMBEDDER)


def test_no_chunk_is_longer_than_the_default_embedder_reads(word_pieces):
    rng = random.Random(0)
    dense = " ".join(f"{rng.getrandbits(40):x}" for _ in range(600))
    text = "\n\n".join([dense, "".join(ideographs(rng, 40)), *sentences(rng, 40)])
    lengths = [len(word_pieces.encode(c)) for c in split(text, 1000, ModelEmbedder(DEFAULT_EMBEDDER).reads_whole)]
    assert 220 < max(lengths) <= 256


def test_the_quick_token_count_is_never_too_low(word_pieces):
    backend = word_pieces.backend_tokenizer
    ceiling = _word_piece_ceiling(json.loads(backend.to_str()))
    parts = st.sampled_from(["The", "cat", "xqzv", "[SEP]", " ", "\n", "\v", "\x1c", "-", "é", "각", "猫", "İ", "1"])

    @given(st.lists(parts | st.characters(codec="utf-8"), max_size=12).map("".join))
    def check(text):
        assert ceiling(text) >= len(word_pieces.tokenize(text))

    check()
    assert ceiling("The cat, again.") == 5


def test_the_window_leaves_room_for_special_tokens_and_the_prompt(word_pieces):
    window = TokenWindow(word_pieces, 10, ["passage: "])
    assert window.holds("cat " * 6)
    assert not window.holds("cat " * 7)
