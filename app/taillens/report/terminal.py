"""The report that `taillens diagnose` prints."""

from collections.abc import Iterator

from rich.console import RenderableType

from taillens.report import ledger, phrases, summary
from taillens.report.layout import plain
from taillens_diagnosis.results import Diagnosis, Summary


def diagnosis_report(result: Summary, source: str) -> Iterator[RenderableType]:
    yield plain(f"{source}: {phrases.period(result.period)}")
    if isinstance(result, Diagnosis):
        yield from ledger.finding(result)
    yield from summary.latencies(result)
    yield from summary.load(result)
    yield from summary.phases(result)
    if isinstance(result, Diagnosis):
        yield from ledger.causes(result)
        yield from ledger.mixed_batches(result)
        yield from ledger.remedies(result)
    yield from summary.warnings(result.warnings)
