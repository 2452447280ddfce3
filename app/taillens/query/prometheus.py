"""A window of a Prometheus server's scrapes, alone or beside what was read from files or the store."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import pyarrow.compute as pc

from taillens.base.times import format_range
from taillens_collectors.prometheus.selectors import parse_selector, selector_of
from taillens_data.errors import InputError, NoDataError
from taillens_data.tables import Rows
from taillens_data.window import MARGIN_NS, Window

Headers = Mapping[str, str] | Sequence[str] | None  # or texts such as "X-Scope-OrgID: team"

_MS = 10**6


@dataclass(frozen=True)
class Prometheus:
    url: str
    matchers: tuple[str, ...]
    headers: tuple[str, ...] = field(default=(), repr=False, compare=False)  # they may hold a secret

    @classmethod
    def of(cls, url: str, selector: str | None, headers: Headers = None) -> "Prometheus":
        from taillens_collectors.prometheus.client import base_url  # httpx is slow to import

        lines = (
            [f"{key}: {each}" for key, each in headers.items()] if isinstance(headers, Mapping) else headers
        )
        return cls(str(base_url(url)), parse_selector(selector), tuple(lines or ()))

    @property
    def label(self) -> str:
        return f"Prometheus at {self.url}" + (f" {selector_of(*self.matchers)}" if self.matchers else "")

    def read(
        self, window: Window, beside: Rows, progress: Callable[[str, int, int], None] | None = None
    ) -> Rows:
        """The scrapes of the window, or of the part of it that `beside`, which is assembled, covers."""
        from taillens_collectors.prometheus.client import Client
        from taillens_collectors.prometheus.history import read_window, why_empty

        since_ns, until_ns = _interval(window, beside)
        # The margin gives each counter a scrape on both sides of the window.
        start_ms, end_ms = max(since_ns - MARGIN_NS, 0) // _MS, (until_ns + MARGIN_NS) // _MS
        with Client(self.url, self.headers) as client:
            if (rows := read_window(client, self.matchers, start_ms, end_ms, progress)).samples.num_rows:
                return rows
            why = why_empty(client, self.matchers, start_ms, end_ms)
        empty = f"Prometheus at {self.url} gave no scrapes from {format_range(since_ns, until_ns)}. {why}"
        if not beside.requests.num_rows and not beside.samples.num_rows:
            raise NoDataError(" ".join([empty, *rows.warnings]))
        return Rows(warnings=(empty, *rows.warnings))


def prometheus_source(url: str | None, selector: str | None, headers: Headers) -> Prometheus | None:
    if url is None and (selector is not None or headers):
        raise InputError("A selector or a header is for a Prometheus; give --prometheus URL too.")
    return None if url is None else Prometheus.of(url, selector, headers)


def merged(rows: Rows, scrapes: Rows) -> Rows:
    """A signal comes from one source only: two copies of a counter would be summed."""
    repeated = pc.field("name").isin(pc.unique(scrapes.samples["name"]))
    kept = replace(rows, samples=rows.samples.filter(~repeated))
    warning = "Prometheus has metrics that the files or the run have too, and only Prometheus's were used."
    noted = Rows(warnings=(warning,) if kept.samples.num_rows < rows.samples.num_rows else ())
    return Rows.concat([scrapes, kept, noted])


def _interval(window: Window, beside: Rows) -> tuple[int, int]:
    since_ns, until_ns = window.since_ns, min(window.until_ns or time.time_ns(), time.time_ns())
    arrivals = beside.requests["arrival_ns"]
    if (first_ns := pc.min(arrivals).as_py()) is not None:
        last_ns = pc.max(pc.add(arrivals, beside.requests["e2e_ns"].fill_null(0))).as_py()
        first_ns, last_ns = max(first_ns, since_ns or 0), min(last_ns, window.until_ns or last_ns)
        if first_ns <= last_ns or since_ns is None:
            return min(first_ns, last_ns), last_ns
    if since_ns is None:
        raise InputError("Say how much to read from Prometheus, such as --since 2h.")
    if since_ns > until_ns:
        raise InputError("The window starts in the future; times are in UTC unless they have an offset.")
    return since_ns, until_ns
