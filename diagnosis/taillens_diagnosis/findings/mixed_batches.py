"""Mixed batches: the stretches in which long requests did harm."""

from collections.abc import Iterable, Iterator

import numpy as np

from taillens_diagnosis.core.arrays import Ints, Mask
from taillens_diagnosis.core.intervals import union
from taillens_diagnosis.core.results import MixedBatch
from taillens_diagnosis.ledger.attribution import Attribution
from taillens_diagnosis.ledger.replica import ReplicaLedger

MOST_BATCHES = 1000
_MIN_DELAY_STEPS = 5  # a shorter delay is within the replay's noise, and nobody feels it


def mixed_batches(replica: ReplicaLedger, chosen: Mask) -> tuple[MixedBatch, ...]:
    return worst_first(_batches(replica, replica.attribution, chosen) if replica.attribution else ())


def worst_first(batches: Iterable[MixedBatch]) -> tuple[MixedBatch, ...]:
    return tuple(sorted(batches, key=lambda batch: (-batch.delay_ms, batch.start_ns))[:MOST_BATCHES])


def _batches(replica: ReplicaLedger, attribution: Attribution, chosen: Mask) -> Iterator[MixedBatch]:
    model, holds, blame = attribution.model, attribution.exposure.holds, attribution.blame
    timeline = model.fitted.timeline
    began, ended = np.full(len(timeline), np.inf), np.full(len(timeline), -np.inf)
    np.minimum.at(began, holds.culprit, holds.start)
    np.maximum.at(ended, holds.culprit, holds.end)
    holders = np.unique(holds.culprit)
    start, end = began[holders], ended[holders]
    # Static batches follow each other without a gap, and must not merge for that.
    stretches = union(start, np.maximum(end - timeline.step / 2, start + 1e-9))
    stretch_of = np.zeros(len(timeline), dtype=np.int64)
    stretch_of[holders] = stretches.holding(start)

    stretch, victim, culprit = stretch_of[blame.culprit], blame.victim, blame.culprit
    _, same = np.unique(stretch * len(timeline) + victim, return_inverse=True)
    noticeable = np.bincount(same, blame.delay)[same] >= _MIN_DELAY_STEPS * timeline.step
    pairs = np.flatnonzero(noticeable & chosen[timeline.row[victim]])
    worst, _ = _ranked(stretch[pairs], blame.delay[pairs])
    pairs = pairs[np.isin(stretch[pairs], worst[:MOST_BATCHES])]
    pairs = pairs[np.argsort(stretch[pairs], kind="stable")]
    delay_ms = blame.delay * timeline.clock.unit_ms
    ids = replica.traffic.table["request_id"].combine_chunks()

    for part in np.split(pairs, np.flatnonzero(np.diff(stretch[pairs])) + 1) if len(pairs) else ():
        (short, delays), (long, _) = (_ranked(who[part], delay_ms[part]) for who in (victim, culprit))
        yield MixedBatch(
            evidence=replica.evidence,
            kind="static" if model.batches else "prefill",
            replica=replica.name,
            start_ns=timeline.clock.epoch_ns(began[long].min()),
            end_ns=timeline.clock.epoch_ns(ended[long].max()),
            long=tuple(ids.take(timeline.row[long]).to_pylist()),
            short=tuple(ids.take(timeline.row[short]).to_pylist()),
            delays_ms=tuple(delays),
            delay_ms=sum(delays),
            longest_prompt_tokens=int(timeline.prompt[long].max()),
            longest_output_tokens=int(timeline.output[long].max()),
            idle_share=model.batches.idle_share(timeline, long[0]) if model.batches else None,
        )


def _ranked(who: Ints, delay: np.ndarray) -> tuple[Ints, list[float]]:
    each, index = np.unique(who, return_inverse=True)
    sums = np.bincount(index, delay)
    order = np.argsort(-sums, kind="stable")
    return each[order], sums[order].tolist()
