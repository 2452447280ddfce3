"""The commands that predict, with only a Prometheus server to read."""

import json
import re

import pytest

from taillens.base.times import timestamp
from tests.collectors.prometheus.fake import START_MS, URL, FakePrometheus
from tests.diagnosis.scrapes.engines import START_NS, text_of


@pytest.fixture
def window(monkeypatch):
    server = FakePrometheus(monkeypatch)
    for name, labels, value, ms in re.findall(r"(\S+)\{(.*)\} (\S+) (\d+)", text_of("slot_limit")):
        second, own = (int(ms) - START_NS // 10**6) / 1000, dict(re.findall(r'(\w+)="(.*?)"', labels))
        server.add(name, [second], lambda _, value=value: value, **own)
    since, until = (timestamp((START_MS + ms) * 10**6) for ms in (0, 130_000))
    return ["--prometheus", URL, "--since", since, "--until", until, "--slo", "ttft=600ms", "--json"]


@pytest.mark.slow
def test_tune_lifts_the_cap(window, taillens):
    found = json.loads(taillens("tune", *window).out)
    assert int(found["best"]["changes"]["max_num_seqs"]) > 9
    assert found["current"]["attainment"] < 0.9 < found["best"]["attainment"]


def test_capacity_is_below_the_rate_that_missed_the_slo(window, taillens):
    found = json.loads(taillens("capacity", *window).out)
    assert 3 < found["max_requests_per_s"] < 6
    assert any("estimates" in each for each in found["warnings"])
