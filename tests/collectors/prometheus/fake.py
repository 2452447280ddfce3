"""Just enough of Prometheus's API, in this process, for the failures that a real one is hard to make show."""

import json
import re
from urllib.parse import parse_qsl

import httpx

URL = "http://127.0.0.1:9/prom"
START_MS = 1_790_000_000_000
_MATCHER = re.compile(r'(\w+)(=~|!=|=)("(?:[^"\\]|\\.)*")')


class FakePrometheus:
    """`interfere` is given each request and its fields, and may return a reply in place of the true one."""

    def __init__(self, monkeypatch):
        self.stored, self.requests, self.now_ms = {}, [], START_MS
        self.interfere = lambda request, fields: None
        self.warnings = []
        monkeypatch.setattr(httpx.HTTPTransport, "handle_request", lambda _, request: self._answer(request))
        monkeypatch.setattr("taillens_collectors.prometheus.client.RETRY_WAIT_S", 0)

    def add(self, name, seconds, value=float, **labels):
        """A scrape at each of these seconds after `START_MS`, whose value is `value(second)`."""
        values = self.stored.setdefault((("__name__", name), *sorted(labels.items())), {})
        values |= {START_MS + round(second * 1000): value(second) for second in seconds}

    def _answer(self, request):
        fields = dict(parse_qsl(request.read().decode() or request.url.query.decode()))
        self.requests.append(request)
        if (reply := self.interfere(request, fields)) is not None:
            return reply
        route = request.url.path.removeprefix("/prom/api/v1/")
        if route == "query":
            data = self._query(fields)
        elif route == "query_range":
            data = self._last_over_time(fields)
        else:
            start, end = (float(fields[key]) * 1000 for key in ("start", "end"))
            series = [labels for labels, _ in self._select(fields.get("match[]", ""), start, end)]
            data = {
                "series": series,
                "label/__name__/values": sorted({labels["__name__"] for labels in series}),
            }[route]
        return httpx.Response(200, json={"status": "success", "data": data, "warnings": self.warnings})

    def _query(self, fields):
        if fields["query"] == "vector(time())":
            now = {"metric": {}, "value": [self.now_ms / 1000, str(self.now_ms / 1000)]}
            return {"resultType": "vector", "result": [now]}
        end = round(float(fields["time"]) * 1000)
        found = self._select(fields["query"], end - length_ms(fields), end)
        result = [{"metric": labels, "values": values} for labels, values in found]
        return {"resultType": "matrix", "result": result}

    def _last_over_time(self, fields):
        start, end, step = (round(float(fields[key]) * 1000) for key in ("start", "end", "step"))
        lookback, found = length_ms({"query": fields["query"].removesuffix(")")}), {}
        for at in range(start, end + 1, step):
            for labels, values in self._select(fields["query"], at - lookback, at):
                series = found.setdefault(str(labels), {"metric": labels, "values": []})
                series["values"].append([at / 1000, values[-1][1]])
        return {"resultType": "matrix", "result": list(found.values())}

    def _select(self, selector, start, end):
        tests = {"=": str.__eq__, "!=": str.__ne__, "=~": re.fullmatch}
        matchers = [(key, tests[sign], json.loads(text)) for key, sign, text in _MATCHER.findall(selector)]
        for pairs, scrapes in self.stored.items():
            labels = dict(pairs)
            values = [[ms / 1000, str(value)] for ms, value in sorted(scrapes.items()) if start <= ms <= end]
            if values and all(test(wanted, labels.get(key, "")) for key, test, wanted in matchers):
                yield labels, values


def length_ms(fields):
    """Of a query for scrapes; else 0."""
    return int(match[1]) if (match := re.search(r"\[(\d+)ms\]$", fields.get("query", ""))) else 0


def failure(status, kind, text):
    return httpx.Response(status, json={"status": "error", "errorType": kind, "error": text})
