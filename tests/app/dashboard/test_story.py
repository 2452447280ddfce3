"""The Overview and the reports are about the finding's latency, and an incident is a place."""

import numpy as np
import pytest

import taillens
from taillens.api.diagnosing import options_for
from taillens.render.phrases import by_harm
from taillens_data.recordings import FOLDER
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.diagnose import analyze
from taillens_diagnosis.drilldown.tail import TailOverTime, split_of
from tests.app.dashboard.pages import chart, text
from tests.data.rows import SECOND, request, rows

MIXED = FOLDER / "mixed-8192"


@pytest.fixture(scope="module")
def analysis():
    trace = taillens.load(MIXED)
    return analyze(trace.dataset, options_for(trace))


@pytest.mark.slow
def test_another_latency_s_split_is_what_asking_for_it_gives(analysis):
    found, asked = split_of(analysis, Metric.TTFT), taillens.diagnose(MIXED, metric="ttft")
    assert (found.tail, found.typical) == (asked.tail, asked.typical)


@pytest.mark.parametrize("metric", Metric)
def test_phases_and_causes_over_time_add_up_to_the_same_bars(analysis, metric):
    tail = TailOverTime(analysis, metric)
    phases, causes = tail.by_phase(), tail.by_cause()
    np.testing.assert_allclose(phases.sum(axis=1), causes.sum(axis=1), rtol=1e-3)
    assert causes[Cause.MIXED_BATCH].max() > 0.5 * phases.sum(axis=1).max() or metric is Metric.E2E


def test_a_wait_in_the_queue_is_drawn_where_it_happened(site):
    def one(n):
        queue_ns = SECOND // 2 if n == 150 else 0
        phases = {"queue_ns": queue_ns, "prefill_ns": SECOND // 10, "ttft_ns": queue_ns + SECOND // 10}
        return request(n, n / 10, 1, **phases)

    site.store.import_rows(rows([one(n) for n in range(300)]), "run")
    [queue] = [
        each for each in chart(site.open(metric="ttft"), "timeline")["data"] if each["name"] == "queue"
    ]
    waited = [(place, tip) for place, tip in enumerate(queue["hovertext"]) if "queue: 0 ms" not in tip]
    assert [place for place, _ in waited] == [len(queue["x"]) // 2]


@pytest.mark.slow
def test_the_charts_are_of_the_finding_s_latency_unless_another_is_asked_for(demo):
    assert {"P99 TTFT over time", "Where the tail's TTFT goes"} <= set(text(demo.open()).splitlines())
    assert "Where the tail's E2E goes" in text(demo.open(metric="e2e"))


def test_a_link_to_an_incident_that_is_gone_says_so(demo):
    said = text(demo.open(incident=1, cause="stall"))
    assert "not in this range" in said
    assert "The slowest 1%" in said


@pytest.mark.slow
def test_the_tenant_that_did_harm_beyond_its_share_comes_first():
    tenants = taillens.diagnose(FOLDER / "emulated-fleet").tenants
    assert (tenants[-1].value, by_harm(tenants)[0].value) == ("archive", "archive")
