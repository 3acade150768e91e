"""The request spec comes from the network."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ragcache.backends.sglang.connection import new_tokens
from ragcache.fusion.plan import Framing, Plan, Recipe, Span
from ragcache.sglang_plugin.wire import Limits, Spec, parse
from tests.store.support import TENANT, key

LIMITS, LENGTH = Limits(100, 4, 3, 512, 64, frozenset({"qcfuse"})), 50
PLAN = Plan(
    [Span(key(0), 2, 10, 0), Span(key(1), 12, 49, 1)],
    [7, 8],
    Recipe("qcfuse", 0.2, (1, 3), "AAAAAAAA"),
    [5],
)
SPEC = Spec("encode", TENANT, [key(0)], [key(1).span], 9, Framing((1, 2), (3,)), {key(2).span: [4, 5]}, PLAN)
LEAVES = st.none() | st.booleans() | st.integers(-2, 120) | st.integers() | st.floats() | st.text(max_size=4)
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=3)


def places(raw):
    for name in raw if isinstance(raw, dict) else range(len(raw)):
        yield raw, name
        if isinstance(raw[name], dict | list):
            yield from places(raw[name])


def test_a_spec_survives_the_trip():
    assert parse(SPEC.dumps(), LENGTH, LIMITS) == SPEC


@settings(max_examples=1000)
@given(st.data(), VALUES)
def test_a_changed_spec_is_refused_or_safe_to_run(data, value):
    raw = json.loads(SPEC.dumps())
    parent, name = data.draw(st.sampled_from(list(places(raw))))
    parent[name] = value
    with suppress(ValueError):
        spec = parse(json.dumps(raw), LENGTH, LIMITS)
        plan = spec.plan or PLAN
        edges = [edge for span in plan.spans for edge in (span.start, span.end)]
        assert [1, *edges, LENGTH - 1] == sorted([1, *edges, LENGTH - 1])
        assert set(plan.question).union(*spec.chunks.values()) <= set(range(LIMITS.vocabulary))
        assert set(plan.recipe.layers) <= set(range(LIMITS.layers))
        assert 0 <= (plan.recipe.ratio or 0) <= 1
        assert {named.tenant for named in (*spec.keys, *(span.key for span in plan.spans))} == {spec.tenant}


@pytest.mark.parametrize("ids", [[5, 6, 7], [5, 6, 7, 8], [6, 7]], ids=["all", "more than counted", "only the new"])
def test_each_streamed_token_is_taken_once(ids):
    event = {"output_ids": ids, "meta_info": {"completion_tokens": 3}}
    assert new_tokens(event, 1) == [6, 7]
    assert new_tokens(event, 3) == []
