"""The headline figures, each with its boundary, its count and its definition."""

from collections.abc import Mapping
from dataclasses import dataclass

from taillens.render import phrases
from taillens.render.phrases import milliseconds, rate
from taillens_diagnosis.core import words
from taillens_diagnosis.core.partial_results import Bounds, HistogramFigures
from taillens_diagnosis.core.results import Diagnosis, Distribution, Incident
from taillens_diagnosis.core.slo import Metric, Slo

_P99 = 0.99
_THROUGHPUT = "Completed requests over the period, for the whole system."
_GOODPUT = "Requests per second that met every bound of the SLO. A failed request meets none."
_FAILURES = (
    "Failed, cancelled and refused requests, which are left out of the latencies. Stock vLLM sends no span "
    "for them: scrape its /metrics, add a client's file, or use the plug-in."
)


@dataclass(frozen=True)
class Tile:
    label: str
    value: str
    details: tuple[str, ...]
    meaning: str
    verdict: str | None = None  # against the SLO
    good: bool | None = None


def headline_tiles(result: Diagnosis, slo: Slo | None, within_bounds: Mapping[Metric, float]) -> list[Tile]:
    if result.scraped and not result.tail:
        histograms = result.scraped.histograms
        # SGLang has no histogram of TPOT, so ITL stands in.
        keys = ("ttft_ms", "tpot_ms" if "tpot_ms" in histograms else "itl_ms", "e2e_ms")
        latencies: list[Tile | None] = [_bounded(key, histograms[key]) for key in keys if key in histograms]
    else:
        latencies = [_latency(result, metric, slo, within_bounds.get(metric)) for metric in phrases.LATENCIES]
    return list(filter(None, [*latencies, _throughput(result), _goodput(result, slo), _failures(result)]))


def incident_tiles(incident: Incident) -> list[Tile]:
    lost, length = incident.lost_ms, (incident.end_ns - incident.start_ns) / 1e6
    found = [
        Tile("Lasted", words.duration(length), (), "From the first request that it delayed to the last."),
        Tile("Time lost", words.duration(lost), (), "To this cause, summed over the requests."),
    ]
    if requests := incident.requests:
        found += [
            Tile("Requests delayed", f"{requests:,}", (), "Those that it delayed noticeably."),
            Tile("Mean delay", words.duration(lost / requests), (), "The time lost, over those requests."),
        ]
    return found


def _bounded(key: str, figures: HistogramFigures) -> Tile:
    name, meaning = phrases.METRICS[key]
    value = _short(figures.p99) if figures.p99 else "unknown"
    details = (f"mean {milliseconds(figures.mean)} ms",)
    return Tile(
        f"P99 {name}", value, details, f"{meaning} A histogram only bounds a percentile; its mean is exact."
    )


def _short(bounds: Bounds) -> str:
    """Uses seconds for large bounds, since a tile is too narrow for two long numbers."""
    unit, per = ("s", 1000) if (bounds.high or bounds.low) >= 1000 else ("ms", 1)
    if bounds.high is None:
        return f"> {bounds.low / per:g} {unit}"
    return f"{bounds.low / per:g}–{bounds.high / per:g} {unit}"


def _latency(result: Diagnosis, metric: Metric, slo: Slo | None, within: float | None) -> Tile | None:
    name, meaning = phrases.METRICS[f"{metric}_ms"]
    figures: Distribution | None = getattr(result.metrics, f"{metric}_ms")
    if figures is None:
        return None
    meaning += f" Measured at the {result.boundary}, of {figures.count:,} completed requests."
    details = [f"P50 {milliseconds(figures.p50)} · P95 {milliseconds(figures.p95)}"]
    if result.client and (seen := getattr(result.client.metrics, f"{metric}_ms")):
        details.append(f"client's P99 {milliseconds(seen.p99)} ms")
    if metric is Metric.E2E and result.gateway and (held := result.gateway.held_ms):
        details.append(f"gateway adds {milliseconds(held.p99)} ms")
        meaning += " What the gateway adds is the P99 of its E2E less the server's."
    verdict, good = None, None
    if slo and within is not None:
        bound = "in SLO" if slo.class_limits_ms else f"within {slo.limits_ms[metric]:,g} ms"
        verdict, good = f"{phrases.share(within)} {bound}", within >= slo.target
        if good and within < _P99:  # a check mark would suggest that the P99 is within the bound
            good = None
    return Tile(f"P99 {name}", f"{milliseconds(figures.p99)} ms", tuple(details), meaning, verdict, good)


def _throughput(result: Diagnosis) -> Tile | None:
    if result.throughput is None:
        return None
    value = f"{rate(result.throughput.requests_per_s)} req/s"
    counted = f"n = {result.requests.completed or 0:,} at the {result.boundary}"
    return Tile("Throughput", value, (*phrases.rates(result.throughput)[1:2], counted), _THROUGHPUT)


def _goodput(result: Diagnosis, slo: Slo | None) -> Tile | None:
    if slo is None:
        return None
    goodput, target = result.goodput, f"the target is {phrases.share(slo.target)}"
    if goodput is None and result.scraped and (met := result.scraped.attainment):
        good = True if met.low >= slo.target else False if (met.high or 0) < slo.target else None
        verdict = {True: "target met", False: "target missed", None: "the buckets do not decide"}[good]
        meaning = f"The share of the requests that met the SLO: {phrases.slo_met(result)}."
        return Tile("In SLO", phrases.shares(met), (target,), meaning, verdict, good)
    if goodput is None:
        return None  # the finding says that the SLO cannot be judged
    counts, good = (f"{goodput.met:,} of {goodput.judged:,} met it",), goodput.attainment >= goodput.target
    meaning, share = f"{phrases.attainment(goodput)}.", phrases.share(goodput.attainment)
    if goodput.requests_per_s is None:
        return Tile("In SLO", share, counts, meaning, f"target {'met' if good else 'missed'}", good)
    value = f"{rate(goodput.requests_per_s)} req/s"
    return Tile("Goodput", value, counts, f"{_GOODPUT} {meaning}", f"{share} in SLO", good)


def _failures(result: Diagnosis) -> Tile | None:
    counts = result.requests
    details = [phrases.completed(counts), *([f"{counts.skipped:,} skipped"] if counts.skipped else [])]
    if result.gateway:
        details.append(f"{result.gateway.failed:,} failed at the gateway")
    if counts.failed is None:
        at_gateway = result.gateway and result.gateway.failed
        return Tile("Errors", f"{at_gateway:,}", ("at the gateway",), _FAILURES) if at_gateway else None
    verdict = f"{phrases.share(counts.failed_share)} of requests" if counts.failed_share else None
    return Tile("Errors", f"{counts.failed:,}", tuple(details), _FAILURES, verdict, not counts.failed)
