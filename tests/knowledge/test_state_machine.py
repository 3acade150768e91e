"""Random sequences of calls, checked against two dicts and a set."""

import itertools

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from qdrant_client import QdrantClient, models

from ragcache.knowledge.census import quick_status
from tests.knowledge.support import article, chat, embed, finish_background, found, held, paragraph, points, spans

NAMES = st.sampled_from("abc")
SEEDS = st.integers(0, 7)


class Machine(RuleBasedStateMachine):
    def __init__(self, open_rag, client):
        super().__init__()
        self.open, self.client = open_rag, client
        self.rag = open_rag()
        self.rag.upsert("a", article(0))
        self.documents = {"a": [0]}
        self.loose = set()
        self.foreign = set()

    def owned(self):
        return {seed for seeds in self.documents.values() for seed in seeds} | self.loose | self.foreign

    @rule(name=NAMES, seeds=st.lists(SEEDS, max_size=4))
    def upsert(self, name, seeds):
        changes = self.rag.upsert(name, article(*seeds))
        old = self.documents.get(name)
        assert (changes.added, changes.updated, changes.unchanged) == (
            old is None,
            old not in (None, seeds),
            old == seeds,
        )
        assert changes.computed_chunks == len(set(seeds) - self.owned())
        self.documents[name] = seeds

    @rule(name=NAMES)
    def remove(self, name):
        assert self.rag.remove(name) == (self.documents.pop(name, None) is not None)

    @rule(seed=SEEDS)
    def precompute(self, seed):
        assert self.rag.precompute([paragraph(seed)]).computed_chunks == (seed not in self.owned())
        self.loose.add(seed)

    @rule(seed=SEEDS)
    def forget(self, seed):
        assert self.rag.forget([paragraph(seed)]) == (seed in self.loose)
        self.loose.discard(seed)

    @rule(seeds=st.sets(SEEDS, max_size=2))
    def follow_another_program(self, seeds):
        if self.client:
            self.client.delete("ragcache", list(range(8)))
            for seed in seeds:
                payload = {"page_content": paragraph(seed), "metadata": {"source": "theirs"}}
                point = models.PointStruct(id=seed, vector=embed([paragraph(seed)])[0].tolist(), payload=payload)
                self.client.upsert("ragcache", [point])
            self.foreign = seeds
        self.rag.follow()

    @rule(seed=SEEDS)
    def query(self, seed):
        assert (chat(self.rag, paragraph(seed)).reused_tokens > 0) == (seed in self.owned())
        finish_background(self.rag)

    @rule()
    def reopen(self):
        status = self.rag.status()
        self.rag.close()
        quick = quick_status(self.rag.folder)
        assert quick is None if self.client else (quick.chunks, quick.kv.coverage) == (status.chunks, 1)
        self.rag = self.open()

    @invariant()
    def matches_the_model(self):
        chunks = [*self.documents.items(), ("theirs", self.foreign)]
        assert found(self.rag) == points(self.rag) == sorted((n, paragraph(s)) for n, seeds in chunks for s in seeds)
        assert held(self.rag) == spans(*self.owned())
        assert self.rag.status().documents == len(self.documents)

    def teardown(self):
        self.rag.close()


def run(open_rag, make_client):
    folders = itertools.count()

    def machine():
        folder, client = f"kb{next(folders)}", make_client()
        return Machine(lambda: open_rag(folder, qdrant=client), client)

    run_state_machine_as_test(
        machine, settings=settings(max_examples=10, stateful_step_count=30, phases=[Phase.generate])
    )


def test_a_knowledge_base_of_its_own(open_rag):
    run(open_rag, lambda: None)


def test_a_collection_that_another_program_also_writes_to(open_rag):
    run(open_rag, lambda: QdrantClient(":memory:"))
