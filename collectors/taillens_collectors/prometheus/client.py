"""Prometheus's HTTP API: one request at a time, with every failure as a sentence."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, Self, TypeVar

import httpx
import msgspec
from tenacity import Retrying, retry_if_exception_type, retry_if_result, stop_after_attempt, wait_exponential

from taillens_collectors.core.addresses import http_url
from taillens_collectors.core.values import MAX_TEXT, number
from taillens_collectors.formats.prometheus import is_loopback
from taillens_collectors.prometheus import credentials
from taillens_collectors.prometheus.selectors import equal_to, one_of, selector_of
from taillens_data.errors import InputError

T = TypeVar("T")
Labels = dict[str, str]

QUERY_TIMEOUT_S = 30  # below the minute after which most proxies give up
MAX_REPLY_BYTES = 64 * 2**20
RETRY_WAIT_S = 0.5
_TRIES = 3  # of one query
_CONNECT_S = 5
# What people copy from a browser or from a curl command.
_PAGE = re.compile(r"/(?:graph|query|targets|api/v1(?:/.*)?)/?$")
# How Prometheus, Thanos, Mimir and VictoriaMetrics word a query that is over one of their limits.
_OVER_LIMIT = re.compile(r"too many|exceed|more than|limit", re.IGNORECASE)
_TENANT_ADVICE = " Mimir also needs its tenant: --prometheus-header 'X-Scope-OrgID: TENANT'."


class PrometheusError(InputError):
    pass


class TooLargeError(PrometheusError):
    """A query over a shorter time may work."""


class TimedOutError(TooLargeError):
    pass


class _BusyError(PrometheusError):
    """The same query may work in a moment."""


class _RefusedError(PrometheusError):
    """The same question, put another way, may work."""


class Grid(NamedTuple):
    """At each multiple of the step, the last scrape, unless that is older than the look-back."""

    step_ms: int
    lookback_ms: int


class StoredSeries(msgspec.Struct, gc=False):
    metric: Labels
    values: list[tuple[float, str]] = []  # seconds and value, oldest first


class _Matrix(msgspec.Struct):
    result: list[StoredSeries]


class _Instant(msgspec.Struct):
    value: tuple[float, str]


class _Vector(msgspec.Struct):
    result: tuple[_Instant]


class _Reply(msgspec.Struct):
    status: str
    data: msgspec.Raw = msgspec.Raw(b"null")
    errorType: str = ""
    error: str = ""
    warnings: list[str] | None = None
    isPartial: bool = False  # VictoriaMetrics's warning


def base_url(text: str) -> httpx.URL:
    """No message repeats `text`, which may hold a password."""
    if "@" in text.partition("?")[0]:
        raise InputError(
            f"The Prometheus URL holds a user or a password; put them in {credentials.BASIC_AUTH} instead."
        )
    url = http_url(text.strip())
    path = url.raw_path.decode().partition("?")[0] if url else ""
    if url is None or (url.query and not _PAGE.search(path)):
        raise InputError("That is not the URL of a Prometheus; give one like http://localhost:9090.")
    return url.copy_with(path=_PAGE.sub("", path).rstrip("/"), query=None, fragment=None)


class Client:
    """It follows no redirect, so the credentials go to this URL alone."""

    def __init__(self, url: str, headers: Sequence[str] = (), *, use_credentials: bool = True) -> None:
        address = base_url(url)
        self.url = str(address)
        self.bytes_read = 0
        self.warnings: dict[str, None] = {}  # of all replies, until the caller clears them
        self._use_credentials, self._given_headers = use_credentials, headers
        self._takes_name_patterns = True
        self._headers()  # so that a wrong one stops a server from starting
        self._http = httpx.Client(
            timeout=httpx.Timeout(QUERY_TIMEOUT_S + _CONNECT_S, connect=_CONNECT_S),
            verify=httpx.create_ssl_context(),  # which reads SSL_CERT_FILE, whatever `trust_env` is
            trust_env=not is_loopback(address.host),  # a proxy cannot reach this machine's loopback
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def now_ms(self) -> int:
        """On the clock that stamps the scrapes. VictoriaMetrics gives the time up to which it has them."""
        (now,) = self._call("POST", "query", {"query": "vector(time())"}, _Vector).result
        if (seconds := number(now.value[1])) is None:
            raise self.not_prometheus()
        return round(seconds * 1000)

    def metric_names(self, start_ms: int, end_ms: int) -> list[str]:
        return self._call("GET", "label/__name__/values", _between(start_ms, end_ms), list[str])

    def series(
        self, names: Sequence[str], matchers: Sequence[str], start_ms: int, end_ms: int
    ) -> list[Labels]:
        def ask(selector: str) -> list[Labels]:
            return self._call(
                "GET", "series", {"match[]": selector} | _between(start_ms, end_ms), list[Labels]
            )

        return self._of_metrics(names, matchers, ask)

    def scrapes(
        self, names: Sequence[str], matchers: Sequence[str], start_ms: int, end_ms: int, grid: Grid | None
    ) -> list[StoredSeries]:
        """The values after `start_ms` and up to `end_ms`: on a grid, or else as they were scraped."""

        def ask(selector: str) -> list[StoredSeries]:
            route, fields = "query", {"query": f"{selector}[{end_ms - start_ms}ms]", "time": _seconds(end_ms)}
            if grid:  # a bare selector would repeat a last scrape for minutes, which reads as a stall
                route, fields = "query_range", _between(start_ms - start_ms % grid.step_ms, end_ms)
                fields["query"] = f"last_over_time({selector}[{grid.lookback_ms}ms])"
                fields["step"] = str(grid.step_ms // 1000)
            return self._call("POST", route, fields | {"timeout": f"{QUERY_TIMEOUT_S}s"}, _Matrix).result

        found = self._of_metrics(names, matchers, ask)
        for each in found:  # a grid includes its start, and so does a range before version 3
            if each.values and round(each.values[0][0] * 1000) <= start_ms:
                del each.values[0]
        return [each for each in found if each.values]

    def _of_metrics(
        self, names: Sequence[str], matchers: Sequence[str], ask: Callable[[str], list[T]]
    ) -> list[T]:
        """Google's managed Prometheus refuses a pattern of names, so it is asked for one name at a time."""
        if self._takes_name_patterns and len(names) > 1:
            with suppress(_RefusedError):
                return ask(selector_of(one_of("__name__", names), *matchers))
        found = [each for name in names for each in ask(selector_of(equal_to("__name__", name), *matchers))]
        if len(names) > 1:
            self._takes_name_patterns = False
        return found

    def _headers(self) -> dict[str, str]:
        return credentials.headers(self._given_headers) if self._use_credentials else {}

    def _call(self, method: str, route: str, fields: Mapping[str, str], kind: type[T]) -> T:
        """A reply with warnings may lack series, as when one of Thanos's stores does not answer."""
        retrying = Retrying(
            retry=retry_if_exception_type(_BusyError) | retry_if_result(lambda reply: bool(reply.warnings)),
            stop=stop_after_attempt(_TRIES),
            wait=wait_exponential(RETRY_WAIT_S),
            retry_error_callback=lambda state: state.outcome and state.outcome.result(),
        )
        reply = retrying(self._request, method, route, fields)
        self.warnings |= dict.fromkeys(reply.warnings or ())
        if reply.data == msgspec.Raw(b"null") and kind not in (_Matrix, _Vector):
            reply.data = msgspec.Raw(b"[]")  # how Go writes an empty list
        try:
            return msgspec.json.decode(reply.data, type=kind)
        except (msgspec.DecodeError, UnicodeError):
            raise self.not_prometheus() from None

    def _request(self, method: str, route: str, fields: Mapping[str, str]) -> _Reply:
        headers = self._headers()
        response, body = self._send(method, route, fields, headers)
        reply = None
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            reply = msgspec.json.decode(body, type=_Reply)
        if response.status_code != 200 or reply is None or reply.status != "success":
            raise self._failure(response, reply, headers)
        self.bytes_read += len(body)
        warnings = [*(reply.warnings or ()), *(["the reply is partial"] if reply.isPartial else [])]
        reply.warnings = [_quotable(text, headers) for text in warnings]
        return reply

    def _send(
        self, method: str, route: str, fields: Mapping[str, str], headers: Mapping[str, str]
    ) -> tuple[httpx.Response, bytearray]:
        deadline, body = time.monotonic() + 2 * QUERY_TIMEOUT_S, bytearray()
        params, data = (fields, None) if method == "GET" else (None, fields)
        try:
            with self._http.stream(
                method, f"{self.url}/api/v1/{route}", params=params, data=data, headers=headers
            ) as response:
                for chunk in response.iter_bytes():
                    body += chunk
                    if len(body) > MAX_REPLY_BYTES:
                        raise TooLargeError(f"{self.url} gave a reply of over {MAX_REPLY_BYTES >> 20} MiB.")
                    if time.monotonic() > deadline:
                        raise self._timed_out()
        except httpx.ReadTimeout:
            raise self._timed_out() from None
        except httpx.HTTPError as error:
            reason = _quotable(str(error) or type(error).__name__, headers)
            advice = "name its CA in SSL_CERT_FILE" if "CERTIFICATE" in reason else "check that it is up"
            unreachable = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            kind = PrometheusError if unreachable else _BusyError
            raise kind(f"{self.url} cannot be reached ({reason}); {advice}.") from None
        return response, body

    def _failure(
        self, response: httpx.Response, reply: _Reply | None, headers: Mapping[str, str]
    ) -> PrometheusError:
        status = response.status_code
        if status in (401, 403):
            advice = f"set {credentials.TOKEN} or {credentials.BASIC_AUTH}"
            if not self._use_credentials:
                advice += ", and give the URL to `taillens serve --prometheus`"
            problem = "refused the credentials" if headers else f"needs credentials; {advice}"
            tenant = "" if "x-scope-orgid" in headers else _TENANT_ADVICE
            return PrometheusError(f"{self.url} answered {status}: it {problem}.{tenant}")
        if response.next_request is not None:
            place = _quotable(str(response.next_request.url.copy_with(userinfo=b"", query=None)), headers)
            return PrometheusError(
                f"{self.url} redirects to {place}, which is not followed; give Prometheus's own URL."
            )
        if status == 504 or (reply and reply.errorType in ("timeout", "canceled")):
            return self._timed_out()
        said = f" ({_quotable(reply.error, headers)})" if reply and reply.error else ""
        if status == 413 or (status in (400, 422) and _OVER_LIMIT.search(said)):
            return TooLargeError(f"{self.url} refused a query as too large{said}.")
        if status == 429 or status >= 500:
            return _BusyError(f"{self.url} answered {status}{said}; try again when it is ready.")
        return _RefusedError(f"{self.url} refused a query{said}.") if said else self.not_prometheus(status)

    def _timed_out(self) -> TimedOutError:
        return TimedOutError(f"{self.url} timed out on a query.")

    def not_prometheus(self, status: int = 200) -> PrometheusError:
        return PrometheusError(
            f"{self.url} answered {status}, but not as Prometheus's API does; give the URL that "
            "/api/v1/query follows, with any path prefix. An engine's own /metrics is for `serve --scrape`."
        )


def _quotable(text: str, headers: Mapping[str, str]) -> str:
    """A long message keeps both ends, since VictoriaMetrics repeats the whole query before the reason."""
    text, half = credentials.redacted(text, headers).rstrip(". \n"), MAX_TEXT // 2
    return text if len(text) <= MAX_TEXT else f"{text[:half]} … {text[-half:]}"


def _seconds(time_ms: int) -> str:
    return f"{time_ms / 1000:.3f}"


def _between(start_ms: int, end_ms: int) -> dict[str, str]:
    return {"start": _seconds(start_ms), "end": _seconds(end_ms)}
