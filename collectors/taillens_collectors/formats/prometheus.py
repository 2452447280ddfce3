"""Prometheus text: one scrape, or many with a time on each line."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

from prometheus_client.parser import text_string_to_metric_families

from taillens_collectors.core.signals import Readings, Series, is_known
from taillens_collectors.core.sink import Sink
from taillens_collectors.core.source import CUT_OFF, Source, UnusableError
from taillens_collectors.core.values import instant, number

_NAME = re.compile(r"[A-Za-z_:][\w:.]*")
_LINE = re.compile(
    r"([A-Za-z_:][\w:.]*(?:\s*\{.*?\})?)\s+([-+]?(?:[\d.]+(?:e[-+]?\d+)?|inf|nan))(?:\s+([\d.]+))?\s*(?:#.*)?",
    re.IGNORECASE,
)
_COMMENT = re.compile(r"^\s*# (?:HELP|TYPE) [A-Za-z_:]", re.MULTILINE)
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
    parsed: dict[str, list[Series]] = {}  # labels are parsed once, not in every scrape
    untimed = set[str]()
    known = 0
    stamp = ""
    for place, raw in enumerate(lines, 1):
        line = raw.strip()
        name = _NAME.match(line)
        if name is None or not is_known(name[0]):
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
            parsed[head] = readings.series(name[0], labels) if (labels := _labels(head)) is not None else []
        if not stamp and now_ns is None:
            if head in untimed:
                sink.note("it holds several scrapes without times, so only the last was read.")
            untimed.add(head)
        readings.add(parsed[head], _time_ns(stamp) if stamp else now_ns, value)
        known += 1
    readings.flush()
    return known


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
