"""What the times of streamed chunks show. An engine serves all streams in a step, so they share its gaps."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from taillens_data.tables import STEPS
from taillens_diagnosis.core.arrays import Floats, Ints, Mask, group_medians
from taillens_diagnosis.core.intervals import concurrency_at, union
from taillens_diagnosis.core.thresholds import MAJORITY, MIN_FOR_PATTERN, MIN_REPEATS, NEARLY_ALL
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.fit.timeline import SLACK_STEPS, RequestTimeline
from taillens_diagnosis.measure.bursts import chunk_bursts
from taillens_diagnosis.measure.metrics import token_gaps

_LONG_GAP = 3  # times the usual gap: a client's own jitter makes few as long
_EDGE = 0.25  # of a gap, at either end, in which other streams may be read a little earlier or later
_STOOD_STILL = 0.25  # the other streams got at most this share of their usual chunks
_PREEMPTED_GAP = 10  # times the usual gap
_OVERLAPPED = 0.2  # of the first tokens near a long gap; by chance a few per cent come a step after one
_PARTS = 6  # of the run, so that an incident stays in its own groups of steps
_SIZE_RATIO = 1.4  # between the batches of two groups


@dataclass(frozen=True)
class Streams:
    """Every gap between two chunks, on the timeline's clock."""

    timeline: RequestTimeline
    request: Ints
    start: Floats
    end: Floats

    @cached_property
    def chunks(self) -> Floats:
        return np.sort(np.r_[self.timeline.first[self.timeline.timed], self.end])

    @cached_property
    def usual_gap(self) -> float:
        return float(np.median(self.end - self.start))

    @cached_property
    def _long(self) -> tuple[Ints, Mask]:
        """The long gaps that other streams ran beside, and whether those stood still too."""
        long = np.flatnonzero(self.end - self.start > _LONG_GAP * self.usual_gap)
        edge = _EDGE * (self.end - self.start)[long]
        since, until = self.start[long] + edge, self.end[long] - edge
        streaming = self.timeline.take(np.unique(self.request))
        others = concurrency_at(streaming.first, streaming.finish, (since + until) / 2) - 1
        got = np.searchsorted(self.chunks, until) - np.searchsorted(self.chunks, since)
        still = got < _STOOD_STILL * others * (until - since) / self.usual_gap
        return long[others > 0], still[others > 0]

    @property
    def shared(self) -> float | None:
        """The share of the long gaps that the other streams had too. None if there are too few to say."""
        long, still = self._long
        return float(still.mean()) if len(long) >= MIN_FOR_PATTERN else None

    @property
    def preemptions(self) -> Ints:
        """The gaps in which one stream stood still for long while the others went on."""
        long, still = self._long
        return long[~still & ((self.end - self.start)[long] > _PREEMPTED_GAP * self.usual_gap)]

    @property
    def preemptions_by_request(self) -> Floats:
        return np.bincount(self.request[self.preemptions], minlength=len(self.timeline)).astype(np.float64)

    @property
    def unprompted(self) -> tuple[int, int]:
        """Of the pauses that all streams shared, how many came while no request waited for a first token."""
        long, still = self._long
        edge = _EDGE * (self.end - self.start)[long[still]]
        pauses = union(self.start[long[still]] + edge, self.end[long[still]] - edge)
        waiting = union(self.timeline.arrival, self.timeline.first + self.usual_gap)
        return int((waiting.covered(*pauses) == 0).sum()), len(pauses.start)

    @property
    def overlaps_steps(self) -> bool:
        """With async scheduling a slow launch delays the result before it, and its own follows a step on."""
        long, still = self._long
        ends, first = np.r_[-np.inf, np.sort(self.end[long[still]])], self.timeline.first[self.timeline.timed]
        after = (first - ends[np.searchsorted(ends, first + self.usual_gap / 2) - 1]) / self.usual_gap
        later = np.count_nonzero(np.round(after) == 1)
        return bool(later >= MIN_FOR_PATTERN and later > _OVERLAPPED * np.count_nonzero(np.round(after) <= 1))

    def steps(self) -> "StreamedSteps":
        timeline, middle = self.timeline, (self.start + self.end) / 2
        resumed = self.end[self.preemptions] - SLACK_STEPS * timeline.step
        if len(middle) < NEARLY_ALL * timeline.decode_steps[np.unique(self.request)].sum():
            return StreamedSteps(resumed)  # a gap may hold several steps
        slack = SLACK_STEPS * timeline.step
        prefills = union(
            np.r_[timeline.admitted, resumed] - slack, np.r_[timeline.first, resumed + slack] + slack
        )
        plain = prefills.covered(self.start, self.end) == 0
        moment = middle[plain]
        sequences, context = (
            concurrency_at(timeline.first, timeline.finish, moment, each)
            for each in (None, timeline.prompt + timeline.output / 2)
        )
        part = np.floor(moment / timeline.end.max() * _PARTS)
        size = np.round(np.log(np.maximum(sequences, 1)) / np.log(_SIZE_RATIO)).astype(np.int64)
        group = size * (_PARTS + 1) + part.astype(np.int64)
        gaps = (self.end - self.start)[plain]
        medians = [group_medians(group, each)[1] for each in (moment, sequences, context, gaps)]
        groups, index = np.unique(group, return_inverse=True)
        count = np.bincount(index, 1 / np.maximum(sequences, 1))
        closed = np.isfinite(timeline.clients).all()
        kept = count >= (MIN_REPEATS if closed else MIN_FOR_PATTERN)
        weight, size = np.sqrt(count[kept]), groups[kept] // (_PARTS + 1)
        if closed:  # it holds one size of batch, so only its few last steps show what one more request costs
            weight /= np.bincount(size, weight)[size]
        return StreamedSteps(resumed, np.c_[np.column_stack(medians)[kept], weight / weight.sum()])


class StreamedSteps(NamedTuple):
    """What a fit takes from the streams."""

    resumed: Floats = np.empty(0)  # when preempted requests went on
    # A row for each part of the run and size of batch: the median moment, requests, context and duration
    # of its steps without a prefill, and their share of the weight in a fit.
    decodes: Floats = np.empty((0, 5))


def streams_of(traffic: Traffic, timeline: RequestTimeline) -> Streams | None:
    if traffic.table["chunk_gaps_ns"].null_count == len(traffic) or chunk_bursts(traffic):
        return None
    request, gaps_ms = token_gaps(traffic.take(timeline.row), STEPS.empty_table())
    if len(np.unique(request)) <= MAJORITY * (timeline.timed & (timeline.output > 1)).sum():
        return None
    gaps = np.nan_to_num(gaps_ms) / timeline.clock.unit_ms
    passed = np.cumsum(gaps)
    end = timeline.first[request] + passed - (passed - gaps)[np.searchsorted(request, request)]
    return Streams(timeline, request, end - gaps, end)
