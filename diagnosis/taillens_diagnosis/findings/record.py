"""A replica's ledger as plain columns, without its model. It can be stored, cut, and joined to the next.

It holds nothing that depends on the metric, the percentile or the SLO, so one record serves every question.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.window import Window
from taillens_diagnosis.core.arrays import Floats, Ints, Mask, known
from taillens_diagnosis.core.attributes import Attributes
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import MixedBatch, ReplicaModel, Stretch
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.findings.describe import describe
from taillens_diagnosis.findings.engine_use import EngineUse
from taillens_diagnosis.findings.mixed_batches import mixed_batches, worst_first
from taillens_diagnosis.findings.survey import quickest_first
from taillens_diagnosis.fit.speed import Speed
from taillens_diagnosis.ledger.blame import Blame
from taillens_diagnosis.ledger.replica import ReplicaLedger
from taillens_diagnosis.measure.selection import arriving
from taillens_diagnosis.whatif.changes import STATIC_POLICIES

# Time that a request lost because the engine was full of others. `mixed_batch` names its own culprits.
CROWDING = (Cause.OVERLOAD, Cause.IMBALANCE, Cause.SLOT_LIMIT, Cause.KV_PRESSURE, Cause.PASSED_OVER)

_COPIED = ("arrival_ns", "e2e_ns", "ttft_ns", "prompt_tokens", "output_tokens")
_LABELS = ("outcome", "model")
_ATTRIBUTE = "attributes."
_MOST_ATTRIBUTES = 100  # the commonest; each is a column
_QUICK = 0.25  # the quantile of TPOT that stands for a step


class RecordedTraffic(Traffic):
    """It has a dictionary column for each attribute that any request has."""

    @property
    def attribute_keys(self) -> list[str]:
        return [
            name.removeprefix(_ATTRIBUTE) for name in self.table.column_names if name.startswith(_ATTRIBUTE)
        ]

    def attribute(self, key: str) -> pa.ChunkedArray:
        if _ATTRIBUTE + key in self.table.column_names:
            return self.table[_ATTRIBUTE + key]
        return pa.chunked_array([pa.nulls(len(self), pa.string())])

    def attribute_codes(self, key: str) -> tuple[np.ndarray, list[str]]:
        return self.codes(_ATTRIBUTE + key)


@dataclass(frozen=True)
class RequestColumns:
    """What the model says of each request."""

    row: Ints  # in the ledger that it came from
    chosen: Mask  # the others are only load, or culprits
    long_prompt: Mask
    long_tokens: Floats  # of its prompt if that is long, else of its answer
    alone_ms: Floats  # its E2E on an idle engine; NaN without a model
    engine_ms: Floats  # its part of the time that the engine was busy
    crowding_ms: Floats  # the delay that it caused the chosen ones, by filling the engine


@dataclass(frozen=True)
class Fitted:
    """What was learnt of one replica's engine."""

    model: ReplicaModel
    engine: str | None
    engine_version: str | None
    unmodelled: str | None  # why there is no model
    undecided: str | None  # what the evidence leaves open, and what would settle it
    speed: Speed | None


@dataclass(frozen=True)
class LedgerRecord(Fitted):
    step_ms: float
    requests: pa.Table
    columns: RequestColumns
    # For the rows that `measured` gives. A cause that took no time is left out.
    causes_ms: Mapping[Metric, Mapping[Cause, Floats]]
    blame: Blame  # of the chosen requests, in ms
    batches: tuple[MixedBatch, ...]

    @cached_property
    def traffic(self) -> RecordedTraffic:
        return RecordedTraffic(self.requests, Traffic.of(self.requests).origin_ns)

    def measured(self, metric: Metric) -> tuple[Ints, Floats]:
        """The rows of the chosen requests whose metric is known, and its values."""
        values = self.traffic.metric_ms(metric)
        rows = np.flatnonzero(self.columns.chosen & ~np.isnan(values))
        return rows, values if len(rows) == len(values) else values[rows]

    def caused_ms(self, victims: Mask) -> Floats:
        """The `mixed_batch` time that each request caused these."""
        mine = victims[self.blame.victim]
        return np.bincount(self.blame.culprit[mine], self.blame.delay[mine], len(victims)).astype(np.float64)

    def within(self, window: Window) -> "LedgerRecord | None":
        """The chosen requests that arrived then, with their culprits. None if there are none."""
        traffic, blame = self.traffic, self.blame
        chosen = self.columns.chosen & arriving(traffic, window.since_ns, window.until_ns)
        if not chosen.any():
            return None
        kept, mine = chosen.copy(), chosen[blame.victim]
        kept[blame.culprit[mine]] = True
        place = np.cumsum(kept) - 1
        columns = replace(self.columns, chosen=chosen, engine_ms=self.columns.engine_ms * chosen)
        causes = {}
        for metric, by_cause in self.causes_ms.items():
            still = chosen[self.measured(metric)[0]]
            causes[metric] = {cause: ms[still] for cause, ms in by_cause.items()}
        arrival = traffic.arrival[chosen]
        first, last = traffic.epoch_ns(arrival.min()), traffic.epoch_ns(arrival.max())
        end = traffic.epoch_ns((arrival + np.nan_to_num(traffic.e2e[chosen])).max())
        model = replace(self.model, start_ns=first, end_ns=last, requests=len(arrival))
        changed = model.changed if model.changed and model.changed.time_ns >= (window.since_ns or 0) else None
        stalls, slow = (_between(each, first, end) for each in (model.stalls, model.slow_steps))
        return replace(
            self,
            model=replace(model, stalls=stalls, slow_steps=slow, changed=changed),
            requests=self.requests.filter(kept),
            columns=RequestColumns(**{name: each[kept] for name, each in vars(columns).items()}),
            causes_ms=causes,
            blame=Blame(place[blame.victim[mine]], place[blame.culprit[mine]], blame.delay[mine]),
            batches=tuple(each for each in self.batches if first <= each.start_ns <= last),
        )

    @property
    def last_end_ns(self) -> int:
        traffic, chosen = self.traffic, self.columns.chosen
        return traffic.epoch_ns((traffic.arrival + np.nan_to_num(traffic.e2e))[chosen].max())

    def in_single_precision(self) -> "LedgerRecord":
        columns = {
            name: each.astype(np.float32) if each.dtype == np.float64 else each
            for name, each in vars(self.columns).items()
        }
        causes: Any = {
            metric: {cause: ms.astype(np.float32) for cause, ms in by_cause.items()}
            for metric, by_cause in self.causes_ms.items()
        }
        return replace(self, columns=RequestColumns(**columns), causes_ms=causes)

    def without_peers(self) -> "LedgerRecord":
        """For one whose speed was compared with its own past, and not with other replicas."""
        return replace(self, model=replace(self.model, slower_than_peers=None))

    def continues(self, before: "LedgerRecord") -> bool:
        """Whether one model can describe both."""
        return not self.model.changed and self._kind == before._kind

    @property
    def _kind(self) -> tuple[object, ...]:
        """What a finding's words rest on. A KV cache's size is estimated anew in each stretch."""
        settings = self.model.settings
        limits = (
            settings.get("policy") in STATIC_POLICIES,
            settings.get("max_num_seqs"),
            "kv_cache_tokens" in settings,
        )
        return bool(self.unmodelled), bool(self.undecided), self.engine, self.model.evidence, limits


def record_of(ledger: ReplicaLedger, chosen: Mask, attributes: Sequence[str]) -> LedgerRecord:
    """`attributes` are recorded however rare they are."""
    traffic, causes = ledger.traffic, {}
    for metric in Metric:
        rows = np.flatnonzero(chosen & ~np.isnan(traffic.metric_ms(metric)))
        causes[metric] = {cause: ms for cause, ms in ledger.causes_ms(metric, rows).items() if ms.any()}
    steps = known(traffic.metric_ms(Metric.TPOT))
    requests = {name: traffic.table[name] for name in _COPIED}
    requests |= {name: traffic.table[name].combine_chunks().dictionary_encode() for name in _LABELS}
    return LedgerRecord(
        model=describe(ledger, chosen),
        engine=next(iter(pc.unique(traffic.table["engine"]).drop_null().to_pylist()), None),
        engine_version=ledger.rows.conditions.get("engine_version"),
        unmodelled=ledger.unmodelled,
        undecided=ledger.attribution.undecided if ledger.attribution else None,
        speed=ledger.attribution.replays.peers.speed if ledger.attribution else None,
        step_ms=float(np.quantile(steps, _QUICK)) if len(steps) else 0.0,
        requests=pa.table(requests | _attribute_columns(traffic.attributes, attributes)),
        columns=_columns(ledger, chosen, causes[Metric.E2E]),
        causes_ms=causes,
        blame=ledger.blame(chosen),
        batches=mixed_batches(ledger, chosen),
    )


def joined(records: Sequence[LedgerRecord]) -> LedgerRecord:
    """Of one replica, in order of time. The costs and settings shown are those of the largest."""
    if len(records) == 1:
        return records[0]
    largest = max(records, key=lambda each: each.model.requests)
    starts = np.cumsum([0, *(each.requests.num_rows for each in records[:-1])])
    pairs = [
        (each.blame.victim + start, each.blame.culprit + start, each.blame.delay)
        for each, start in zip(records, starts, strict=True)
    ]
    speeds = quickest_first([each.speed for each in records if each.speed])
    return replace(
        largest,
        model=_joined_model([each.model for each in records], largest.model),
        speed=speeds[(len(speeds) - 1) // 2] if speeds else None,
        step_ms=float(np.median([each.step_ms for each in records])),
        requests=pa.concat_tables((each.requests for each in records), promote_options="default")
        .unify_dictionaries()
        .combine_chunks(),
        columns=RequestColumns(
            *map(np.concatenate, zip(*(vars(each.columns).values() for each in records), strict=True))
        ),
        causes_ms={metric: _joined_causes([each.causes_ms[metric] for each in records]) for metric in Metric},
        blame=Blame(*map(np.concatenate, zip(*pairs, strict=True))),
        batches=worst_first(batch for each in records for batch in each.batches),
    )


def _joined_causes(parts: Sequence[Mapping[Cause, Floats]]) -> dict[Cause, Floats]:
    sizes = [len(next(iter(each.values()), ())) for each in parts]
    return {
        cause: np.concatenate(
            [each.get(cause, np.zeros(size, np.float32)) for each, size in zip(parts, sizes, strict=True)]
        )
        for cause in Cause
        if any(cause in each for each in parts)
    }


def _joined_model(models: Sequence[ReplicaModel], largest: ReplicaModel) -> ReplicaModel:
    hot = [each.times_even_load for each in models if each.times_even_load]
    errors = [each.fit_error for each in models if each.fit_error is not None]
    rates = [(each.cache_hit_rate or 0) * each.requests for each in models]
    requests = sum(each.requests for each in models)
    return replace(
        largest,
        start_ns=models[0].start_ns,
        end_ns=models[-1].end_ns,
        requests=requests,
        fit_error=float(np.median(errors)) if errors else None,
        stalls=_merged([stretch for each in models for stretch in each.stalls]),
        slow_steps=_merged([stretch for each in models for stretch in each.slow_steps]),
        cache_hit_rate=sum(rates) / requests if any(rates) else largest.cache_hit_rate,
        changed=models[0].changed,
        slower_than_peers=largest.slower_than_peers if all(e.slower_than_peers for e in models) else None,
        times_even_load=float(np.median(hot)) if hot else None,
    )


def _merged(stretches: Sequence[Stretch]) -> tuple[Stretch, ...]:
    """Two neighbouring records both see what happened at their border."""
    merged: list[Stretch] = []
    for each in sorted(stretches, key=lambda each: each.start_ns):
        if merged and each.start_ns <= merged[-1].end_ns:
            merged[-1] = replace(merged[-1], end_ns=max(merged[-1].end_ns, each.end_ns))
        else:
            merged.append(each)
    return tuple(merged)


def _between(stretches: Sequence[Stretch], start_ns: int, end_ns: int) -> tuple[Stretch, ...]:
    return tuple(each for each in stretches if each.end_ns > start_ns and each.start_ns < end_ns)


def _columns(ledger: ReplicaLedger, chosen: Mask, e2e_causes: Mapping[Cause, Floats]) -> RequestColumns:
    traffic = ledger.traffic
    computed = np.fmin(ledger.computed_tokens, traffic.prompt_tokens)
    tokens = np.where(ledger.long_prompt, computed, traffic.output_tokens)
    alone, (used, caused, suffered) = np.full(len(traffic), np.nan), np.zeros((3, len(traffic)))
    if ledger.attribution:
        replays, fitted = ledger.attribution.replays, ledger.attribution.model.fitted
        timeline, own = fitted.timeline, replays.own
        alone[timeline.row] = (
            own.prefill + own.decode + fitted.costs.frontend_overhead
        ) * timeline.clock.unit_ms
        measured = chosen & ~np.isnan(traffic.metric_ms(Metric.E2E))
        suffered[measured] = sum(e2e_causes.get(cause, 0.0) for cause in CROWDING)
        use = EngineUse(timeline, own.prefill + replays.recomputing)
        if suffered.any():
            caused[timeline.row] = use.shared_out(suffered[timeline.row])
        # Requests that a filter left out used the engine too, so they count towards the whole.
        arrivals = traffic.arrival[chosen]
        during = (traffic.arrival >= np.fmin.reduce(arrivals)) & (traffic.arrival <= np.fmax.reduce(arrivals))
        used[timeline.row] = use.times() * timeline.clock.unit_ms * during[timeline.row]
    return RequestColumns(np.arange(len(traffic)), chosen, ledger.long_prompt, tokens, alone, used, caused)


def _attribute_columns(attributes: Attributes, wanted: Sequence[str]) -> dict[str, pa.Array]:
    return {
        _ATTRIBUTE + key: attributes.of(key).dictionary_encode()
        for rank, key in enumerate(attributes.commonest_first())
        if rank < _MOST_ATTRIBUTES or key in wanted
    }
