"""Sums up a benchmark's rows, and draws them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any

from matplotlib.figure import Figure

from ragcache.calibration.bench import FULL
from ragcache.calibration.metrics import Estimate, mean, paired_ratio

Row = dict[str, Any]


@dataclass(frozen=True)
class ArmSummary:
    """Ratios are to full prefill on the same questions."""

    questions: int
    ttft_ms: float
    speedup: Estimate | None
    recomputed_share: float
    f1: float
    f1_ratio: Estimate | None
    f1_where_full_is_right: float | None
    same_answer: float
    kl: Estimate | None
    decode_speedup: Estimate | None


@dataclass(frozen=True)
class Summary:
    questions: int
    prompt_tokens: float
    ingest_speedup: float
    """Tokens a second at ingest, over full prefill's."""
    arms: dict[str, ArmSummary]


def summarise(rows: Sequence[Row]) -> Summary:
    full = [row["arms"][FULL] for row in rows]
    ingest_rate = _total(rows, "ingest_tokens") / _total(rows, "ingest_ms")
    return Summary(
        len(rows),
        fmean(_column(full, "prompt_tokens")),
        ingest_rate / (_total(full, "prompt_tokens") / _total(full, "ttft_ms")),
        {label: _compare(label, rows) for label in dict.fromkeys(label for row in rows for label in row["arms"])},
    )


def summarise_by(rows: Sequence[Row], field: str) -> dict[str, Summary]:
    return {
        value: summarise([row for row in rows if row[field] == value]) for value in dict.fromkeys(_column(rows, field))
    }


def _compare(label: str, rows: Sequence[Row]) -> ArmSummary:
    pairs = [(row["arms"][label], row["arms"][FULL]) for row in rows if label in row["arms"]]
    arm, full = zip(*pairs, strict=True)
    where_right = [ours["f1"] for ours, theirs in pairs if theirs["f1"] == 1]
    decoded = [pair for pair in pairs if all(side["decode_steps"] for side in pair)]
    ours, theirs = ([pair[side]["decode_ms"] / pair[side]["decode_steps"] for pair in decoded] for side in (0, 1))
    recomputed = _total(arm, "recomputed_tokens")
    return ArmSummary(
        questions=len(pairs),
        ttft_ms=median(_column(arm, "ttft_ms")),
        speedup=paired_ratio(_column(full, "ttft_ms"), _column(arm, "ttft_ms")),
        recomputed_share=recomputed and recomputed / (recomputed + _total(arm, "reused_tokens")),
        f1=fmean(_column(arm, "f1")),
        f1_ratio=paired_ratio(_column(arm, "f1"), _column(full, "f1")),
        f1_where_full_is_right=fmean(where_right) if where_right else None,
        same_answer=fmean(ours["text"] == theirs["text"] for ours, theirs in pairs),
        kl=mean([value for value in _column(arm, "kl") if value is not None]),
        decode_speedup=paired_ratio(theirs, ours),
    )


def _column(rows: Sequence[Row], field: str) -> list[Any]:
    return [row[field] for row in rows]


def _total(rows: Sequence[Row], field: str) -> float:
    return float(sum(_column(rows, field)))


def plot(summary: Summary, path: Path) -> None:
    """Quality against speed, with 95% intervals."""
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    figure.suptitle(f"{summary.questions} questions of about {summary.prompt_tokens:,.0f} tokens")
    panels = {"f1_ratio": "F1, as a share of full prefill's", "kl": "KL from full prefill, per answer token"}
    for axes, (field, title) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        axes.set(xscale="log", xlabel="Times sooner to the first token", ylabel=title)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_xticks([1, 2, 4, 8, 16], minor=False)
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        for number, (label, arm) in enumerate(summary.arms.items()):
            if (x := arm.speedup) and (y := getattr(arm, field)):
                xerr, yerr = ([[max(0, at.value - at.low)], [max(0, at.high - at.value)]] for at in (x, y))
                style = {"color": f"C{number}", "marker": "os"[number // 10 % 2], "linewidth": 1}
                axes.errorbar(x.value, y.value, yerr, xerr, label=label if field == "f1_ratio" else None, **style)
    if any(arm.f1_ratio for arm in summary.arms.values()):
        figure.legend(loc="outside right center")
    figure.savefig(path, dpi=120)
