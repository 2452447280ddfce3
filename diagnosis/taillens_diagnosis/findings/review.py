"""What a review asks of any evidence: a row for each day, their trend, and the error budget."""

from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from taillens_diagnosis.core.arrays import SECOND
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.results import Day, ErrorBudget, Period, Trend
from taillens_diagnosis.core.slo import Slo
from taillens_diagnosis.core.thresholds import MIN_REPEATS
from taillens_diagnosis.findings.losses import Columns, Losses
from taillens_diagnosis.findings.trend import DAY_NS, trend


class Review(NamedTuple):
    """These are fields of a `Diagnosis`."""

    days: tuple[Day, ...] = ()
    trend: Trend | None = None
    error_budget: ErrorBudget | None = None


def review(losses: Losses, period: Period, options: AnalysisOptions) -> Review:
    if options.brief:
        return Review()
    days = _days(losses, period, options)
    budget = _error_budget(losses, options.slo) if options.slo else None
    return Review(days, trend(days, losses.by_interval), budget)


def _days(losses: Losses, period: Period, options: AnalysisOptions) -> tuple[Day, ...]:
    """All have the offset that the zone has at the end, as a page's times do."""
    if period.start_ns is None or period.end_ns is None:
        return ()
    offset = datetime.fromtimestamp(period.end_ns // SECOND, options.zone or UTC).utcoffset() or timedelta(0)
    start_ns = period.start_ns - (period.start_ns + round(offset.total_seconds() * SECOND)) % DAY_NS
    number = (period.end_ns - start_ns) // DAY_NS + 1
    # Any short window can hold a midnight.
    days = tuple(losses.days(Columns(start_ns, DAY_NS, number))) if number >= MIN_REPEATS else ()
    return days if len(days) >= MIN_REPEATS else ()


def _error_budget(losses: Losses, slo: Slo) -> ErrorBudget | None:
    if not (met := losses.attainment) or met.high is None or slo.target == 1:
        return None
    judged, missed = losses.misses()
    least, most = ((1 - each) / (1 - slo.target) for each in (met.high, met.low))
    by_cause = {cause: least * n / missed.total() for cause, n in (+missed).most_common()}
    return ErrorBudget(judged * (1 - slo.target), least, most, 1 - most, by_cause)
