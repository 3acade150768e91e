from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from ragcache.calibration.cases import Case
from ragcache.calibration.prefilled import each_prefilled
from ragcache.fusion.selectors.sentences import LONGEST, by_sentence, score
from tests.support import behind_lead_in, passage


def test_scores_follow_the_attention_of_the_question_and_of_the_last_token(make_engine, tiny_model):
    """Directly behind the lead-in, stored KV is the true KV, so the probe sees what a full prefill does."""
    engine, text = make_engine(), passage(0, 90)
    engine.compute([text])
    messages = behind_lead_in(engine, text)

    def look(prefilled):
        context = prefilled.context(None)
        plan = replace(prefilled.plan, question=prefilled.tokens[prefilled.pieces[-1].end :])
        return score(context, plan), context.tokens, context.placed, plan

    [(actual, tokens, placed, plan)] = each_prefilled(engine, Case([text], [messages]), look)
    network = AutoModelForCausalLM.from_pretrained(tiny_model, attn_implementation="eager")
    weights = torch.cat(network(tokens.clone()[None], output_attentions=True).attentions[1:]).mean((0, 1)).detach()
    received = (weights[-len(plan.question) :].mean(0) + weights[-1])[placed] * (len(tokens) - placed) ** 0.25
    torch.testing.assert_close(actual, by_sentence(received, placed, plan.sentences), atol=1e-5, rtol=1e-3)


def test_a_sentence_ends_at_the_next_one_at_a_gap_or_at_the_longest():
    positions = torch.tensor([3, 4, 5, 6, *range(9, 10 + LONGEST)])
    scores = torch.tensor([1.0, 3, 5, 9, *[4] * LONGEST, 1])
    means = torch.tensor([2, 2, 7, 7, *[4] * LONGEST, 1])
    assert by_sentence(scores, positions, [0, 5, 8]).tolist() == pytest.approx((means + scores).tolist())
