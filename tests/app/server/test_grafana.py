"""A real Prometheus scrapes a real server, and answers the shipped dashboard's queries."""

import json
import math
import re
import subprocess
import time
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import httpx
import numpy as np
import pytest

from taillens.dashboard.url import View
from taillens.query.loading import make_window
from tests.app.prometheus import program, prometheus
from tests.app.servers import Server, wait_for
from tests.app.spans import add_span, empty_export
from tests.diagnosis.simulated import START_NS, chats, served, slowdown_of

SECOND = 10**9
TEXT = (Path(__file__).parents[3] / "deploy" / "grafana-dashboard.json").read_text()
DASHBOARD = json.loads(TEXT)
VARIABLES = {each["name"]: each for each in DASHBOARD["templating"]["list"]}
# As Grafana writes its own.
BUILT_IN = {
    "__from": "2026-03-01T14:00:00.250Z",
    "__to": "2026-03-01T15:00:00.000Z",
    "__field.labels.replica": "vllm%2Fpod-1",
}
ATTRIBUTES = {
    "e2e_ns": "e2e",
    "ttft_ns": "time_to_first_token",
    "queue_ns": "time_in_queue",
    "prefill_ns": "time_in_model_prefill",
    "decode_ns": "time_in_model_decode",
}


def filled(text):
    """With each variable's default."""

    def value(match):
        name = match[1] or match[2]
        return BUILT_IN.get(name) or VARIABLES[name].get("allValue") or VARIABLES[name]["current"]["value"]

    return re.sub(r"\$\{([\w.]+)[^}]*\}|\$(\w+)", value, text)


def test_every_link_opens_the_same_window_in_taillens():
    links = set(re.findall(r'"url": "(.+?)"', TEXT))
    assert len(links) == 2
    for link in links:
        asked = dict(parse_qsl(urlsplit(filled(link)).query))
        assert asked.keys() <= {each.name for each in fields(View)}
        window = make_window(asked["since"], asked["until"], None, asked.get("replica"))
        assert (asked["run"], window.until_ns - window.since_ns) == ("live", 3599.75 * SECOND)
    assert {panel["datasource"]["uid"] for panel in DASHBOARD["panels"]} == {"${datasource}"}


@contextmanager
def scraping(folder, target):
    job = {"job_name": "taillens", "scrape_interval": "1s", "static_configs": [{"targets": [target]}]}
    with (
        prometheus(folder, config={"scrape_configs": [job]}) as url,
        httpx.Client(base_url=f"{url}/api/v1", trust_env=False) as client,
    ):
        yield client


def export(requests, start_ns):
    message, spans = empty_export("vllm")
    for row in requests:
        number = int(row["request_id"].rpartition("-")[2])
        values = {f"gen_ai.latency.{name}": row[column] / SECOND for column, name in ATTRIBUTES.items()}
        values |= {
            "gen_ai.usage.prompt_tokens": row["prompt_tokens"],
            "gen_ai.usage.completion_tokens": row["output_tokens"],
            "gen_ai.request.id": row["request_id"],
            "gen_ai.response.model": "chat-8b",
        }
        arrival_ns = row["arrival_ns"] - START_NS + start_ns
        add_span(spans, "llm_request", number, number, arrival_ns, row["e2e_ns"] / SECOND, values)
    return message.SerializeToString()


@pytest.mark.slow
def test_every_query_returns_data_from_a_prometheus_that_scrapes_the_server(tmp_path):
    promtool = program("promtool")
    requests = served(chats(1, 60, rate=10), slowdown=slowdown_of((55, 58, np.inf))).requests.to_pylist()
    (config := tmp_path / "taillens.toml").write_text('slo = "e2e=1s"')
    with (
        Server(tmp_path / "store", "--config", config) as server,
        scraping(tmp_path, urlsplit(server.url).netloc) as api,
    ):

        def values(query):
            answer = api.get("/query", params={"query": filled(query)}).raise_for_status().json()
            return [float(each["value"][1]) for each in answer["data"]["result"]]

        # The second export has half of the first again. Both lie in the past, so that no minutes pass.
        start_ns = time.time_ns() - 85 * SECOND
        for first, stop in ((0, 200), (100, len(requests))):
            server.post(export(requests[first:stop], start_ns)).raise_for_status()
            wait_for(lambda stop=stop: values("taillens_diagnosed_requests_total") == [stop])
        e2e = np.array([row["e2e_ns"] for row in requests]) / SECOND
        assert values("sum(taillens_cause_seconds_total)") == pytest.approx([e2e.sum()])
        p99 = values('taillens_latency_seconds{metric="e2e", percentile="99", replica=""}')
        assert p99 == pytest.approx([np.percentile(e2e, 99)])
        for panel in DASHBOARD["panels"]:
            for target in panel["targets"]:
                assert any(map(math.isfinite, values(target["expr"]))), panel["title"]
        for name, expected in (("model", "chat-8b"), ("replica", "vllm")):
            series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", VARIABLES[name]["query"]).groups()
            found = api.get(f"/label/{label}/values", params={"match[]": filled(series)}).json()["data"]
            assert found == [expected]
        text = server.http.get(f"{server.url}/metrics").text
        check = subprocess.run([promtool, "check", "metrics"], input=text, text=True, capture_output=True)
        assert check.returncode == 0, check.stderr
