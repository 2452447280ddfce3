"""The terminal report's explained part: the finding, causes, mixed batches and remedies."""

from collections.abc import Iterator

from rich.console import RenderableType

from taillens.report.layout import heading, labelled, plain, table
from taillens.report.phrases import milliseconds, worth_showing
from taillens.report.summary import split_table
from taillens.times import format_clock
from taillens_diagnosis import words
from taillens_diagnosis.causes import NAMES
from taillens_diagnosis.results import Diagnosis

WORST_BATCHES = 3


def finding(result: Diagnosis) -> Iterator[RenderableType]:
    yield heading(result.finding.text)
    yield plain(f"Evidence: {result.finding.evidence}. {result.finding.record_next or ''}", "dim")


def causes(result: Diagnosis) -> Iterator[RenderableType]:
    tail, typical = result.tail, result.typical
    ranked = sorted(NAMES, key=lambda cause: -tail.causes_ms.get(cause, 0))
    parts: dict[str, tuple[float | None, float | None]] = {
        NAMES[cause]: (tail.causes_ms.get(cause, 0), typical.causes_ms.get(cause, 0))
        for cause in ranked
        if worth_showing(cause, tail, typical)
    }
    if parts:
        yield heading("Why")
        yield split_table(tail, typical, parts)


def mixed_batches(result: Diagnosis) -> Iterator[RenderableType]:
    batches = result.mixed_batches
    if not batches:
        return
    worst = f", the worst {WORST_BATCHES}" if len(batches) > WORST_BATCHES else ""
    yield heading(f"Long and short requests ran together {words.count(len(batches), 'time')}{worst}")
    header = ["at (UTC)", "long request", "longest prompt", "short requests", "their delay, ms", "worst, ms"]
    rows = [
        [
            format_clock(batch.start_ns),
            batch.long[0] + (f" and {len(batch.long) - 1} more" if len(batch.long) > 1 else ""),
            f"{batch.longest_prompt_tokens:,}",
            f"{len(batch.short):,}",
            milliseconds(batch.delay_ms),
            milliseconds(max(batch.delays_ms, default=None)),
        ]
        for batch in batches[:WORST_BATCHES]
    ]
    yield table(header, rows, left=2)


def remedies(result: Diagnosis) -> Iterator[RenderableType]:
    if result.remedies:
        yield heading("What to try")
        yield labelled(
            (
                f"{number}.",
                " ".join(filter(None, [remedy.action, remedy.flag and f"({remedy.flag})", remedy.cost])),
            )
            for number, remedy in enumerate(result.remedies, start=1)
        )
