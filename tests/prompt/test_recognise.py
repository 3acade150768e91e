import sys
from concurrent.futures import ThreadPoolExecutor

from hypothesis import given
from hypothesis import strategies as st

from ragcache.prompt.recognise import MIN_SPAN_CHARS, Match, Recogniser
from tests.support import passage

# Few, long pieces, so that texts often share openings, nest and overlap.
PIECES = st.lists(st.sampled_from(["a" * 16, "b" * 16, "a" * 15 + "é", "c", " "]), max_size=8).map("".join)


def searched(texts, prompt):
    """The definition, without an index."""
    known = {text.strip() for text in texts if len(text.strip()) >= MIN_SPAN_CHARS}
    at, matches = 0, []
    while at < len(prompt):
        if longest := max((text for text in known if prompt.startswith(text, at)), key=len, default=""):
            matches.append(Match(at, longest))
        at += len(longest) or 1
    return matches


@given(st.lists(PIECES, min_size=1, max_size=12), st.data())
def test_it_finds_what_a_plain_search_finds_after_adding_and_removing(texts, data):
    prompt = "".join(data.draw(st.lists(st.sampled_from(texts) | PIECES, min_size=2, max_size=6)))
    removed = {text.strip() for text in data.draw(st.lists(st.sampled_from(texts), max_size=2))}
    recogniser = Recogniser(texts[::2])
    for text in texts[1::2]:
        recogniser.add(text)
    assert recogniser.find(prompt) == searched(texts, prompt)
    for text in removed:
        recogniser.remove(f" {text}\n")
    assert recogniser.find(prompt) == searched([text for text in texts if text.strip() not in removed], prompt)


def test_texts_that_share_a_long_opening_are_told_apart():
    texts = [f"{passage(0)} Clause {number}" for number in range(2000)]
    prompt = f"{passage(0)} Clause none. {texts[1234]}; {texts[12]}."
    assert [match.text for match in Recogniser(texts).find(prompt)] == [texts[1234], texts[12]]


def test_a_search_is_not_disturbed_by_writers():
    steady = passage(0)
    recogniser, interval = Recogniser([steady]), sys.getswitchinterval()

    def churn(worker):
        for number in range(1000):
            recogniser.add(text := f"{steady[:40]} {worker} {number}")
            assert recogniser.find(f"See {steady}") == [Match(4, steady)]
            recogniser.remove(text)

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(churn, range(4)))
    finally:
        sys.setswitchinterval(interval)
