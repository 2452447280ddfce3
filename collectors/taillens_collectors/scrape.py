"""Reads one live target: Prometheus text, TensorRT-LLM's iteration statistics, or a probe."""

import time
from collections.abc import Mapping
from dataclasses import replace

import httpx
import msgspec
import pyarrow as pa

from taillens_collectors.core.addresses import http_url
from taillens_collectors.core.options import DEFAULTS, ReadOptions
from taillens_collectors.core.sink import Sink
from taillens_collectors.formats import prometheus, trtllm_stats
from taillens_collectors.live import Decoded, decoded_from, read_export
from taillens_data.errors import InputError, TaillensError
from taillens_data.joins.arrays import with_column

MAX_ANSWER = 64 * 2**20
_TIMEOUT_S = 5
_PAGES_PER_POLL = 8
_HISTOGRAM_EVERY_NS = 15 * 10**9  # buckets are most of a scrape's samples, and show no short peak


class TargetDownError(TaillensError):
    """This poll failed. The next may not."""


class Scraper:
    def __init__(self, url: str, replica: str | None = None, options: ReadOptions = DEFAULTS) -> None:
        if (address := http_url(url)) is None:
            raise InputError(
                f"{url!r} cannot be scraped; give an address like http://localhost:8000/metrics."
            )
        self._url = address.copy_with(path="/metrics") if address.path == "/" else address
        self.name = str(self._url.copy_with(userinfo=b"", query=None))  # free of passwords, for messages
        self._replica, self._options = replica, options
        # A proxy named in the environment cannot reach this machine's loopback.
        self._client = httpx.Client(timeout=_TIMEOUT_S, trust_env=not prometheus.is_loopback(address.host))
        self._is_probe = False
        self._histograms_due_ns = 0
        self._acknowledged: dict[str, str] = {}  # a probe's cursors, as of the last poll that was stored
        self._cursors: dict[str, str] = {}

    def poll(self) -> Decoded:
        """A probe gives the same records again until they are acknowledged."""
        self._cursors = dict(self._acknowledged)
        if self._is_probe:
            return self._pull()
        now_ns = time.time_ns()
        body, headers = self._get(self._url)
        self._is_probe = "Taillens-Probe" in headers
        return self._pull() if self._is_probe else self._samples(body, now_ns)

    def acknowledge(self) -> None:
        """Says that the last poll is stored."""
        self._acknowledged = dict(self._cursors)

    def close(self) -> None:
        self._client.close()

    def _get(self, url: httpx.URL) -> tuple[bytes, Mapping[str, str]]:
        deadline = time.monotonic() + 4 * _TIMEOUT_S
        body = bytearray()
        try:
            with self._client.stream("GET", url) as answer:
                if answer.status_code != 200:
                    raise self._down(f"answered {answer.status_code}; check the path and any credentials")
                for chunk in answer.iter_bytes():
                    body += chunk
                    if len(body) > MAX_ANSWER or time.monotonic() > deadline:
                        raise self._down("gave an answer too large or too slow to read; check the path")
        except httpx.HTTPError as error:
            raise self._down(
                f"cannot be reached ({error or type(error).__name__}); check that it is up"
            ) from None
        return bytes(body), answer.headers

    def _down(self, reason: str) -> TargetDownError:
        self._is_probe = False  # whatever comes back on that port may be something else
        self._cursors = dict(self._acknowledged)
        return TargetDownError(f"{self.name} {reason}.")

    def _samples(self, body: bytes, now_ns: int) -> Decoded:
        sink = Sink(self.name, self._options)
        if body.lstrip().startswith(b"["):
            try:
                iterations = msgspec.json.decode(body, type=list[trtllm_stats.Iteration])
            except (msgspec.DecodeError, ValueError, RecursionError):
                raise self._down("gave JSON that is not TensorRT-LLM's /metrics; check the path") from None
            trtllm_stats.add_peak(iterations, now_ns, sink)
            received = len(iterations)
        else:
            lines = f"{body.decode(errors='replace')}\n".splitlines(keepends=True)
            received = prometheus.read_lines(lines, sink, now_ns)
            if not received:
                raise self._down("has no metric of a known engine or GPU exporter; check the path")
        export = decoded_from(sink, received)
        samples = export.rows.samples
        if now_ns < self._histograms_due_ns:
            samples = samples.filter(samples["bound"].is_null())
        else:
            self._histograms_due_ns = now_ns + _HISTOGRAM_EVERY_NS
        # Two targets may use the very same labels.
        target = self._url.netloc.decode()
        series = [f"{target} {name}".strip() for name in samples["series"].to_pylist()]
        samples = with_column(samples, "series", pa.array(series, pa.string()))
        samples = with_column(samples, "replica", pa.repeat(self._replica, len(samples)))
        return replace(export, rows=replace(export.rows, samples=samples))

    def _pull(self) -> Decoded:
        sink, received = Sink(self.name, self._options), 0
        for signal in ("traces", "metrics"):
            for _ in range(_PAGES_PER_POLL):
                url = self._url.join(f"v1/{signal}").copy_set_param("cursor", self._cursors.get(signal, ""))
                body, headers = self._get(url)
                try:
                    received += read_export(signal, body, sink)
                except InputError:
                    raise self._down("gave an answer that is not OTLP; check the address") from None
                self._cursors[signal] = headers.get("Taillens-Cursor", "")
                if headers.get("Taillens-More") != "1":
                    break
        return decoded_from(sink, received)
