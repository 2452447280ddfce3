"""Prometheus text: saved scrapes, with a time on each line or with none."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

from prometheus_client.parser import text_string_to_metric_families

from taillens_collectors.core.signals import Readings, Term, is_known
from taillens_collectors.core.sink import Sink
from taillens_collectors.core.source import CUT_OFF, Source, UnusableError
from taillens_collectors.core.values import instant, number

_NAME = re.compile(r"[A-Za-z_:][\w:.]*")
_LINE = re.compile(
    r"([A-Za-z_:][\w:.]*(?:\s*\{.*?\})?)\s+([-+]?(?:[\d.]+(?:e[-+]?\d+)?|inf|nan))(?:\s+([\d.]+))?\s*(?:#.*)?",
    re.IGNORECASE,
)
_COMMENT = re.compile(r"^\s*# (?:HELP|TYPE) [A-Za-z_:]", re.MULTILINE)
_STARTED = "process_start_time_seconds"
_EXPORTED = re.compile(r"^(?:exported_)+")
# What the usual scrape configurations call a pod.
_POD_LABELS = ("pod", "kubernetes_pod_name", "k8s_pod_name", "pod_name")
_LOOPBACK = re.compile(r"(?:localhost|127\.[\d.]+|0\.0\.0\.0|\[?::1\]?)(?::\d+)?")


def is_loopback(address: str) -> bool:
    return bool(_LOOPBACK.fullmatch(address))


def unexported(label: str) -> str:
    return _EXPORTED.sub("", label)


def own_labels(labels: Mapping[str, str]) -> dict[str, str]:
    """Where a target's label has the name of a series' own, Prometheus renames the series' to `exported_*`.

    That one says whose the series is: the pod that uses a GPU, or the engine behind a Collector.
    """
    own = {}
    for label in sorted(labels, key=len):
        key, value = unexported(label), labels[label]
        if key not in own or (value and not is_loopback(value)):  # a sidecar's engine is always localhost
            own[key] = value
    if pod := next(filter(None, map(own.get, _POD_LABELS)), None):
        own["pod"] = pod
    if actor := own.get("ReplicaId") or own.get("WorkerId"):  # Ray reports a node's engines under one target
        own["engine"] = f"{own.get('engine', '0')}-{actor[:8]}"
    return own


def matches(source: Source) -> bool:
    lines = [line.strip() for line in source.text_head.splitlines()[:50]]
    samples = [line for line in lines if _LINE.fullmatch(line)]
    return bool(_COMMENT.search(source.text_head)) or any("{" in s or is_known(s.split()[0]) for s in samples)


@lru_cache(maxsize=64)
def _time_ns(stamp: str) -> int | None:
    """Prometheus writes milliseconds, OpenMetrics seconds; no real date could be both."""
    return instant(stamp, 10**6 if (number(stamp) or 0) > 1e11 else 10**9)


def read_lines(lines: Iterable[str], sink: Sink, now_ns: int | None) -> int:
    """Returns the number of values under known names."""
    readings = Readings(sink, None)
    parsed: dict[str, list[Term]] = {}  # labels are parsed once, not in every scrape
    untimed: list[dict[str, float]] = [{}]  # each saved scrape's values
    known = 0
    stamp = ""
    for place, raw in enumerate(lines, 1):
        line = raw.strip()
        name = _NAME.match(line)
        if name is None or not (is_known(name[0]) or name[0] == _STARTED):
            continue
        match = _LINE.fullmatch(line)
        value = number(match[2]) if match else None
        previous, stamp = stamp, (match[3] or "") if match else ""
        # A last line without its line end may have lost digits; only a whole time shows that it has not.
        if not raw.endswith("\n") and (value is None or len(stamp) < len(previous)):
            sink.note(CUT_OFF.format(place=f"line {place}"))
            break
        if match is None or value is None:
            sink.note("lines that are not Prometheus samples were left out.")
            continue
        head = match[1]
        if head not in parsed:
            labels = None if name[0] == _STARTED else _labels(head)
            parsed[head] = [] if labels is None else readings.series(name[0], labels)
        if stamp or now_ns is not None:
            readings.add(parsed[head], _time_ns(stamp) if stamp else now_ns, value)
        elif head in untimed[-1]:
            untimed.append({head: value})
        else:
            untimed[-1][head] = value
        known += name[0] != _STARTED
    for scrape in untimed:
        _add_untimed(scrape, parsed, readings)
    readings.flush()
    return known


def _add_untimed(scrape: Mapping[str, float], parsed: Mapping[str, list[Term]], readings: Readings) -> None:
    """Two labels stand in for the time: `saved` puts scrapes in order, and `started` tells processes apart.

    The order is that of the counters' sum, which only grows. File names would put "after" before "before".
    """
    counters = (
        value
        for head, value in scrape.items()
        if any(each.signal.endswith(("_total", "_count")) for each in parsed[head]) and 0 < value < 2**60
    )
    labels = [f"saved={sum(counters):.0f}"]
    if _STARTED in scrape:
        labels.append(f"started={scrape[_STARTED]:.0f}")
    for head, value in scrape.items():
        named = [each._replace(name=",".join([each.name, *labels]).lstrip(",")) for each in parsed[head]]
        readings.add(named, None, value)


def _labels(head: str) -> dict[str, str] | None:
    if "{" not in head:
        return {}
    try:
        (family,) = text_string_to_metric_families(f"m{head[head.index('{') :]} 0\n")
        return own_labels(family.samples[0].labels)
    except (ValueError, IndexError):
        return None


def read(source: Source, sink: Sink) -> None:
    if not read_lines(source.lines(), sink, None):
        raise UnusableError(
            f"{source.name}: this Prometheus text has no metric of vLLM, SGLang, TensorRT-LLM, TGI or DCGM; "
            "save the engine's own /metrics."
        )
