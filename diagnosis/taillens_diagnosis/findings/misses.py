"""The one cause of each miss of the SLO, by the ledger."""

from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.thresholds import DRIFT
from taillens_diagnosis.ledger.causes import FAULTS, OWN_WORK
from taillens_diagnosis.table.ledger import Ledger


def misses(ledger: Ledger) -> str:
    """SQL for the completed requests that were over a bound, with the `cause` of the worst excess.

    That is its own work if it would miss even alone, else sharing steps if it would miss without any fault.
    """

    def largest(metric: Metric, wanted: tuple[Cause, ...]) -> str:
        parts = (f"({metric}_{cause}, '{cause}')" for cause in ledger.causes(metric, wanted))
        return f"list_max([(0::DOUBLE, '{Cause.UNEXPLAINED}'), {', '.join(parts)}])[2]"

    def excess(metric: Metric) -> str:
        alone, sharing = (ledger.sum_of(metric, each) for each in (OWN_WORK, (*OWN_WORK, Cause.BATCHING)))
        # What is within the replay's error is blamed for no miss.
        bound = f"least({metric}_limit_ms, {1 - DRIFT} * {metric}_ms)"
        return f"""({metric}_ms / {metric}_limit_ms, CASE
            WHEN {alone} > {bound} THEN {largest(metric, OWN_WORK)}
            WHEN {sharing} > {bound} THEN '{Cause.BATCHING}'
            ELSE {largest(metric, (*FAULTS, Cause.UNEXPLAINED))} END)"""

    over = {metric: f"{metric}_ms > {metric}_limit_ms" for metric in Metric}
    excesses = ", ".join(f"if({over[metric]}, {excess(metric)}, NULL)" for metric in Metric)
    return f"(SELECT *, list_max([{excesses}])[2] AS cause FROM requests WHERE {' OR '.join(over.values())})"
