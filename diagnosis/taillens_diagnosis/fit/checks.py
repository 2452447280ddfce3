"""Notices traces that are not one engine's whole traffic, on which the ledger would mislead."""

import numpy as np
import pyarrow as pa

from taillens_data.tables import Signal
from taillens_diagnosis.core.arrays import Mask, mask
from taillens_diagnosis.core.intervals import union
from taillens_diagnosis.core.thresholds import (
    EXAMPLES,
    FASTEST,
    FEW,
    FEWEST_TOKENS_A_STEP,
    MAJORITY,
    MIN_FOR_FIT,
    MIN_FOR_PATTERN,
    MIN_REPEATS,
    POOR_FIT,
    SLOW,
)
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.fit.fitted_replay import FittedReplay
from taillens_diagnosis.fit.streams import Streams
from taillens_diagnosis.fit.timeline import LOOKBACK, ONE_STEP, SLACK_STEPS, RequestTimeline
from taillens_diagnosis.measure.bursts import chunk_bursts
from taillens_diagnosis.measure.samples import each_series, increase

RECORD_ALL = "Record every request for a while (OTEL_TRACES_SAMPLER=always_on)."
_NAME_EACH = "Give each engine its own service.instance.id, or name an attribute with --replica-from."
_TEST_ONE = "Test one replica directly, or send the engine's spans (--otlp-traces-endpoint)."
_SEVERAL = f"they seem to come from several replicas or a hosted API. {_TEST_ONE}"

# All empirical. A stricter value refuses whole traces; a looser one gives causes for partial ones.
MIN_TRACED = 0.85  # of the requests; the estimate is rough, so a whole trace can come out below 1
_CHANCE = 1e-6  # that the ids of a whole trace all lie as low
_MIN_RATIO = 1e-5  # smaller trace ids are counters, not random numbers
_MEDIAN_SLACK = 1.5  # standard errors by which the median of random ids may miss half the largest
_SUSPECT_ERROR = 0.04  # a fit error that supports a sign of sampling
_MAX_ERROR = 0.25  # a rougher fit gives no causes
_MAX_PROBED_ERROR = 0.5  # the same with a probe, which at least proves that there is one engine
_SOME_OVERTAKING = 0.002  # of the requests; preemption can cause this much
_CLIENT_JITTER_STEPS = 3  # a client with several workers may read an answer's end so much later
# Steps between tokens: the same step, the front end's jitter, two fractions of a step, and about one.
_GAP_BINS = (0, 0.05, 0.2, 0.4, 0.55, 1.6)
_MAX_BASE_STEPS = 1.5  # under a flood the usual step is long, and the last ones are a fraction of it
_FRACTIONAL_RATIO = 0.1  # gaps of a fraction of a step, which one engine cannot make, for each whole one
_UNSEEN_FRACTION = 0.3  # of the long waits, that no prefill in the trace explains


def incomplete(traffic: Traffic, timeline: RequestTimeline, samples: pa.Table) -> str | None:
    """What the ids and counters show, before any model."""
    if mask(traffic.attribute("sampling").is_valid()).mean() > 0.5:
        return f"Its spans say that they are a sample. {RECORD_ALL}"
    share = _share_by_counter(traffic, samples) or share_by_trace_id(traffic)
    if share is not None and share < MIN_TRACED:
        return f"Its spans are a sample, of about {share:.0%} of the requests. {RECORD_ALL}"
    engines = len({series.label for series in each_series(samples, Signal.RUNNING)})
    if engines > 1:
        return f"Its scrapes show {engines} engines that its spans do not tell apart. {_NAME_EACH}"
    return None


def inconsistent(
    fitted: FittedReplay, error: float, preempts: bool, reordered: bool, one_engine: bool
) -> str | None:
    """What the timing shows, given the model and its error."""
    timeline = fitted.timeline
    step = min(timeline.step, _MAX_BASE_STEPS * max(fitted.costs.step, fitted.costs.decode_launch))
    step = step or timeline.step  # the fit can put a step's whole cost into its sequences
    overtaking = 0.0 if one_engine else _overtaking(timeline)
    frequent = overtaking > FEW and error > POOR_FIT and not preempts
    # Under preemption a good fit accounts for the overtaking, and the steps may be blurred by two clocks.
    odd = (reordered and error > _SUSPECT_ERROR) or (
        overtaking > _SOME_OVERTAKING and not (preempts and error < POOR_FIT)
    )
    if frequent or (not one_engine and _out_of_step(timeline, step, plainly=not odd)):
        return f"Its requests do not keep one engine's step, so they seem to come from several. {_NAME_EACH}"
    if error > _SUSPECT_ERROR and not one_engine and _waits_for_unseen_work(timeline):
        return (
            f"Its requests wait for work that is not in the trace, so it seems to be a sample. {RECORD_ALL}"
        )
    if error > (_MAX_PROBED_ERROR if one_engine else _MAX_ERROR):
        return f"No model of one engine fits it: the best is {error:.0%} off. Record steps with the probe."
    return None


def unlike_one_engine(traffic: Traffic, streams: Streams | None) -> str | None:
    """What a client's chunk times show, before any model."""
    if (bursts := chunk_bursts(traffic)) and bursts.held_back:
        return f"Its chunks come in bursts, which hides the engine's steps. {_TEST_ONE}"
    if streams is None or streams.shared is None:
        return None
    if streams.shared < MAJORITY:  # one engine's streams share nearly all long gaps, and two replicas' few
        return f"Its streams do not pause together, so {_SEVERAL}"
    unseen, pauses = streams.unprompted
    if unseen >= MIN_FOR_PATTERN and unseen > _UNSEEN_FRACTION * pauses:
        return (
            f"Its streams often pause for work that is not in the file, so others use the server. {_TEST_ONE}"
        )
    return None


def inconsistent_at_client(
    fitted: FittedReplay, error: float, preempts: bool, streams: Streams | None
) -> str | None:
    """A client does not see who served it. Only shared pauses or a close fit show that one engine did."""
    one_engine = streams is not None and streams.shared is not None
    # Waits behind one limit also speak for one engine, though they do not prove it.
    most = FEW if fitted.pinned.any() or fitted.settings.draft_tokens else _SOME_OVERTAKING
    if not (one_engine or preempts) and _overtaking(fitted.timeline) > most:
        return f"Its requests do not advance together, so {_SEVERAL}"
    if error > (_MAX_ERROR if one_engine or fitted.pinned.any() else POOR_FIT):
        return f"No model of one engine fits it: the best is {error:.0%} off. {_TEST_ONE}"
    if _budget_stands_in(fitted, error):
        return f"Its requests wait behind a limit that their times do not identify. {_TEST_ONE}"
    return None


def _budget_stands_in(fitted: FittedReplay, error: float) -> bool:
    """A token budget under the usual prompt gives waits of any length. Only a real one gives each its own."""
    timeline, budget = fitted.timeline, fitted.settings.max_num_batched_tokens
    if budget >= np.median(timeline.computed):
        return False
    if budget < FEWEST_TOKENS_A_STEP and "max_num_batched_tokens" not in fitted.stated:
        return True  # hardly anyone sets one so small, and decodes alone fill it, as they do any limit
    modelled, seen = (each.first - timeline.arrival + timeline.step for each in (fitted.times, timeline))
    return bool(error > POOR_FIT or np.median(np.abs(np.log(modelled / seen))[timeline.timed]) > np.log(SLOW))


def _share_by_counter(traffic: Traffic, samples: pa.Table) -> float | None:
    counters = list(each_series(samples, Signal.COMPLETED))
    if len(counters) != 1:
        return None
    time_ns, ends = counters[0].time_ns, (traffic.arrival + traffic.e2e)[traffic.completed]
    moments = time_ns - traffic.origin_ns
    inside = (moments >= np.nanmin(ends)) & (moments <= np.nanmax(ends))
    if not inside.any():
        return None
    ended = ended_between(traffic, *time_ns[inside][[0, -1]])
    return share_of_counted(int(ended.sum()), increase(counters[0].values[inside]).sum())


def ended_between(traffic: Traffic, since_ns: int, until_ns: int) -> Mask:
    """The requests that the engine's counter gained between scrapes at these times."""
    ends = traffic.arrival + traffic.e2e
    return traffic.completed & (ends > since_ns - traffic.origin_ns) & (ends <= until_ns - traffic.origin_ns)


def share_of_counted(traced: int, counted: float | None) -> float | None:
    return float(traced / counted) if traced and counted and counted >= MIN_FOR_FIT else None


def share_by_trace_id(traffic: Traffic) -> float | None:
    """The SDK's ratio sampler keeps the traces whose lower 64 bits are under its ratio."""
    ids = set(traffic.table["trace_id"].slice(0, EXAMPLES).to_pylist())
    try:
        places = np.array([int(trace_id[16:], 16) / 2**64 for trace_id in ids if len(trace_id) == 32])
    except ValueError:
        return None
    if not len(places) or places.max() < _MIN_RATIO or places.max() ** len(places) > _CHANCE:
        return None
    random = abs(np.median(places) / places.max() - 0.5) < _MEDIAN_SLACK / np.sqrt(min(len(places), 100))
    return float(places.max() * (1 + 1 / len(places))) if random else None


def _overtaking(timeline: RequestTimeline) -> float:
    """The fraction that start later than another, with more steps, yet end sooner. One engine has none."""
    order = np.argsort(timeline.first, kind="stable")
    order = order[timeline.timed[order]]
    first, finish, output = timeline.first[order], timeline.finish[order], timeline.decode_steps[order]
    overtook = np.zeros(len(order), dtype=np.bool_)
    margin = timeline.step * (_CLIENT_JITTER_STEPS if timeline.at_client else 1)
    for back in range(1, min(LOOKBACK, len(order))):
        overtook[back:] |= (
            (first[back:] > first[:-back])
            & (output[back:] >= output[:-back])
            & (finish[back:] < finish[:-back] - margin)
        )
    return float(overtook.mean()) if overtook.sum() >= MIN_REPEATS else 0.0


def _out_of_step(timeline: RequestTimeline, step: float, plainly: bool) -> bool:
    """One engine's tokens come out together, or about a step apart. Never a fraction of one.

    With no other sign it must show `plainly`: between prefills, at a quiet front end, on a sharp clock.
    """
    slack, timed = SLACK_STEPS * timeline.step, timeline.timed
    tokens = np.sort(np.r_[timeline.first[timed], timeline.end[timed]])
    if plainly:
        # The result after a prefill's launch can follow the one before it at once.
        quiet = timed & (timeline.queued - timeline.entry < slack)
        ends = np.sort(timeline.end[quiet])
        tokens = ends[union(timeline.admitted, timeline.first).covered(ends - slack / 2, ends) == 0]
    gaps = np.diff(tokens) / step
    together, _, early, late, whole = np.histogram(gaps, _GAP_BINS)[0]
    if plainly:
        return bool(early >= MIN_FOR_PATTERN and whole * _FRACTIONAL_RATIO < early < together)
    return bool(early + late >= MIN_FOR_PATTERN and early + late > _FRACTIONAL_RATIO * whole)


def _waits_for_unseen_work(timeline: RequestTimeline) -> bool:
    """Whether arrivals often wait out a long step that no request in the trace was prefilling in."""
    waited = timeline.queued - timeline.arrival
    long = timeline.timed & (waited > np.quantile(waited, FASTEST) + ONE_STEP * timeline.step)
    waits = union(timeline.arrival[long], timeline.queued[long])
    prefills = union(timeline.admitted, timeline.first)
    unseen = prefills.covered(waits.start, waits.end - timeline.step / 2) == 0
    return bool(unseen.sum() >= MIN_FOR_PATTERN and unseen.mean() > _UNSEEN_FRACTION)
