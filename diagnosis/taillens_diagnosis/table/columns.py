"""The columns that one fitted engine adds to its requests.

None depends on the window, the metric, the percentile or the SLO, so one table serves every question.
"""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taillens_diagnosis.core.arrays import Floats, Ints, Mask, exactly_summable
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.intervals import union
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.ledger.attribution import Attribution
from taillens_diagnosis.ledger.engine_use import EngineUse
from taillens_diagnosis.ledger.halves import is_split
from taillens_diagnosis.ledger.replica import ReplicaLedger
from taillens_diagnosis.measure.metrics import token_gaps, worst_of

_MIN_DELAY_STEPS = 5  # a shorter delay is within the replay's noise, and nobody feels it
_DELAY = pa.struct([("culprit", pa.int32()), ("ms", pa.float64()), ("batch", pa.int32())])

CAUSE_COLUMNS = tuple(f"{metric}_{cause}" for metric in Metric for cause in Cause)  # in ms
LEDGER = pa.schema(
    [
        ("fit", pa.int64()),  # with the next, the key
        ("row", pa.int32()),
        ("prefill_fit", pa.int64()),  # with the next, the key of a disaggregated request's prefill half
        ("prefill_row", pa.int32()),
        ("tenant", pa.string()),
        *((f"{metric}_ms", pa.float64()) for metric in Metric),  # null unless it completed
        ("gaps_ms", pa.list_(pa.float64())),  # between its tokens or chunks, where those were recorded
        ("worst_gap_ms", pa.float64()),
        ("computed_tokens", pa.float64()),  # of its prompt, those that the cache did not hold
        ("alone_ms", pa.float64()),  # its E2E on an idle engine
        ("engine_ms", pa.float64()),  # its part of the time that the engine was busy
        # The long requests that delayed it. A null culprit is on a peer. A null batch was not noticeable.
        ("delayed_by", pa.list_(_DELAY)),
        # These are null but for a long request.
        ("long_by_prompt", pa.bool_()),  # else by its answer
        ("long_tokens", pa.float64()),
        ("held_from_ns", pa.int64()),
        ("held_until_ns", pa.int64()),
        ("idle_share", pa.float64()),  # of its static batch's slots
        *(pa.field(name, pa.float64(), nullable=False) for name in CAUSE_COLUMNS),
    ]
)


def ledger_columns(ledger: ReplicaLedger, own: Mask) -> dict[str, pa.Array]:
    """For all of its traffic. Only the `own` requests have causes, and an empty column is left out."""
    traffic = ledger.traffic
    columns = {"row": np.arange(len(traffic), dtype=np.int32), "computed_tokens": ledger.computed_tokens}
    for metric in Metric:
        columns[f"{metric}_ms"] = values = traffic.metric_ms(metric)
        rows = np.flatnonzero(own & ~np.isnan(values))
        for cause, ms in ledger.causes_ms(metric, rows).items():
            if ms.any():
                columns[f"{metric}_{cause}"] = _spread(ms, rows, len(traffic), 0.0)
    found = {name: pa.array(values, from_pandas=True) for name, values in columns.items()}
    request, gaps_ms = token_gaps(traffic, ledger.rows.steps)
    if (timed := ~np.isnan(gaps_ms)).any():
        found["gaps_ms"] = _lists(request[timed], pa.array(gaps_ms[timed]), len(traffic))
        found["worst_gap_ms"] = pa.array(worst_of(len(traffic), request, gaps_ms), from_pandas=True)
    found |= _modelled(ledger, ledger.attribution) if ledger.attribution else {}
    return found | (_of_prefill_half(traffic.table, found) if is_split(traffic) else {})


def _of_prefill_half(table: pa.Table, own: Mapping[str, pa.Array]) -> dict[str, pa.Array]:
    """Long prompts delay a disaggregated request where it is prefilled."""
    alone_ms = pc.add(
        own.get("alone_ms", pa.scalar(None, pa.float64())), table["prefill.alone_ms"].fill_null(0)
    )
    delayed_by = own.get("delayed_by", table["prefill.delayed_by"])
    return {
        "prefill_fit": table["prefill.fit"],
        "prefill_row": table["prefill.row"],
        "alone_ms": alone_ms,
        "delayed_by": pc.if_else(table["prefill.fit"].is_valid(), table["prefill.delayed_by"], delayed_by),
    }


def _modelled(ledger: ReplicaLedger, attribution: Attribution) -> dict[str, pa.Array]:
    traffic, fitted, own = ledger.traffic, attribution.model.fitted, attribution.replays.own
    timeline, holds, batches = fitted.timeline, attribution.exposure.holds, attribution.model.batches
    began, ended = np.full((2, len(timeline)), np.nan)
    np.fmin.at(began, holds.culprit, holds.start)
    np.fmax.at(ended, holds.culprit, holds.end)
    long = np.flatnonzero(~np.isnan(began))
    is_long = _spread(np.ones(len(long)), timeline.row[long], len(traffic), 0.0) > 0
    # Static batches follow each other without a gap, and must not merge for that.
    held = union(began[long], np.maximum(ended[long] - timeline.step / 2, began[long] + 1e-9))
    batch = _spread(held.holding(began[long]), long, len(timeline), 0)

    def of_requests(values: Floats, who: Ints | slice = slice(None)) -> pa.Array:
        return pa.array(_spread(values, timeline.row[who], len(traffic), np.nan), from_pandas=True)

    def epoch_ns(moments: Floats) -> pa.Array:
        times = timeline.clock.origin_ns + np.round(moments[long] * timeline.clock.unit_ns).astype(np.int64)
        return pa.array(_spread(times, timeline.row[long], len(traffic), 0), mask=~is_long)

    computed = np.fmin(ledger.computed_tokens, traffic.prompt_tokens)
    idle = [batches.idle_share(timeline, each) if batches else np.nan for each in long.tolist()]
    unit_ms, work = timeline.clock.unit_ms, attribution.replays.prefill_work
    use = EngineUse(timeline.arrival, timeline.admitted, timeline.first, timeline.finish, work)
    return {
        "alone_ms": of_requests((own.prefill + own.decode + fitted.costs.frontend_overhead) * unit_ms),
        "engine_ms": of_requests(use.times() * unit_ms),
        "delayed_by": _delayed_by(attribution, batch, len(traffic)),
        "long_by_prompt": pa.array(ledger.long_prompt, mask=~is_long),
        "long_tokens": pa.array(np.where(ledger.long_prompt, computed, traffic.output_tokens), mask=~is_long),
        "held_from_ns": epoch_ns(began),
        "held_until_ns": epoch_ns(ended),
        "idle_share": of_requests(np.array(idle, dtype=np.float64), long),
    }


def _delayed_by(attribution: Attribution, batch_of: Ints, requests: int) -> pa.Array:
    """`batch_of` numbers the intervals in which long requests held the engine without a break."""
    timeline, blame = attribution.model.fitted.timeline, attribution.blame
    batch = batch_of[blame.culprit]
    _, same = np.unique(batch * len(timeline) + blame.victim, return_inverse=True)
    noticeable = np.bincount(same, blame.delay)[same] >= _MIN_DELAY_STEPS * timeline.step
    by_peers = np.flatnonzero(attribution.to_peers)
    nobody = np.full(len(by_peers), -1)
    victim = timeline.row[np.r_[blame.victim, by_peers]]
    culprit = np.r_[timeline.row[blame.culprit], nobody]
    batch = np.r_[np.where(noticeable, batch, -1), nobody]
    ms = exactly_summable(np.r_[blame.delay, attribution.to_peers[by_peers]] * timeline.clock.unit_ms)
    fields = [pa.array(culprit, pa.int32(), culprit < 0), ms, pa.array(batch, pa.int32(), batch < 0)]
    return _lists(victim, pa.StructArray.from_arrays(fields, fields=_DELAY.fields), requests)


def _lists(request: Ints, entries: pa.Array, requests: int) -> pa.Array:
    """Each request's entries."""
    order = np.argsort(request, kind="stable")
    offsets = np.searchsorted(request[order], np.arange(requests + 1)).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, entries.take(order))


def _spread(values: np.ndarray, rows: Ints, size: int, missing: float) -> np.ndarray:
    whole = np.full(size, missing, values.dtype)
    whole[rows] = values
    return whole
