"""Maps Prometheus's series to samples, one scrape target at a time.

A sample's series is named by only a few labels, such as `pod` and `instance`. Two targets can agree in all of
them: one engine that two jobs scrape, or two engines that are each `localhost:8000` to their own agent.
Summed or interleaved, their counters would be wrong, so one of them is kept.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from taillens_collectors.core.options import DEFAULTS
from taillens_collectors.core.signals import Readings, is_known
from taillens_collectors.core.sink import Sink
from taillens_collectors.formats.prometheus import own_labels, unexported
from taillens_collectors.prometheus.client import StoredSeries
from taillens_data.joins.arrays import translated, with_column
from taillens_data.tables import Rows

Target = tuple[tuple[str, str], ...]  # its labels
Marks = dict[tuple[Target, str], float]  # the newest scrape of each target's metric, in seconds

# These tell targets apart even where `up` is not stored, as after federation or a backfill.
TARGET_LABELS = frozenset(
    {"job", "instance", "pod", "namespace", "cluster", "prometheus", "prometheus_replica"}
)
_LONGER_S = 600  # a smaller difference does not count, so that each poll of a server prefers the same target


class Targets:
    def __init__(self, read_before: Marks) -> None:
        """Scrapes up to the marks in `read_before` give no rows."""
        self.marks: Marks = {}
        self._read_before = read_before
        self._sinks: dict[Target, tuple[Sink, Readings]] = {}
        # For each series' name and each target that gives it: the first and the last scrape.
        self._scraped = defaultdict[str, dict[Target, tuple[float, float]]](dict)
        self._pods: dict[tuple[str, Target], tuple[str, str]] = {}  # of each of those, with its namespace

    def add(self, found: Iterable[StoredSeries], target_labels: Collection[str]) -> None:
        """`found` has every series of an interval, since a sample can be the sum of several."""
        for each in found:
            metric = each.metric.pop("__name__", "")
            if is_known(metric):
                labels = (pair for pair in each.metric.items() if unexported(pair[0]) in target_labels)
                self._add(tuple(sorted(labels)), metric, each)
        for _, readings in self._sinks.values():
            readings.flush()

    def _add(self, target: Target, metric: str, found: StoredSeries) -> None:
        if target not in self._sinks:
            sink = Sink("Prometheus", DEFAULTS)
            self._sinks[target] = sink, Readings(sink, None)
        readings, labels = self._sinks[target][1], own_labels(found.metric)
        series, first, last = readings.series(metric, labels), found.values[0][0], found.values[-1][0]
        self.marks[target, metric] = max(last, self.marks.get((target, metric), last))
        if not series:
            return
        scraped = self._scraped[series[0].name]
        before = scraped.get(target, (first, last))
        scraped[target] = min(first, before[0]), max(last, before[1])
        if "pod" in labels and "namespace" in labels:
            self._pods[series[0].name, target] = labels["pod"], labels["namespace"]
        new = bisect_right(found.values, self._read_before.get((target, metric), 0), key=lambda pair: pair[0])
        for time_s, value in found.values[new:]:
            readings.add(series, round(time_s * 1000) * 10**6, float(value))

    def rows(self) -> Rows:
        renamed = self._renamed()
        repeats = list(self._repeats(renamed))
        left_out = defaultdict[Target, list[str]](list)
        for name, _, target in repeats:
            left_out[target].append(name)
        parts = []
        for target, (sink, _) in sorted(self._sinks.items()):
            rows = sink.rows()
            kept = ~pc.field("series").isin(pa.array(left_out[target], pa.string()))
            samples, own = rows.samples, {old: new for (old, each), new in renamed.items() if each == target}
            if own:
                series = translated(samples["series"], pa.array(list(own)), pa.array(list(own.values())))
                samples = with_column(samples, "series", series)
            parts.append(replace(rows, samples=samples.filter(kept)))
        warnings = [_repeat_warning(*repeats[0], len(repeats))] if repeats else []
        rows = Rows.concat([*parts, Rows(warnings=tuple(warnings))])
        return replace(rows, samples=rows.samples.sort_by("time_ns"))

    def _renamed(self) -> dict[tuple[str, Target], str]:
        """Pods of one name in several namespaces are separate replicas, which are called POD.NAMESPACE."""
        namespaces = Counter(pod for pod, _ in set(self._pods.values()))
        return {
            (name, target): name.replace(f"pod={pod}", f"pod={pod}.{namespace}", 1)
            for (name, target), (pod, namespace) in self._pods.items()
            if namespaces[pod] > 1
        }

    def _repeats(self, renamed: Mapping[tuple[str, Target], str]) -> Iterator[tuple[str, Target, Target]]:
        """A series' name, the target that is kept, and one that gives that series at the same time.

        Targets that follow one another, as when a pod gets a new label, are all kept.
        """
        by_name = defaultdict[str, dict[Target, tuple[float, float]]](dict)
        for name, scraped in self._scraped.items():
            for target, times in scraped.items():
                by_name[renamed.get((name, target), name)][target] = times
        for name, scraped in sorted(by_name.items()):
            kept: list[Target] = []
            order = sorted((-((last - first) // _LONGER_S), each) for each, (first, last) in scraped.items())
            for _, target in order:
                first, last = scraped[target]
                others = [each for each in kept if scraped[each][0] <= last and first <= scraped[each][1]]
                if others:
                    yield name, others[0], target
                else:
                    kept.append(target)


def _repeat_warning(name: str, kept: Target, left_out: Target, count: int) -> str:
    def only_in(one: Target, other: Target) -> str:
        return ",".join(f'{key}="{value}"' for key, value in one if (key, value) not in other)

    more = f", and {count - 1:,} more like it" if count > 1 else ""
    return (
        f"Two of Prometheus's targets give the same series ({name}). {{{only_in(kept, left_out)}}} was read, "
        f"and {{{only_in(left_out, kept)}}} was left out{more}; choose with --selector."
    )
