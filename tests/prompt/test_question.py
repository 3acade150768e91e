import numpy as np
import pytest

from ragcache.options import Options
from ragcache.prompt.question import CLOSING_TOKENS, EARLIER_TOKENS, MAX_TOKENS
from ragcache.prompt.recognise import Recogniser
from ragcache_app.demo import questions
from tests.support import SMALL_MODEL, passage, run

CHUNKS = [passage(1), f"Question: is this one asked? {passage(2)}", passage(3)]
CONTEXT = "\n\n".join(CHUNKS)
ASKED = "Which ferry sails first?"
RULES = "Keep to the sources and be brief. " * 30


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def system(content):
    return {"role": "system", "content": content}


@pytest.fixture
def probed(make_engine):
    """The text that the probe runs."""
    prompts = make_engine().prompts

    def probed(source, **options):
        tokens = prompts.build(source, Options.parse(options), Recogniser(CHUNKS)).question
        assert len(tokens) <= MAX_TOKENS + CLOSING_TOKENS + EARLIER_TOKENS
        return prompts.tokeniser.decode(tokens)

    return probed


LAYOUTS = {
    "after": [user(f"Sources:\n{CONTEXT}\n\n{ASKED}")],
    "before": [user(f"{ASKED}\n\n{CONTEXT}")],
    "before, between long rules": [user(f"{RULES}\n{ASKED}\n{RULES}\n{CONTEXT}\n{RULES}")],
    "before, with another question after": [user(f"{ASKED}\n{CONTEXT}\nCan you cite a source?")],
    "labelled before": [user(f"{RULES}\nQuestion: {ASKED} \nContext: {CONTEXT} \nAnswer:")],
    "tagged before": [user(f"<question>\n{ASKED}\n</question>\n\n{RULES}{CONTEXT}")],
    "before a long earlier answer": [user(f"{CONTEXT}\n{RULES}\nQuery: {ASKED}\nOriginal Answer: {RULES}")],
    "system message": [system(CONTEXT), user(ASKED)],
    "system message and history": [system(CONTEXT), user("Hello."), assistant(RULES), user(ASKED)],
    "tool message": [user(ASKED), assistant("Searching."), {"role": "tool", "content": CONTEXT}],
    "new context in a follow-up": [user(f"{CHUNKS[0]}\nWho?"), assistant("Ann."), user(f"{CHUNKS[2]}\n{ASKED}")],
    "unknown context in a follow-up": [system(CONTEXT), user(f"{RULES}\nQuestion: {ASKED}\n\n{RULES}")],
    "raw prompt": f"Question: {ASKED}\n\n{CONTEXT}\n\nAnswer:",
}


@pytest.mark.parametrize("source", LAYOUTS.values(), ids=LAYOUTS)
def test_the_question_is_probed_and_no_chunk_is(probed, source):
    text = probed(source)
    assert ASKED in text
    assert not any(chunk[10:30] in text for chunk in CHUNKS)


def test_a_labelled_question_is_probed_without_the_example_and_rules_before_it(probed):
    text = probed([user(f"Query: When is water wet?\n{CONTEXT}\n{RULES}\nQuery: Name the first ferry\nAnswer:")])
    assert text.startswith("Query: Name the first ferry")


@pytest.mark.parametrize("asked", ["Name the first ferry.", "哪艘渡轮先开\uff1f"])
@pytest.mark.parametrize("layout", ["{asked}\n\n{context}", "Is water wet?\n{context}\n\n{asked}"])
def test_a_request_needs_no_label_or_english(probed, asked, layout):
    assert asked in probed([user(layout.format(asked=asked, context=CONTEXT))])


@pytest.mark.parametrize(
    "opening", [[system(CONTEXT), user(ASKED)], [user(f"{CONTEXT}\n\nQuestion: {ASKED}")]], ids=["system", "user"]
)
def test_a_follow_up_is_probed_behind_the_question_before_it(probed, opening):
    text = probed([*opening, assistant("The Marram."), user("How old is she?")])
    assert -1 < text.find(ASKED) < text.find("How old is she?")
    assert "Marram" not in text


def test_a_history_that_precedes_the_context_is_not_probed_twice(probed):
    assert ASKED not in probed([user(ASKED), assistant("The Marram."), user(f"{CONTEXT}\n\nHow old is she?")])


def test_a_hint_wins_if_the_prompt_has_it(probed):
    source = [system(f"Name the oldest boat.\n{CONTEXT}"), user(f"{ASKED} Answer in one word and add nothing else.")]
    assert ASKED not in (text := probed(source, question="Name the oldest boat."))
    assert text.startswith("Name the oldest boat.")
    assert ASKED in probed(source, question="Words that are nowhere")


def test_in_each_layout_a_real_model_repairs_the_sentence_that_is_asked_about(make_engine):
    engine, asked = make_engine(model=SMALL_MODEL), questions()[:6]
    chunks = asked[0].passages[:6]
    engine.compute(chunks)
    context = "\n\n".join(chunks)
    sentences = [next(part for part in context.split(". ") if one.answers[0] in part) for one in asked]
    history = [user("Hello."), assistant("Hello! How can I help?")]
    layouts = {
        "question first": lambda text: [user(f"Question: {text}\n\nContext: {context}\n\nAnswer:")],
        "system message": lambda text: [system(context), *history, user(text)],
        "follow-up": lambda text: [system(context), user(text), assistant("I am not sure."), user("Look again.")],
    }

    def repaired(messages):
        """For each sentence, the share of its characters that was recomputed."""
        segments = run(engine, messages, chunks, policy="qcfuse", ratio=0.15, max_tokens=1).answer.prompt
        marks = [segment.origin == "recomputed" for segment in segments for _ in segment.text]
        prompt = "".join(segment.text for segment in segments)
        return [np.mean(marks[prompt.index(sentence) :][: len(sentence)]) for sentence in sentences]

    for name, layout in layouts.items():
        shares = np.array([repaired(layout(one.text)) for one in asked])
        own = np.eye(len(asked), dtype=bool)
        assert shares[own].mean() > 1.3 * shares[~own].mean(), name
