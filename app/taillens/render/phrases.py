"""The names, definitions and sentences that the terminal and the pages have in common."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import timezone

from taillens.base.zones import UTC, Zone
from taillens_data.store.imports import Imported
from taillens_data.store.writes import Counts as StoredCounts
from taillens_data.tables import Signal
from taillens_diagnosis.core import words
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.partial_results import Bounds
from taillens_diagnosis.core.results import (
    Counts,
    Diagnosis,
    Distribution,
    Effect,
    Finding,
    Goodput,
    Incident,
    Metrics,
    MixedBatch,
    Period,
    Split,
    Tenant,
    Throughput,
    Watermark,
)
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.words import percent as percent
from taillens_diagnosis.core.words import share as share

LATENCIES = (Metric.TTFT, Metric.TPOT, Metric.E2E)  # in the order in which they are shown
# Field of Metrics: its name and its definition.
METRICS = {
    "ttft_ms": ("TTFT", "Time to first token: arrival to first token, queueing included."),
    "tpot_ms": ("TPOT", "Time per output token: (E2E − TTFT) / (output tokens − 1), per request."),
    "e2e_ms": ("E2E", "End to end: arrival to last token."),
    "itl_ms": ("ITL", "Inter-token latency: every gap between tokens, pooled."),
    "worst_gap_ms": ("Worst gap", "Each request's longest gap between two tokens."),
}

WATERMARKS: Mapping[str, str] = {
    Signal.GPU_MEMORY_USED: "GPU memory",
    Signal.GPU_MEMORY_OTHERS: "Other processes' GPU memory",
    Signal.GPU_ALLOCATOR_PEAK: "Allocator peak",
    Signal.PROCESS_MEMORY: "Process memory",
    Signal.KV_USAGE: "KV cache",
    Signal.RUNNING: "Running",
    Signal.WAITING: "Waiting",
}

GIB = 2**30


def known_metrics(metrics: Metrics) -> dict[str, Distribution]:
    return {key: figures for key in METRICS if (figures := getattr(metrics, key)) is not None}


def milliseconds(ms: float | None) -> str:
    """About three significant digits, without the unit."""
    if ms is None:
        return "unknown"
    return f"{ms:,.0f}" if ms >= 99.95 else f"{ms:.1f}" if ms >= 0.995 or ms == 0 else f"{ms:.2f}"


def rate(per_s: float) -> str:
    return f"{per_s:,.0f}" if per_s >= 99.95 else f"{per_s:.1f}" if per_s >= 1 else f"{per_s:.2g}"


def rates(throughput: Throughput) -> list[str]:
    figures = {
        "requests/s": throughput.requests_per_s,
        "output tokens/s": throughput.output_tokens_per_s,
        "prompt + output tokens/s": throughput.all_tokens_per_s,
    }
    return [f"{rate(per_s)} {unit}" for unit, per_s in figures.items() if per_s is not None]


def phase_name(phase: str) -> str:
    return "overhead" if phase == "outside" else phase.replace("_", " ")


def percentile_name(split: Split) -> str:
    return f"P{split.percentile:g} {split.metric.upper()}"


def tail_name(split: Split) -> str:
    return f"slowest {100 - split.percentile:.6g}%"


def split_unit(split: Split) -> str:
    return "ms per token" if split.metric == "tpot" else "ms"


def worth_showing(cause: Cause, *splits: Split) -> bool:
    return any(split.causes_ms.get(cause, 0) > split.mean_ms / 1000 for split in splits)


def period(covered: Period, zone: Zone = UTC) -> str:
    length = None if covered.duration_s is None else words.duration(covered.duration_s * 1000)
    if covered.start_ns is None or covered.end_ns is None:
        return f"{length}, start time unknown" if length else "start times unknown"
    return zone.range(covered.start_ns, covered.end_ns, tenths=False) + (f" ({length})" if length else "")


def completed(counts: Counts) -> str:
    return "completions not counted" if counts.completed is None else f"{counts.completed:,} completed"


def outcomes(counts: Counts) -> str:
    failed = "failures not visible" if counts.failed is None else f"{counts.failed:,} failed"
    skipped = [f"{words.count(counts.skipped, 'record')} skipped"] if counts.skipped else []
    return ", ".join([completed(counts), failed, *skipped])


def attainment(goodput: Goodput) -> str:
    return met(f"{share(goodput.attainment)} ({goodput.met:,} of {goodput.judged:,})", goodput.slo)


def slo_met(result: Diagnosis) -> str | None:
    """The SLO's attainment, from the requests or else from the histograms."""
    if result.goodput:
        return attainment(result.goodput)
    scraped = result.scraped
    return (
        met(shares(scraped.attainment), scraped.slo)
        if scraped and scraped.slo and scraped.attainment
        else None
    )


def finding_in_zone(result: Diagnosis, zone: Zone) -> str:
    return in_zone(result.finding.text, zone, [result.finding, *result.incidents])


def in_zone(text: str, zone: Zone, named: Iterable[Finding | Incident]) -> str:
    """Rewrites the times of these findings or incidents, which `text` gives in UTC, for `zone`."""
    for each in named:
        if each.start_ns is not None and each.end_ns is not None:
            times = each.start_ns, each.end_ns
            text = text.replace(words.between(*times), words.between(*times, timezone(zone.offset)))
    return text


def by_harm(tenants: Sequence[Tenant]) -> list[Tenant]:
    """Sorts tenants by how far their share of the delay exceeds their share of the requests."""
    requests = sum(each.requests for each in tenants) or 1
    if not any(each.delay_caused_share for each in tenants):
        return list(tenants)
    return sorted(tenants, key=lambda each: each.requests / requests - (each.delay_caused_share or 0))


def met(how_many: str, slo: str) -> str:
    limits, _, target = slo.rpartition(",target=")
    return f"{how_many} met {limits.replace(',', ', ')}; the target is {target}"


def bounds(found: Bounds | None) -> str | None:
    """In ms."""
    if found is None:
        return None
    if found.high is None:
        return f"over {found.low:,g}"
    return f"{found.low:,g} to {found.high:,g}" if found.low else f"up to {found.high:,g}"


def shares(found: Bounds) -> str:
    low, high = share(found.low), share(found.high or 0)
    return low if low == high else f"{low} to {high}"


def watermark(signal: str, mark: Watermark) -> str:
    if signal.endswith("_bytes"):
        limit = "" if mark.capacity is None else f" of {mark.capacity / GIB:,.1f}"
        return f"{mark.peak / GIB:,.1f}{limit} GiB"
    return f"{mark.peak:.1%}" if signal == Signal.KV_USAGE else f"{mark.peak:,.0f}"


def assignments(values: Mapping[str, str]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())


def changes(values: Mapping[str, str]) -> str:
    """As `assignments`, but what is switched off is said in words."""
    return ", ".join(
        f"no {name.replace('_', ' ')}" if value == "false" else f"{name}={value}"
        for name, value in values.items()
    )


def effects(found: Sequence[Effect], most: int = 3) -> str:
    whose = {"short": "short requests’ ", "long": "long requests’ "}
    return "; ".join(
        f"{whose.get(each.requests, '')}{METRICS[each.metric][0].replace('Worst', 'worst')} "
        f"{milliseconds(each.before_ms)} → {milliseconds(each.after_ms)} ms"
        for each in found[:most]
    )


def imported(outcome: Imported) -> str:
    if not outcome.added.total:
        return f"Run {outcome.run!r} already holds these {_rows(outcome.already_stored)}; nothing changed."
    where = f"the new run {outcome.run!r}" if outcome.created else f"run {outcome.run!r}"
    sentences = [f"Added {_rows(outcome.added)} to {where}."]
    if outcome.already_stored.total:
        sentences.append(f"It already held {_rows(outcome.already_stored)}.")
    if outcome.skipped:
        sentences.append(f"Skipped {words.count(outcome.skipped, 'record')}.")
    return " ".join(sentences)


def _rows(counts: StoredCounts) -> str:
    kinds = {"request": counts.requests, "step": counts.steps, "sample": counts.samples}
    kinds["gateway record"] = counts.gateway_rows
    *first, last = [words.count(number, noun) for noun, number in kinds.items() if number]
    return f"{', '.join(first)} and {last}" if first else last


def batch_sentence(batch: MixedBatch) -> str:
    static = batch.kind == "static"
    longest = f"{batch.longest_prompt_tokens:,} tokens"
    if static:
        who = f"A static batch (longest prompt {longest}, longest output {batch.longest_output_tokens:,})"
    elif len(batch.long) == 1:
        who = f"One prompt of {longest}"
    else:
        who = f"{len(batch.long):,} prompts of up to {longest}"
    idle = "" if batch.idle_share is None else f" {batch.idle_share:.0%} of its slots stood idle."
    return (
        f"{who} held the engine for {words.duration((batch.end_ns - batch.start_ns) / 1e6)}. "
        f"{words.count(len(batch.short), 'short request')} lost {words.duration(batch.delay_ms)} in all, "
        f"the worst {words.duration(max(batch.delays_ms, default=0))}.{idle}"
    )
