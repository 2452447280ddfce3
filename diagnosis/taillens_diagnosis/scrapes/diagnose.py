"""The whole diagnosis of a run that has scrapes and no requests."""

from collections.abc import Iterator

from taillens_data.errors import NoDataError
from taillens_data.tables import Rows, Signal
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.results import Diagnosis, Measurements
from taillens_diagnosis.core.words import count
from taillens_diagnosis.findings.fleet import fleet
from taillens_diagnosis.findings.headline import finding
from taillens_diagnosis.findings.remedies import unpredicted
from taillens_diagnosis.findings.review import review
from taillens_diagnosis.measure import samples
from taillens_diagnosis.scrapes import figures
from taillens_diagnosis.scrapes.history import with_replica_names
from taillens_diagnosis.scrapes.losses import scrape_losses
from taillens_diagnosis.scrapes.selection import Scrapes


def diagnose_scrapes(scrapes: Scrapes, rows: Rows, options: AnalysisOptions) -> Diagnosis:
    if options.window.where or options.length_class or options.group_by:
        raise NoDataError("Metrics cannot tell requests apart by an attribute or a length; that takes spans.")
    losses = scrape_losses(scrapes, options.slo)
    readings = with_replica_names(rows.samples) if options.window.replica else rows.samples
    measured = Measurements(
        period=scrapes.period,
        requests=losses.requests,
        throughput=figures.throughput(scrapes),
        tail=None,
        typical=None,
        watermarks=samples.watermarks(samples.within(readings, scrapes.period, options.window.replica)),
        conditions=dict(rows.conditions),
        warnings=(*rows.warnings, *warnings_of(scrapes, options), *_unused(rows, scrapes, options)),
    )
    reviewed = review(losses, scrapes.period, options)
    found = finding(measured, losses, options.slo, reviewed.trend)
    several = any(len(each.loads) > 1 for each in scrapes.groups)
    remedies = unpredicted(found.cause, _conditions(rows, scrapes, found.cause), several)
    return Diagnosis(
        **vars(measured),
        **reviewed._asdict(),
        finding=found,
        remedies=remedies if found.fault else (),
        incidents=losses.incidents,
        fleet=fleet(losses, scrapes.period),
        scraped=figures.scraped(scrapes, options.slo),
    )


def _conditions(rows: Rows, scrapes: Scrapes, cause: Cause) -> dict[str, str]:
    """With what the remedies need to know of the replica that lost most to the cause."""
    found, own = dict(rows.conditions), [each for each in scrapes.delays if each.cause is cause]
    if own:
        history = max(own, key=lambda each: each.lost_s.sum()).load.history
        if history.role:
            found |= {"disaggregated": "true", f"{history.role}_pool": history.replica}
        if slots := history.gauge(Signal.ADAPTER_SLOTS).max():
            found["max_loras"] = f"{slots:.0f}"
    return found


def _unused(rows: Rows, scrapes: Scrapes, options: AnalysisOptions) -> Iterator[str]:
    if rows.samples["time_ns"].null_count and not scrapes.single:
        yield "Scrapes without times cannot be placed among those with times, and were left out."
    given = {
        "--metric": not options.any_metric,
        "--percentile": options.percentile != AnalysisOptions.percentile,
        "--long-prompt": options.long_prompt_tokens,
        "--long-output": options.long_output_tokens,
        "--sample-rate": options.sample_rate,
    }
    if flags := [flag for flag, value in given.items() if value]:
        yield f"With metrics alone, the finding weighs all latencies. Not used: {', '.join(flags)}."


def warnings_of(scrapes: Scrapes, options: AnalysisOptions) -> Iterator[str]:
    if cancelled := round(scrapes.gained(Signal.CANCELLED) or 0):
        yield f"The clients of {count(cancelled, 'request')} hung up. Those are not counted as failed."
    if attempts := round(scrapes.total(lambda load: load.abandoned.attempts)):
        yield (
            f"Clients gave up on about {count(attempts, 'attempt')} between admission and the first token. "
            "Those are in no count or latency here, and vLLM counts none that was still in the queue."
        )
    if (ttft := scrapes.histogram(Signal.TTFT_BUCKET)) and ttft.at_most:
        yield (
            "No histogram holds a whole request's TTFT or E2E. Their means are the sum of the prefill pool's "
            "and the decode pool's, without the proxy's time, and their percentiles are bounded from both. "
            "Where the halves overlap (push mode), the sum is too high."
        )
    elif scrapes.lacks_prefills:
        yield "TTFT and E2E are those of the decode pool, without the time in the prefill pool before it."
    if scrapes.single:
        yield (
            "With one scrape of an engine, the counts and latencies are of all the time since it started."
            if any(load.history.since_start for load in scrapes.loads)
            else "The scrapes have no times. The counts and latencies are of what came between them."
        )
        return
    if restarts := round(scrapes.total(lambda load: load.history.restarted)):
        yield f"The counters show {count(restarts, 'restart')} of an engine. That time is not judged."
    if scrapes.from_logs:  # an idle engine writes no lines, so a pause in them is no hole
        return
    if holes := round(scrapes.total(lambda load: ~load.history.unbroken & ~load.history.restarted)):
        yield f"The scrapes have {count(holes, 'hole')}, which cannot be judged."
    if options.slo and options.slo.class_limits_ms:
        yield "Histograms have no classes, so the SLO cannot be judged from them."
