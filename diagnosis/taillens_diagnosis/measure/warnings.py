"""Reasons to read the statistics with care, each as a sentence."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from taillens_data.tables import STAGE_KEY, Boundary
from taillens_diagnosis.core.arrays import MS
from taillens_diagnosis.core.options import EXPORT_DELAY_NS, AnalysisOptions
from taillens_diagnosis.core.results import Summary
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.core.words import count, duration
from taillens_diagnosis.measure.closed_loop import pacing_of
from taillens_diagnosis.measure.metrics import Gaps, leaves_out_queue
from taillens_diagnosis.measure.percentiles import Ranked


def warnings_of(summary: Summary, traffic: Traffic, options: AnalysisOptions) -> Iterator[str]:
    yield from _few_requests(summary)
    if options.slo and not summary.goodput:
        yield _unjudged_slo(traffic)
    yield from _failures(summary)
    yield from _missing_values(summary, traffic)
    yield from _sweep(traffic)
    yield from _warm_up(summary, traffic, options)
    yield from _client(summary)
    yield from _provisional(summary, traffic, options)


def _few_requests(summary: Summary) -> Iterator[str]:
    tail = summary.tail
    if tail.count <= 2:
        enough = round(1000 / (100 - tail.percentile))
        of_all = f" of {completed:,}" if (completed := summary.requests.completed or 0) > tail.count else ""
        yield (
            f"The P{tail.percentile:g} rests on {count(tail.count, 'request')}{of_all}; "
            f"about {enough:,} would put ten in the tail."
        )


def _unjudged_slo(traffic: Traffic) -> str:
    if leaves_out_queue(traffic).any():
        return (
            "The SLO is not judged: this source's TTFT and E2E leave out the wait in the queue. "
            "Bound only TPOT, or measure at the client with `taillens bench`."
        )
    return "The SLO is not judged: no request reports every latency that it bounds."


def _failures(summary: Summary) -> Iterator[str]:
    failed, completed = summary.requests.failed, summary.requests.completed or 0
    if failed is None:
        missed = (
            "this source leaves no record of an aborted or refused request"
            if summary.requests.failed_in_scrapes is None
            else "the /metrics scrape counts no error or refusal, but misses requests whose client gave up"
        )
        yield (
            f"Failures are not visible: {missed}. "
            "A gateway's spans, a client's file or the taillens plug-in would count them."
        )
    elif failed > (failed + completed) * (100 - summary.tail.percentile) / 100:
        yield (
            f"{failed:,} of {failed + completed:,} requests failed ({failed / (failed + completed):.0%}), "
            "more than the tail holds. The latencies are of the rest, and may look better for it."
        )


def _missing_values(summary: Summary, traffic: Traffic) -> Iterator[str]:
    for column, requests in sorted(Counter(pc.list_flatten(traffic.table["discarded"]).to_pylist()).items()):
        name = column.removesuffix("_ns")
        hint = " A negative queue time usually means that the request was preempted and queued again."
        yield (
            f"An impossible {name} value was treated as unknown in {count(requests, 'request')}."
            + hint * (name == "queue")
        )
    completed = summary.requests.completed or 0
    lacking = [f"{phase} by {n:,}" for phase, n in summary.requests.with_phase.items() if n < completed]
    if lacking and summary.boundary is Boundary.SERVER:
        yield f"Not every phase is reported: {', '.join(lacking)} of {count(completed, 'request')}."


def chunk_warnings(gaps: Gaps) -> Iterator[str]:
    if gaps.between_chunks and (ratio := gaps.between_tokens / gaps.between_chunks) > 1.1:
        yield f"A chunk carries {ratio:.1f} tokens on average: ITL is per chunk here, and TPOT per token."


def _sweep(traffic: Traffic) -> Iterator[str]:
    """Only one that the source declares: real load goes up and down all day."""
    stages = pc.unique(traffic.attribute(STAGE_KEY)).drop_null().to_pylist()
    if len(stages) > 1:
        yield (
            f"This run is a sweep of {len(stages)} load levels, so its percentiles are of a mixture. "
            f"`taillens capacity` gives each; or select one, as with --where '{STAGE_KEY}={stages[-1]}'."
        )


def _warm_up(summary: Summary, traffic: Traffic, options: AnalysisOptions) -> Iterator[str]:
    values = traffic.metric_ms(options.metric)
    timed = ~(np.isnan(values) | np.isnan(traffic.arrival))
    values, arrival = (values, traffic.arrival) if timed.all() else (values[timed], traffic.arrival[timed])
    if len(values) < 25:
        return
    many = max(5, round(len(values) * (1 - options.percentile / 100)))
    slowest = np.flatnonzero(values >= Ranked(values).at(len(values) - many))
    last = arrival[slowest].max()
    early = arrival <= last
    if (
        np.count_nonzero(early) <= 0.2 * len(early)
        and np.median(values[early][np.argsort(arrival[early])[:5]]) > summary.typical.value_ms
        and not pacing_of(traffic).opening.any()  # the finding names a test's own start
    ):
        yield (
            f"The {len(slowest)} slowest requests all arrived in the first "
            f"{duration((last - arrival.min()) / MS)}. If that was warm-up, leave it out with --warmup."
        )


def _client(summary: Summary) -> Iterator[str]:
    client, server = summary.client, summary.metrics.ttft_ms
    if client is None:
        return
    if not client.joined:
        yield (
            "The client's requests match no span by id, nor by times and lengths, so the two sides are "
            "shown but not joined. Are they of the same run?"
        )
    if client.unreported:
        yield (
            f"No span matches {count(len(client.unreported), 'request')} that the client sent. "
            "Server traces omit abandoned requests, which are often the slowest."
        )
    unseen = client.unseen_ttft_ms
    if unseen and server and not summary.outside and (unseen.p99 > server.p99 / 2 or unseen.p50 > server.p50):
        yield (
            f"The client waited longer for the first token than the server saw: {duration(unseen.p50)} more "
            f"at the median, {duration(unseen.p99)} at P99. Check the network and the load generator."
        )


def _provisional(summary: Summary, traffic: Traffic, options: AnalysisOptions) -> Iterator[str]:
    if options.now_ns is None or summary.period.start_ns is None or not summary.metrics.e2e_ms:
        return
    lag = summary.metrics.e2e_ms.max * MS + EXPORT_DELAY_NS
    if traffic.epoch_ns(np.fmax.reduce(traffic.arrival) + lag) > options.now_ns:
        yield f"The last {duration(lag / MS)} are provisional: slow requests report only when they end."
