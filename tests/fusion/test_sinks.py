from dataclasses import replace

from ragcache.calibration.cases import Case
from ragcache.calibration.prefilled import each_prefilled
from ragcache.fusion.fuse import fuse
from ragcache.fusion.plan import Recipe
from ragcache.prompt.rag import rag_messages
from ragcache.settings import DEFAULT_MODEL
from ragcache_app import demo


def test_a_small_repair_grows_most_sinks_that_a_full_prefill_has(make_engine):
    engine, sections = make_engine(model=DEFAULT_MODEL), demo.questions()[0].passages
    engine.compute(sections)

    def look(prefilled):
        context = prefilled.context(None)

        def sinks():
            values = prefilled.decoding.workspace.kv[4:13, 1][:, :, context.placement.slots]
            lengths = values.norm(dim=-1).mean((0, 1))
            return set((lengths < 0.3 * lengths.mean()).nonzero()[:, 0].tolist())

        true = sinks()
        for layer in range(context.model.layers):
            context.placement.place(layer)
        stored = sinks()
        fuse(context, replace(prefilled.plan, recipe=Recipe("sentences", 0.03)), output=False)
        return true, stored, sinks()

    messages = rag_messages("Who?", [*sections, *reversed(sections)])
    [(true, stored, repaired)] = each_prefilled(engine, Case(sections, [messages]), look)
    assert len(true - stored) >= 2
    assert len(true - repaired) < len(true - stored) / 2
