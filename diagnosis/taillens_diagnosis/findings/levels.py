"""A measured level of a load test, from its diagnosis or from its tester's summary."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from taillens_data.errors import NoDataError
from taillens_data.summaries import LoadSummary
from taillens_data.tables import CONCURRENCY_KEY, REQUEST_RATE_KEY, Boundary
from taillens_diagnosis.core.slo import Slo
from taillens_diagnosis.core.thresholds import MANY_FAILED
from taillens_diagnosis.findings.analysis import Analysis
from taillens_diagnosis.findings.shard import baseline_of
from taillens_diagnosis.measure.closed_loop import closed_loop
from taillens_diagnosis.measure.selection import Selection
from taillens_diagnosis.measure.stated import stated_attainment
from taillens_diagnosis.whatif.results import Level
from taillens_diagnosis.whatif.sizing import Measured
from taillens_diagnosis.whatif.stats import KEYS, Runs
from taillens_diagnosis.whatif.warnings import keeps_growing


def of_selection(name: str, selection: Selection, slo: Slo | None) -> Measured:
    """Only its load, which is all that there is to say where no request completed."""
    traffic = selection.traffic
    stated, per_s = (np.fmax.reduce(traffic.number([key])) for key in (CONCURRENCY_KEY, REQUEST_RATE_KEY))
    loop, seconds = closed_loop(traffic), np.ptp(traffic.arrival) / 1e9
    clients = loop.clients if loop else int(stated) if stated >= 1 and not per_s > 0 else None
    if not (clients or per_s > 0) and seconds > 0:
        per_s = (len(traffic) - 1) / seconds
    level = Level(
        name=name,
        measured=True,
        concurrency=clients,
        offered_per_s=float(per_s) if per_s > 0 else None,
        requests=len(traffic),
        attainment=0.0 if slo else None,
        meets_slo=False if slo else None,
        finding="No request completed.",
    )
    return Measured(level, frozenset(traffic.tally("model")), selection.rows.warnings)


def of_analysis(name: str, analysis: Analysis) -> Measured:
    found, slo = analysis.diagnosis, analysis.options.slo
    if found.sampling:
        raise NoDataError(f"{name} has only a sample of the spans, and a capacity needs every request.")
    bare, goodput, baseline, why = of_selection(name, analysis.selection, slo), found.goodput, None, ""
    if found.requests.failed_share > MANY_FAILED:
        why = (
            f"{found.requests.failed_share:.0%} of the requests failed, and a replay cannot predict failures."
        )
    elif slo and not goodput:
        why = "The SLO bounds a latency that these requests do not show."
    elif bare.level.concurrency == 1:
        why = "One user never shares a step, so the run does not show what that costs."
    else:
        try:
            baseline = baseline_of(analysis.shards)
        except NoDataError as error:
            why = str(error)
    behind = baseline and not baseline.clients and keeps_growing(Runs(baseline.requests, [baseline.observed]))
    figures = {key: each for key in KEYS if (each := getattr(found.metrics, key))}
    level = replace(
        bare.level,
        requests_per_s=found.throughput.requests_per_s if found.throughput else None,
        output_tokens_per_s=found.throughput.output_tokens_per_s if found.throughput else None,
        goodput_per_s=goodput.requests_per_s if goodput else None,
        attainment=goodput.attainment if goodput else None,
        meets_slo=goodput.attainment >= goodput.target and not behind if goodput else None,
        mean_ms={key: each.mean for key, each in figures.items()},
        p99_ms={key: each.p99 for key, each in figures.items()},
        cause=found.finding.cause,
        finding=found.finding.text,
    )
    replicas: int | None = baseline.replicas if baseline else len({each.replica for each in found.replicas})
    if found.boundary is Boundary.CLIENT or found.replicas[0].replica.startswith("bench/"):
        replicas = None
    return replace(bare, level=level, replicas=replicas, baseline=baseline, why_no_baseline=why)


def of_summary(name: str, summary: LoadSummary, slo: Slo | None, warnings: Sequence[str]) -> Measured:
    stated = summary.latencies_ms
    means, p99s = (
        {f"{metric}_ms": each[figure] for metric, each in stated.items() if figure in each}
        for figure in ("mean", "p99")
    )
    with suppress(KeyError):  # `vllm bench serve` states no E2E unless it is asked to
        if summary.mean_output_tokens:
            means.setdefault("e2e_ms", means["ttft_ms"] + means["tpot_ms"] * (summary.mean_output_tokens - 1))
    bounds, meets = stated_attainment(summary, slo) if slo else (None, None)
    level = Level(
        name=summary.stage or name,
        measured=True,
        concurrency=summary.concurrency,
        offered_per_s=summary.request_rate,
        requests=summary.completed and summary.completed + (summary.failed or 0),
        requests_per_s=summary.requests_per_s,
        output_tokens_per_s=summary.output_tokens_per_s,
        attainment_bounds=bounds,
        meets_slo=meets,
        mean_ms=means,
        p99_ms=p99s,
    )
    why = "A summary has no single requests to fit a model of the engine to."
    return Measured(level, frozenset(filter(None, [summary.model])), warnings, why_no_baseline=why)
