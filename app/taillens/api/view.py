"""A diagnosis with the evidence that pages and reports draw. Each part is computed on first use."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TypeVar, cast

import pandas as pd
import plotly.graph_objects as go
import pyarrow as pa
import pyarrow.compute as pc

from taillens.base.times import SECOND
from taillens.base.zones import Zone
from taillens.query.loading import Trace
from taillens.render.charts import timeline as charts
from taillens.render.charts.time_axis import TimeAxis
from taillens.render.html_report import html_report
from taillens.render.series import TimeSeries
from taillens.render.tiles import Tile, headline_tiles
from taillens_data.errors import NoDataError
from taillens_data.joins.owners import of_traced_engines
from taillens_data.markers import Marker
from taillens_data.tables import PREFILL_REPLICA_KEY, REQUESTS, Signal
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.results import Diagnosis, MixedBatch, Period
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.diagnose import analyze, of_scrapes_alone
from taillens_diagnosis.drilldown import contrast, one_request, tail, tracks
from taillens_diagnosis.drilldown import over_time as timeline
from taillens_diagnosis.drilldown.one_request import RequestDetail, find_row, request_detail
from taillens_diagnosis.drilldown.waterfall import Waterfall, batch_waterfall
from taillens_diagnosis.findings.analysis import Analysis
from taillens_diagnosis.ledger.replica import ReplicaLedger
from taillens_diagnosis.measure import samples
from taillens_diagnosis.scrapes.history import with_replica_names

SLOWEST = 100
Band = tuple[float, float]
T = TypeVar("T")

_MOST_CACHED = 100  # answers that a view remembers
_PREFILL_FIELDS = ("delayed_by", "backlog_age_ms", "delayed", "victims", "caused_ms", "cache_use")
_MOST_LEDGERS = 2  # fitted replicas that it keeps for the pages of single requests
_TREND_BUCKETS = 240
_DRAWN = [signal for signal in Signal if not signal.endswith(("_bucket", "_sum", "_count"))]
_NEEDS_SPANS = (
    "This needs single requests, and this range has only the engine's metrics. Send its spans too "
    "(--otlp-traces-endpoint), or import them."
)


class DiagnosisView:
    def __init__(self, trace: Trace, options: AnalysisOptions, asked: Metric | None = None) -> None:
        """Without a latency that was `asked` for, the charts are of the finding's."""
        self.trace, self.options = trace, options
        self._analysis: Analysis | None = None
        self.why_no_diagnosis: str | None = None  # there may still be samples to draw
        self.result: Diagnosis | None = None  # from scrapes alone, there is one without an analysis
        try:
            self.result = of_scrapes_alone(trace.dataset, options)
            if self.result:
                self.why_no_diagnosis = _NEEDS_SPANS
            else:
                self._analysis = analyze(trace.dataset, options)
                self.result = self._analysis.diagnosis
        except NoDataError as error:
            self.why_no_diagnosis = str(error)
        self.metric = tail.leading_metric(self.result, asked) if self.result else options.metric
        self._cached: dict[Hashable, object] = {}
        self._ledgers: list[tuple[int | None, ReplicaLedger, tuple[int, int]]] = []

    @property
    def analysis(self) -> Analysis:
        if self._analysis is None:
            raise NoDataError(self.why_no_diagnosis)
        return self._analysis

    @property
    def diagnosis(self) -> Diagnosis:
        return self.result or self.analysis.diagnosis

    @cached_property
    def shown(self) -> Diagnosis:
        """With the tail of `metric`."""
        return tail.split_of(self._analysis, self.metric) if self._analysis else self.diagnosis

    @property
    def size(self) -> int:
        """Roughly the bytes that it holds."""
        if self._analysis is None:
            return 0
        rows = self._analysis.selection.rows
        return sum(each.nbytes for each in (rows.requests, rows.steps, rows.samples, self._analysis.ledger))

    @cached_property
    def period(self) -> Period:
        if self._analysis:
            return self._analysis.selection.period
        window, span = self.options.window, pc.min_max(self._samples["time_ns"]).as_py()
        if span["min"] is None:
            return Period(None, None, None)
        start, end = max(span["min"], window.since_ns or 0), min(span["max"], window.until_ns or span["max"])
        return Period(start, end, (end - start) / SECOND) if start <= end else Period(None, None, None)

    @cached_property
    def series(self) -> TimeSeries:
        if not self._analysis:
            return TimeSeries(
                self.options, pd.DataFrame(), 0, False, self._trends(), samples.watermarks(self._readings)
            )
        selection, found = self._analysis.selection, self._analysis.diagnosis
        bucket_ns = timeline.request_bucket_ns(selection)
        over_time = timeline.requests_over_time(selection, self.options.slo, bucket_ns)
        sees_failures = found.requests.failed is not None
        options = replace(self.options, metric=self.metric)
        return TimeSeries(options, over_time, bucket_ns, sees_failures, self._trends(), found.watermarks)

    def timeline(self, chart: str, time: TimeAxis, narrow: bool) -> go.Figure | None:
        """`chart` is "phases", "causes" or "requests"."""
        return charts.timeline(self._latency_row(chart, time), self.series, time, narrow)

    def _latency_row(self, chart: str, time: TimeAxis) -> charts.Row | None:
        if not self._analysis:
            return None
        slo_ms = self.options.slo.limits_ms.get(self.metric) if self.options.slo else None
        if chart == "requests":
            heat = self.cached(chart, partial(timeline.heat_map, self._analysis.selection, self.metric))
            return charts.every_request(heat, slo_ms, time) if heat else None
        found = self.cached("tail", partial(tail.TailOverTime, self._analysis, self.metric))
        if not found.buckets.count:
            return None
        parts = self.cached(chart, found.by_cause if chart == "causes" else found.by_phase)
        return charts.stacked(found, parts, chart == "causes", slo_ms, time)

    @cached_property
    def tiles(self) -> list[Tile]:
        slo, analysis = self.options.slo, self._analysis
        within_bounds = timeline.within_bounds(analysis.selection.traffic, slo) if slo and analysis else {}
        return headline_tiles(self.diagnosis, slo, within_bounds)

    @cached_property
    def slowest(self) -> pd.DataFrame:
        worst = one_request.slowest(self.analysis.selection.traffic, self.metric, SLOWEST)
        return one_request.listing(self.analysis.ledger.with_ids(worst))

    def _trends(self) -> Mapping[tracks.Track, tracks.Trend]:
        """These are the engine's own figures, so the model and length filters do not apply."""
        period, replica = self.period, self.options.window.replica
        if period.start_ns is None or period.end_ns is None:
            return {}
        steps = self.trace.dataset.steps()
        traffic = (
            self._analysis.selection.everything if self._analysis else Traffic.of(REQUESTS.empty_table())
        )
        if replica is not None:
            steps = steps.filter(pc.field("replica") == replica)
            traffic = traffic.take(traffic.where("replica", replica))
        width_ns = timeline.bucket_ns(period, _TREND_BUCKETS)
        buckets = timeline.Buckets.over(period.start_ns, period.end_ns, width_ns)
        return tracks.trends(self._readings, steps, traffic, buckets)

    def recorded_at_other_times(self) -> dict[tracks.Track, tuple[int, int]]:
        """The first and last reading of each gauge that misses the period, as a log in local time does."""
        start, end = self.period.start_ns or 0, self.period.end_ns or 0
        spans = self._samples.group_by("name").aggregate([("time_ns", "min"), ("time_ns", "max")])
        found = {each["name"]: (each["time_ns_min"], each["time_ns_max"]) for each in spans.to_pylist()}
        return {
            track: found[track]
            for track in tracks.Track
            if track in found
            and track not in self.series.trends
            and (found[track][1] < start or found[track][0] > end)
        }

    @property
    def _samples(self) -> pa.Table:
        drawn = self.trace.dataset.samples(_DRAWN)
        if self._analysis:
            traced = self._analysis.selection.everything.rows_by_replica, self._analysis.ledger.peer_groups
            return of_traced_engines(drawn, {name for each in traced for name in each})
        return with_replica_names(drawn) if self.result else drawn

    @property
    def _readings(self) -> pa.Table:
        return samples.within(self._samples, self.period, self.options.window.replica)

    def contrast(self, band_ms: Band) -> contrast.Contrast:
        """The requests in a band of the metric against the rest."""
        make = partial(
            contrast.of_band,
            self.analysis.selection.traffic,
            self.metric,
            *band_ms,
            self.analysis.ledger.with_ids,
        )
        return self.cached(("contrast", band_ms), make)

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        """For what is computed from this view, and so lasts as long as it does."""
        if (found := self._cached.pop(key, None)) is None:
            found = make()
        self._cached = {**dict(list(self._cached.items())[-_MOST_CACHED:]), key: found}
        return cast(T, found)

    def selects(self, replica: str) -> bool:
        return bool(self._analysis and any(shard.model.replica == replica for shard in self._analysis.shards))

    def ledger(self, replica: str, around_ns: int | None) -> ReplicaLedger:
        """A fit is slow, so the ledger of a batch is kept for the pages of its requests."""
        for asked_ns, found, (first_ns, last_ns) in self._ledgers:
            if found.name == replica and (around_ns == asked_ns or first_ns <= (around_ns or 0) <= last_ns):
                return found
        sides = list(self.trace.dataset.replica_ledgers(self.analysis.ledger, replica, around_ns or 0))
        if not sides:
            raise NoDataError(f"No selected request has the replica {replica!r}; choose another.")
        spans = [pc.min_max(each.traffic.table["arrival_ns"].filter(own)).as_py() for each, own in sides]
        side = max(sum((span["min"] or 0) <= (around_ns or 0) for span in spans) - 1, 0)
        entry = (around_ns, sides[side][0], (spans[side]["min"] or 0, spans[side]["max"] or 0))
        self._ledgers = [entry, *self._ledgers[: _MOST_LEDGERS - 1]]
        return sides[side][0]

    def request_detail(self, ledger: ReplicaLedger, row: int) -> RequestDetail:
        """Who delayed a disaggregated request, and whom it delayed, are on its prefill replica."""
        detail = request_detail(ledger, row)
        if not detail.facts.get("prefill.arrival_ns") or detail.facts["prefill.fit"] is None:
            return detail
        arrival_ns = detail.facts["prefill.arrival_ns"]
        prefills = self.ledger(dict(detail.facts["attributes"])[PREFILL_REPLICA_KEY], arrival_ns)
        if (place := find_row(prefills.traffic, detail.facts["request_id"], arrival_ns)) is None:
            return detail
        half = request_detail(prefills, place)
        return replace(detail, **{name: getattr(half, name) for name in _PREFILL_FIELDS})

    def waterfall(self, batch: MixedBatch) -> Waterfall:
        return batch_waterfall(self.ledger(batch.replica, batch.start_ns), batch)

    def html(self, zone: Zone, markers: Sequence[Marker]) -> str:
        """A report that needs no other file."""
        result = self.shown
        return html_report(
            self.trace.origin.label,
            result,
            self.series,
            TimeAxis.of(self.period, zone, markers, result),
            zone,
            tiles=self.tiles,
            timeline=self.timeline,
            slowest=self.slowest if self._analysis else pd.DataFrame(),
            worst_batch=self.waterfall(result.mixed_batches[0]) if result.mixed_batches else None,
        )
