"""The report that `taillens diagnose` prints."""

from dataclasses import replace

from taillens.base.zones import Zone
from taillens.render import phrases, remedies
from taillens.render.tables import diagnosis as tables
from taillens.render.tables import scrapes as scrape_tables
from taillens.render.tables import tenants as tenant_tables
from taillens.render.terminal.fleet import incidents_and_replicas, unusual_engines
from taillens.render.terminal.layout import Report, heading, labelled, plain, table, warnings
from taillens_diagnosis.core import words
from taillens_diagnosis.core.results import AnyDiagnosis, Diagnosis, MetricsDiagnosis

_MOST_ROWS = 3  # of batches, and of culprits
_LEAST_EXCESS = 0.3  # of a group's share of the delay over its share of the requests, for it to be listed


def diagnosis_report(result: AnyDiagnosis, source: str) -> Report:
    yield plain(f"{source}: {phrases.period(result.period)}")
    yield from _finding(result)
    yield from incidents_and_replicas(result)
    yield from _of_metrics(result) if isinstance(result, MetricsDiagnosis) else _of_requests(result)
    yield from _remedies(result)
    yield from warnings(result.warnings)


def _of_metrics(result: MetricsDiagnosis) -> Report:
    yield from table(scrape_tables.histograms(result.scraped))
    yield from _load(result)
    yield from table(scrape_tables.phases(result.scraped))
    yield from table(scrape_tables.losses(result.scraped))


def _of_requests(result: Diagnosis) -> Report:
    for side in [result.boundary, *["client"] * bool(result.client)]:
        latencies = tables.latencies(result, side).without("At the", "Definition")
        yield from table(latencies.compact(f"Latency at the {side}, in ms"))
    yield from table(tenant_tables.gateway(result).compact("Latency at the gateway, in ms"))
    yield from table(scrape_tables.histograms(result.scraped))
    yield from _load(result)
    yield from table(tables.phases(result))
    yield from table(tables.causes(result))
    if result.mixed_batches:
        yield from _mixed_batches(result)
    if len(result.classes) > 1:
        yield from table(tables.classes(result).compact("Latency in ms, by length in tokens"))
    yield from _tenants(result)
    yield from unusual_engines(result)


def _finding(result: AnyDiagnosis) -> Report:
    yield heading(result.finding.text)
    errors = [each.fit_error for each in result.replicas if each.fit_error is not None]
    fit = f". The replay matches a typical request's time to within {max(errors):.1%}" if errors else ""
    yield plain(f"Evidence: {result.finding.evidence}{fit}. {result.finding.record_next or ''}", "dim")


def _load(result: AnyDiagnosis) -> Report:
    lines = [("Requests", "in the sample, " * bool(result.sampling) + phrases.outcomes(result.requests))]
    if result.gateway and (failures := tenant_tables.gateway_failures(result)):
        lines.append(("Gateway", failures))
    if result.throughput:
        lines.append(("Throughput", ", ".join(phrases.rates(result.throughput))))
    if goodput := result.goodput:
        per_s = (
            "" if goodput.requests_per_s is None else f"{phrases.rate(goodput.requests_per_s)} requests/s: "
        )
        lines.append(("Goodput", per_s + phrases.attainment(goodput)))
    elif result.scraped and (met := phrases.bounded_attainment(result.scraped)):
        lines.append(("SLO", met))
    peaks = [
        f"{phrases.WATERMARKS.get(signal, signal)} {phrases.watermark(signal, mark)}"
        for signal, mark in result.watermarks.items()
    ]
    if peaks:
        lines.append(("Peaks", "; ".join(peaks)))
    yield heading("Load")
    yield labelled(lines)


def _mixed_batches(result: Diagnosis) -> Report:
    batches = result.mixed_batches
    worst = f", the worst {_MOST_ROWS}" * (len(batches) > _MOST_ROWS)
    title = f"Long requests delayed short ones {words.count(len(batches), 'time')}{worst}"
    listed = tables.batches(batches[:_MOST_ROWS], Zone(), most_ids=1).without("Rank", "Evidence", "Replica")
    yield from table(replace(listed, title=title))
    groups = [
        each for each in result.culprits if each.share_of_delay - each.share_of_requests >= _LEAST_EXCESS
    ]
    yield from table(tables.culprits(groups[:_MOST_ROWS]))


def _tenants(result: Diagnosis) -> Report:
    if len(result.tenants) > 1:
        listed = tenant_tables.tenants(result)
        yield from table(listed.compact(f"{listed.title}, with P99s in ms"))


def _remedies(result: AnyDiagnosis) -> Report:
    lines = []
    for number, card in enumerate(remedies.cards(result), start=1):
        lines.append((f"{number}.", card.action + f" ({card.flag})" * bool(card.flag)))
        notes = {"Predicted": card.gain, **card.notes}
        lines += [("", f"{name}: {text}") for name, text in notes.items() if text]
    if lines:
        yield heading(remedies.title(result))
        yield labelled(lines)
