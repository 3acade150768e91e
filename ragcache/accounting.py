"""Says what an answer reused: the prompt as stretches of reused, recomputed and fresh tokens."""

from itertools import groupby

from ragcache.fusion.plan import Reuse
from ragcache.prompt.builder import Prompt
from ragcache.records import Origin, Segment, Usage


def segments(prompt: Prompt, reuse: Reuse) -> list[Segment]:
    """Their texts join to the prompt's."""
    origins: list[Origin] = ["fresh"] * len(prompt.tokens.ids)
    for start, end in [(0, reuse.prefix), *reuse.placed]:
        origins[start:end] = ["reused"] * (end - start)
    for position in reuse.recomputed:
        origins[position] = "recomputed"
    starts = [0, *prompt.tokens.starts[1:], len(prompt.text)]
    result, at = [], 0
    for origin, run in groupby(origins):
        count = len(list(run))
        result.append(Segment(origin, count, prompt.text[starts[at] : starts[at + count]]))
        at += count
    return result


def usage(prompt: Prompt, reuse: Reuse, completion: int, ttft_ms: float, policy: str, note: str | None) -> Usage:
    total = len(prompt.tokens.ids)
    cached = reuse.prefix + sum(end - start for start, end in reuse.placed)
    if reuse.fallback:
        policy, note = "exact", reuse.fallback
    elif reuse.missing:
        note = f"{len(reuse.missing)} of {len(prompt.chunks)} chunks had no stored KV and were prefilled"
    recomputed = len(reuse.recomputed)
    return Usage(total, cached - recomputed, recomputed, total - cached, completion, round(ttft_ms, 2), policy, note)
