"""The statistics line that vLLM logs every ten seconds."""

import re

from taillens_collectors.core.records import Sample
from taillens_collectors.core.sink import Sink
from taillens_collectors.core.source import Source
from taillens_collectors.tabular.dates import DateReader
from taillens_data.tables import Signal

_MARK = "GPU KV cache usage: "
LOG_TIME = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:\d\d)?")
_ENGINE = re.compile(r"Engine 0*(\d{1,4}):")
_FIGURES = (
    (re.compile(r"Running: (\d{1,9}) reqs"), Signal.RUNNING, 1),
    (re.compile(r"(?:Waiting|Pending): (\d{1,9}) reqs"), Signal.WAITING, 1),
    (re.compile(rf"{_MARK}(\d{{1,3}}(?:\.\d+)?)%"), Signal.KV_USAGE, 100),
    (re.compile(r"Prefix cache hit rate: (\d{1,3}(?:\.\d+)?)%"), Signal.PREFIX_HIT_RATE, 100),
)


def matches(source: Source) -> bool:
    return _MARK in source.text_head or "vLLM API server version" in source.text_head


def read(source: Source, sink: Sink) -> None:
    dates = DateReader([], "time", sink)
    sink.conditions["engine"] = "vllm"
    for line in source.lines():
        if _MARK not in line:
            continue
        stamp, engine = LOG_TIME.search(line), _ENGINE.search(line)
        time_ns = dates.read(stamp[0]) if stamp else None
        if time_ns is None:
            sink.note("statistics lines without a full date were left out; `docker logs -t` adds one.")
            continue
        for pattern, signal, whole in _FIGURES:
            if figure := pattern.search(line):
                series = f"engine={engine[1] if engine else 0}"
                sink.add_sample(Sample(None, signal, series, time_ns, None, float(figure[1]) / whole))
