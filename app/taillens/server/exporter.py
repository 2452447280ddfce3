"""The findings on /metrics. A scrape reads what the latest round left here."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.core import Metric as Family
from prometheus_client.registry import Collector

from taillens.base.times import SECOND
from taillens_data import permissions
from taillens_data.errors import StoreWriteError
from taillens_diagnosis.alerts.rounds import Round
from taillens_diagnosis.core.arrays import Ints
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import Incident
from taillens_diagnosis.core.slo import Slo
from taillens_diagnosis.findings import running
from taillens_diagnosis.findings.running import Source, Total
from taillens_diagnosis.ledger.causes import FAULTS
from taillens_diagnosis.measure.groups import Figures, figures_of

FILE_NAME = "counters.msgpack"
MOST_SOURCES = 300  # pairs of a model and a replica, of 36 series each
OTHERS = ("(others)", "(others)")
RECENT_NS = 300 * SECOND
OPEN_NS = 120 * SECOND  # an incident is open while its last victim is no older; slow requests report late
FORGET_NS = 1800 * SECOND  # a source without requests for so long loses its series

_LABELS = ("model", "replica")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Counter:
    source: Source
    total: Total
    seen_ns: int


@dataclass(frozen=True)
class _Saved:
    """It outlives the process, so that a restart neither resets the counters nor counts a request again."""

    counters: tuple[_Counter, ...] = ()
    since_ns: int = 0  # requests that arrived earlier are no longer counted
    counted_ns: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=np.int64))  # their arrivals


class Exporter(Collector):
    def __init__(self, folder: Path, slo: Slo | None) -> None:
        self._path, self.slo = folder / FILE_NAME, slo
        saved = self._read()
        self.is_new, self._saved = saved is None, saved or _Saved()
        self._families = list(_counter_families(self._saved.counters))

    @property
    def since_ns(self) -> int:
        return self._saved.since_ns

    def collect(self) -> list[Family]:
        return self._families

    def publish(self, found: Round, ended_by_ns: int, *, count: bool = True) -> None:
        """Requests that ended later wait. Without `count`, the others are only marked as counted."""
        counted = self._saved.counted_ns[self._saved.counted_ns >= found.since_ns]
        added = dict[Source, Total]()
        if found.analysis:
            added, counted = running.not_yet_counted(found.analysis.ledger, counted, ended_by_ns)
        traffic = found.traffic
        if traffic is not None:
            traffic = traffic.take(running.ended_since(traffic, found.now_ns - RECENT_NS))
        rows = dict(running.by_source(traffic)) if traffic else {}
        counters = {e.source: e for e in self._saved.counters if e.seen_ns > found.now_ns - FORGET_NS}
        for source in dict.fromkeys([*rows, *added]):
            shown = source if source in counters or len(counters) < MOST_SOURCES else OTHERS
            total = counters[shown].total if shown in counters else Total()
            more = added.get(source, Total()) if count else Total()
            counters[shown] = _Counter(shown, total + more, found.now_ns)
        self._save(_Saved(tuple(counters.values()), found.since_ns, counted))
        recent = figures_of(traffic, _groups(rows, counters), self.slo) if traffic else {}
        incidents = [each for each in found.incidents if each.end_ns >= found.now_ns - OPEN_NS]
        self._families = [
            *_counter_families(self._saved.counters),
            *_recent_families(recent),
            _incident_family(incidents, list(counters)),
        ]

    def _read(self) -> _Saved | None:
        try:
            return msgspec.msgpack.decode(self._path.read_bytes(), type=_Saved, dec_hook=_array)
        except FileNotFoundError:
            return None
        except (OSError, msgspec.DecodeError) as error:
            _log.warning("%s cannot be read (%s), so the counters on /metrics start at 0.", self._path, error)
            return None

    def _save(self, saved: _Saved) -> None:
        """Counters are saved before they are shown, so that none is lower after a crash."""
        if saved.counters or self._saved.counters or self.is_new:
            try:
                permissions.replace_file(
                    self._path, msgspec.msgpack.encode(saved, enc_hook=_plain), durable=True
                )
            except OSError as error:
                raise StoreWriteError(
                    f"{self._path} could not be written ({error.strerror}); check the free disk space."
                ) from error
        self.is_new, self._saved = False, saved


def _plain(array: np.ndarray) -> object:
    return array.dtype.str, array.dtype.str, array.shape, array.tobytes()


def _array(_: type, plain: Any) -> np.ndarray:
    """From its type, the type of its bytes, its shape and its bytes."""
    dtype, stored, shape, items = plain
    return np.broadcast_to(np.frombuffer(items, stored), shape).astype(dtype)


def _groups(rows: Mapping[Source, Ints], shown: Mapping[Source, object]) -> dict[Source, Ints]:
    """Percentiles do not add up, so each model has its own too, with no replica."""
    models, groups = {model for model, _ in shown}, dict[Source, list[Ints]]()
    for source, own in rows.items():
        groups.setdefault(source if source in shown else OTHERS, []).append(own)
        if source[0] in models:
            groups.setdefault((source[0], ""), []).append(own)
    return {source: np.concatenate(parts) for source, parts in groups.items()}


def _counter_families(counters: Sequence[_Counter]) -> Iterator[Family]:
    requests = CounterMetricFamily(
        "taillens_diagnosed_requests",
        "Completed requests whose time was divided among causes.",
        labels=_LABELS,
    )
    seconds = CounterMetricFamily(
        "taillens_cause_seconds", "Their end-to-end time, by cause.", labels=[*_LABELS, "cause"]
    )
    for each in counters:
        requests.add_metric(each.source, each.total.requests)
        for cause in Cause:
            seconds.add_metric([*each.source, cause], each.total.causes_ms.get(cause, 0.0) / 1000)
    yield from (requests, seconds)


def _recent_families(recent: Mapping[Source, Figures]) -> Iterator[Family]:
    latency = GaugeMetricFamily(
        "taillens_latency_seconds",
        "Exact percentiles of the requests that ended in the last 5 minutes.",
        labels=[*_LABELS, "metric", "percentile"],
    )
    attainment = GaugeMetricFamily(
        "taillens_slo_attainment_ratio", "The share of those requests that met the SLO.", labels=_LABELS
    )
    for source, each in recent.items():
        for metric, found in each.latencies.items():
            for level, ms in (("50", found.p50), ("95", found.p95), ("99", found.p99)) if found else ():
                latency.add_metric([*source, metric, level], ms / 1000)
        if each.attainment is not None:
            attainment.add_metric(source, each.attainment)
    yield from (latency, attainment)


def _incident_family(incidents: Sequence[Incident], shown: Sequence[Source]) -> Family:
    """A replica that is known from its scrapes alone has no model."""
    counts = {source: dict.fromkeys(FAULTS, 0) for source in shown}
    for incident in incidents:
        sources = set[Source]()
        for replica in incident.replicas or ("",):
            unlisted = ("", replica) if len(counts) + len(sources) < MOST_SOURCES else OTHERS
            sources.update([each for each in counts if each[1] == replica] or [unlisted])
        for source in sources:
            own = counts.setdefault(source, dict.fromkeys(FAULTS, 0))
            own[incident.cause] = own.get(incident.cause, 0) + 1
    family = GaugeMetricFamily(
        "taillens_open_incidents",
        "Incidents that lasted into the last 2 minutes.",
        labels=[*_LABELS, "cause"],
    )
    for source, by_cause in counts.items():
        for cause, number in by_cause.items():
            family.add_metric([*source, cause], number)
    return family
