"""The rules that read samples: watermarks, and failures that only a counter sees."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa

from taillens_data.joins.targets import labels_of, without_repeated_targets
from taillens_data.tables import Signal
from taillens_diagnosis.alerts.checks import failing
from taillens_diagnosis.alerts.rules import DEFAULTS, SEEN_IN_METRICS, Kind, Rule, Scope
from taillens_diagnosis.alerts.states import CALM, Alert, Reading
from taillens_diagnosis.core.arrays import SECOND, Floats
from taillens_diagnosis.measure.samples import ONE_TOKEN, Series, each_series, failure_counters, increase

SIGNALS = (
    Signal.KV_USAGE,
    Signal.GPU_MEMORY_USED,
    Signal.GPU_MEMORY_CAPACITY,
    Signal.GPU_MEMORY_OTHERS,
    Signal.RUNNING,
    Signal.WAITING,
    Signal.PROBE_DROPPED,
    Signal.FAILED,
    Signal.COMPLETED,
    Signal.OUTPUT_TOKENS,
)
_HYSTERESIS = 0.03  # a firing watermark resolves this far below its limit, so that it does not flap
_COVERED = 0.4  # of the window must have readings, as three scrapes 15 s apart give it in a minute
_BY_DEFAULT = DEFAULTS[Kind.GPU_MEMORY]  # a healthy engine that reserves all it can passes this rule's limit
_RESTARTED_BELOW = 0.3  # a GPU with less memory in use holds no model
_SCRAPE_S = 15  # the usual time between two scrapes
_OTHERS_SHARE = 0.01  # of the memory in use: a monitoring agent holds less

Device = tuple[str | None, str]  # its replica and label


class Gauges:
    def __init__(self, samples: pa.Table) -> None:
        self._series = {signal: list(each_series(samples, signal)) for signal in SIGNALS}
        # An engine with two sources counts once. Its gauges stay as they are, since scopes have their names.
        once = without_repeated_targets(samples)
        self._series[Signal.COMPLETED] = list(each_series(once, Signal.COMPLETED))
        self._engine_failures, self._probe_failures = failure_counters(once)
        self._first_halves = _first_halves(self._series[Signal.COMPLETED], self._series[Signal.OUTPUT_TOKENS])

    def last_samples(self, now_ns: int) -> dict[str, int]:
        """Of each scrape target or GPU."""
        newest: dict[str, int] = {}
        for signal in (Signal.RUNNING, Signal.KV_USAGE, Signal.GPU_MEMORY_USED):
            for series in self._series[signal]:
                if before := int(np.searchsorted(series.time_ns, now_ns, side="right")):
                    source = series.replica or series.label or "metrics"
                    newest[source] = max(newest.get(source, 0), int(series.time_ns[before - 1]))
        return newest

    def is_idle(self, replica: str | None, since_ns: int, now_ns: int) -> bool:
        """The engine answers scrapes, and says that it has had no work."""
        seen = [
            _between(series, since_ns, now_ns)
            for signal in (Signal.RUNNING, Signal.WAITING)
            for series in self._series[signal]
            if replica is None or series.replica == replica
        ]
        return any(len(values) for values in seen) and not any(values.any() for values in seen)

    def completed(self, since_ns: int, now_ns: int) -> float | None:
        """By the counters. None if no engine was scraped then."""
        if not any(len(_between(each, since_ns, now_ns)) for each in self._series[Signal.RUNNING]):
            return None
        # An engine may have a probe, whose series has no labels, and be scraped too.
        by_source = Counter[bool]()
        for each in self._series[Signal.COMPLETED]:
            if (each.replica, each.label) not in self._first_halves:
                by_source[bool(each.label)] += round(increase(_between(each, since_ns, now_ns)).sum())
        return float(max(by_source.values(), default=0))

    def watermarks(
        self,
        rule: Rule,
        firing: Mapping[Scope, Alert],
        now_ns: int,
        reserves_all: bool,
        had_room: set[Device],
    ) -> dict[Scope, Reading]:
        """A replica is as full as its fullest device.

        With `reserves_all` the engine may fill the GPU by design. `had_room` is kept up to date with the
        devices on which it was seen to serve without doing so.
        """
        since_ns, found = now_ns - round(rule.window_s * SECOND), dict[Scope, Reading]()
        what = "The KV cache" if rule.kind is Kind.KV_CACHE else "GPU memory"
        for series, shares in self._fullness(rule.kind, since_ns, now_ns):
            times = series.time_ns[(series.time_ns > since_ns) & (series.time_ns <= now_ns)]
            if len(shares) < 2 or np.ptp(times) < _COVERED * rule.window_s * SECOND:
                continue
            scope, median = _scope(rule, series), float(np.median(shares))
            by_design = rule.kind is Kind.GPU_MEMORY and reserves_all and rule.above >= _BY_DEFAULT.above
            if by_design:
                device = series.replica, series.label
                if shares.min() < _RESTARTED_BELOW:
                    had_room.discard(device)
                elif median < rule.above - _HYSTERESIS and self._is_up(series.replica, since_ns):
                    had_room.add(device)
                if device not in had_room and not self._is_shared(series, since_ns, now_ns):
                    median = 0
            if median >= (rule.above - _HYSTERESIS if scope in firing else rule.above):
                text = f"{what} is {median:.1%} full at the median, and peaked at {shares.max():.1%}."
                found[scope] = Reading(True, text, since_ns, now_ns)
            found.setdefault(scope, CALM)
        return found

    def errors(
        self, rule: Rule, firing: Mapping[Scope, Alert], now_ns: int, spans_see_failures: bool
    ) -> dict[Scope, Reading | None]:
        """Stock vLLM sends no span for a request that fails. The probe does, and its counter adds aborts."""
        since_ns = now_ns - round(rule.window_s * SECOND)
        sums = defaultdict[Scope, dict[Signal, float]](dict)
        failed = self._engine_failures + ([] if spans_see_failures else self._probe_failures)
        sources = {(series.replica, series.label) for series in failed}
        unread = {(series.replica, series.label) for series in self._probe_failures} - sources
        if "replica" not in rule.labels:
            unread |= self._first_halves
        completed = [s for s in self._series[Signal.COMPLETED] if (s.replica, s.label) not in unread]
        for signal, counters in ((Signal.FAILED, failed), (Signal.COMPLETED, completed)):
            for series in counters:
                counts = sums[(*_scope(rule, series), SEEN_IN_METRICS)]
                counts[signal] = counts.get(signal, 0) + increase(_between(series, since_ns, now_ns)).sum()
        return {
            scope: failing(rule, each[Signal.FAILED], sum(each.values()), firing.get(scope), since_ns, now_ns)
            for scope, each in sums.items()
            if len(each) == 2
        }

    def _is_up(self, replica: str | None, at_ns: int) -> bool:
        """Whether the engine reported its cache near that time, which it does only once it has started."""
        near_ns = round(_SCRAPE_S * SECOND)
        own = (series for series in self._series[Signal.KV_USAGE] if series.replica == replica)
        return any(len(_between(series, at_ns - near_ns, at_ns + near_ns)) for series in own)

    def _is_shared(self, used: Series, since_ns: int, now_ns: int) -> bool:
        """Whether another process holds memory on this device."""
        least = _OTHERS_SHARE * _between(used, since_ns, now_ns).max()
        return any(
            len(held := _between(series, since_ns, now_ns)) and np.median(held) > least
            for series in self._series[Signal.GPU_MEMORY_OTHERS]
            if (series.replica, series.label) == (used.replica, used.label)
        )

    def _fullness(self, kind: Kind, since_ns: int, now_ns: int) -> Iterator[tuple[Series, Floats]]:
        if kind is Kind.KV_CACHE:
            yield from ((each, _between(each, since_ns, now_ns)) for each in self._series[Signal.KV_USAGE])
            return
        capacities = {(s.replica, s.label): s.values.max() for s in self._series[Signal.GPU_MEMORY_CAPACITY]}
        for series in self._series[Signal.GPU_MEMORY_USED]:
            if capacity := capacities.get((series.replica, series.label)):
                yield series, _between(series, since_ns, now_ns) / capacity


def reserves_all_memory(engines: set[str | None], conditions: Mapping[str, str]) -> bool:
    """vLLM does, unless its scrape states a lower share. Before any request, the engine may be vLLM."""
    try:
        return float(conditions.get("gpu_memory_utilization", "")) >= _BY_DEFAULT.above - _HYSTERESIS
    except ValueError:
        return not engines or "vllm" in engines


def _first_halves(completed: list[Series], output: list[Series]) -> set[Device]:
    """The prefill replicas, whose requests another replica of their model counts again."""
    tokens = {(each.replica, each.label): each.values[-1] for each in output}
    prefills, others = dict[Device, str | None](), set[str | None]()
    for each in completed:
        model, own = labels_of(each.label).get("model_name"), (each.replica, each.label)
        if 0 < tokens.get(own, 0) < ONE_TOKEN * each.values[-1]:
            prefills[own] = model
        elif tokens.get(own):
            others.add(model)
    return {own for own, model in prefills.items() if model in others}


def _between(series: Series, since_ns: int, until_ns: int) -> Floats:
    first, stop = np.searchsorted(series.time_ns, [since_ns, until_ns], side="right")
    return series.values[first:stop]


def _scope(rule: Rule, series: Series) -> Scope:
    if "replica" not in rule.labels:
        return ()
    if series.replica is not None:
        return (("replica", series.replica),)
    return (("device", series.label),) if series.label else ()
