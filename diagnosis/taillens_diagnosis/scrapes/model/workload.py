"""Synthetic requests with the arrivals, the lengths and the token totals that a replica's scrapes counted."""

import numpy as np
import pyarrow as pa
from scipy.special import ndtri

from taillens_data.tables import REQUESTS, Outcome, Signal
from taillens_diagnosis.core.arrays import MS, Floats, Ints, known
from taillens_diagnosis.core.thresholds import MIN_FOR_MEDIAN, SIGMAS
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.scrapes.history import Histogram
from taillens_diagnosis.scrapes.load import Load
from taillens_diagnosis.scrapes.selection import Scrapes
from taillens_diagnosis.simulator.workload import Workload

_USUAL_SIGMA = 0.6  # of the logarithm of a length, where no histogram shows it
_SAMPLE_EDGES = (0.1, 0.3, 0.5, 0.7, 0.9, 0.97)  # quantiles of a sample that stands in for a histogram


def histogram_of(sample: Floats) -> Histogram | None:
    if len(sample := known(sample)) < MIN_FOR_MEDIAN:
        return None
    edges = np.r_[np.unique(np.quantile(sample, _SAMPLE_EDGES)), np.inf]
    return Histogram(edges, np.diff(np.searchsorted(np.sort(sample), edges, "right"), prepend=0.0)[None, :])


def lengths_of(scrapes: Scrapes, sample: Traffic | None) -> tuple[Histogram | None, Histogram | None]:
    """Of the computed prompt tokens, and of the output. A histogram has more of the tail than a sample."""
    prompts = scrapes.histogram(Signal.COMPUTED_BUCKET) or scrapes.histogram(Signal.PROMPT_BUCKET)
    outputs = scrapes.histogram(Signal.OUTPUT_BUCKET)
    if sample is None:
        return prompts, outputs
    return prompts or histogram_of(sample.prompt_tokens), outputs or histogram_of(sample.output_tokens)


def workload_of(scrapes: Scrapes, load: Load, sample: Traffic | None, seed: int) -> Workload:
    """In ms from the start of the scrapes' period. Those that were in flight then arrive before it."""
    history, random = load.history, np.random.default_rng([seed, *load.history.replica.encode()])
    chosen = np.flatnonzero(scrapes.chosen(load))
    time_ns = history.time_ns[chosen[0] : chosen[-1] + 2]
    time_ms = (time_ns - (scrapes.period.start_ns or 0)) / MS
    interval = _interval_of_each(load.arrived[chosen])
    earlier = time_ms[0] - 1000 * load.lifetime_s * random.random(round(load.in_flight[chosen[0]]))
    arrival = np.sort(time_ms[interval] + np.diff(time_ms)[interval] * random.random(len(interval)))

    def lengths(histogram: Histogram | None, tokens: Floats, requests: Floats, within_s: float) -> Floats:
        """The requests that were counted within so much time share the tokens that were."""
        edges = np.r_[time_ns[:-1][:: max(round(within_s / history.spacing_s), 1)], time_ns[-1]]
        tokens, requests = (np.diff(history.total_at(each, edges)) for each in (tokens, requests))
        block = _interval_of_each(requests * len(arrival) / requests.sum())
        totals = tokens / np.maximum(requests, 1) * np.bincount(block, minlength=len(tokens))
        own = _lengths(histogram, block, totals, random)
        return np.concatenate([random.choice(own, len(earlier)), own])

    prompts, outputs = lengths_of(scrapes.of(load), sample)
    generated = history.gained(Signal.OUTPUT_TOKENS)
    lag_s = load.lifetime_s * (1 if load.counts_tokens_late else 0.5)
    computed = lengths(prompts, load.computed, load.prompts, 0)
    output = lengths(outputs, history.earlier(generated, lag_s), load.admitted, 2 * load.lifetime_s)
    cached = np.full(len(output), np.floor(load.cached[chosen].sum() / load.prompts[chosen].sum()))
    workload = Workload.of(np.r_[np.sort(earlier), arrival], computed + cached, cached, output)
    # With speculative decoding, vLLM counts one gap for all the tokens of a step.
    steps_a_token = min(load.decoded.sum() / max(generated.sum() - load.finished.sum(), 1), 1)
    return workload.with_columns(decode_steps=np.ceil(workload.decode_steps * round(steps_a_token, 2)))


def traffic_of(replica: np.ndarray, arrival_ns: Ints, work: Workload, ttft: Floats, e2e: Floats) -> Traffic:
    """As the rows that their spans would give. The latencies are in ms."""
    columns = {
        "replica": replica,
        "outcome": [str(Outcome.COMPLETED)] * len(work),
        "arrival_ns": arrival_ns,
        "ttft_ns": np.round(ttft * MS),
        "e2e_ns": np.round(e2e * MS),
        "decode_ns": np.round((e2e - ttft) * MS),
        "prompt_tokens": work.prompt,
        "cached_tokens": work.cached,
        "output_tokens": work.output,
    }
    nulls = {field.name: pa.nulls(len(work), field.type) for field in REQUESTS}
    return Traffic.of(pa.table(nulls | columns).cast(REQUESTS))


def _interval_of_each(counts: Floats) -> Ints:
    return np.repeat(np.arange(len(counts)), np.diff(np.round(np.cumsum(counts)), prepend=0).astype(int))


def _lengths(histogram: Histogram | None, block: Ints, totals: Floats, random: np.random.Generator) -> Floats:
    """For requests in order of their blocks. The longest go to the blocks with most tokens to spare."""
    room = np.bincount(block, minlength=len(totals)).astype(np.float64)
    normal = ndtri((np.arange(len(block), 0, -1) - 0.5) / len(block))
    mean = totals.sum() / len(block)
    if histogram:
        lengths = _quantiles(histogram, normal, mean)
    else:
        mean = np.median(totals[room > 0] / room[room > 0])
        lengths = mean * np.exp(_USUAL_SIGMA * normal - _USUAL_SIGMA**2 / 2)
    rest = np.cumsum(lengths[::-1])[::-1] / np.arange(len(block), 0, -1)
    left, free, placed = totals.copy(), room.copy(), np.empty(len(block), dtype=np.int64)
    for k, length in enumerate(lengths):
        placed[k] = at = np.argmax(np.where(free > 0, left - rest[k] * (free - 1), -np.inf))
        left[at] -= length
        free[at] -= 1
    if not histogram:  # more tokens than chance gives are taken to be one long request's
        blocks, longest = np.unique(placed, return_index=True)
        lengths[longest] += (left * (left > SIGMAS * lengths.std() * np.sqrt(room)))[blocks]
        lengths *= totals.sum() / lengths.sum()
    return np.maximum(np.round(lengths[np.lexsort((random.random(len(block)), placed))]), 1)


def _quantiles(histogram: Histogram, normal: Floats, mean: float) -> Floats:
    """Log-normal within each bucket, and then moved within it until the mean is exact."""
    counts = histogram.counts[0][used := histogram.counts[0] >= 0.5]
    low, high = histogram.lower_edges[used] + 1, histogram.edges[used]
    points = ndtri(np.cumsum(counts)[:-1] / counts.sum())
    # The outer buckets have no end to their ranks, so they go on as their neighbours do.
    inner = np.log(high / low)[1:-1] / np.maximum(np.diff(points), 1e-9)
    outer = np.minimum(inner[[0, -1]] if len(inner) else [_USUAL_SIGMA / 2] * 2, _USUAL_SIGMA)
    bucket, lengths = np.searchsorted(points, normal), mean * np.exp(outer[0] * normal)
    if len(points):
        edge, point = np.r_[high[0], low[1:]][bucket], np.r_[points[0], points][bucket]
        lengths = edge * np.exp(np.r_[outer[0], inner, outer[1]][bucket] * (normal - point))
    for _ in range(5):
        lengths = np.clip(lengths, low[bucket], high[bucket])
        lengths *= mean / lengths.mean()
    return np.asarray(lengths)
