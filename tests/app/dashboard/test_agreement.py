"""Two figures for one thing agree, and a filter or a control changes all of them."""

import base64
import re

import numpy as np
import pytest

import taillens
from taillens.api.diagnosing import options_for
from taillens.api.view import DiagnosisView
from taillens_data.recordings import FOLDER
from taillens_diagnosis.whatif.predict import TOO_UNCERTAIN
from tests.app.dashboard.pages import button, chart, figures, query, text
from tests.data.rows import request, rows, sample


@pytest.mark.slow
def test_under_a_filter_a_batch_s_long_requests_cost_what_its_short_ones_lost():
    trace = taillens.load(FOLDER / "emulated-fleet", where=["tenant.id=shop"])
    view = DiagnosisView(trace, options_for(trace))
    batch = view.diagnosis.mixed_batches[0]
    costs = [lane.delay_ms for lane in view.waterfall(batch).lanes if lane.long]
    assert sum(costs) == pytest.approx(batch.delay_ms, rel=0.001)


@pytest.mark.slow
def test_the_search_keeps_the_controls_and_its_figure_is_that_of_its_settings(demo):
    app = demo.open("whatif", run="slot-limit", tune=1, **{"set.rate_scale": 0.9})
    promised, now = re.search(r"max_num_seqs=.*: (\S+) would meet .*?\(now (\S+)\)", text(app)).groups()
    assert f"{now} in SLO" in text(app)
    button(app, "Try these settings").click().run()
    assert {"set.rate_scale", "set.max_num_seqs"} <= query(app).keys()
    assert f"{promised} in SLO" in text(app)


@pytest.mark.slow
def test_the_best_trial_has_the_p99s_of_its_prediction():
    found = taillens.tune(FOLDER / "mixed-8192", slo="ttft=200ms,tpot=50ms")
    assert found.best in found.trials
    assert found.best.changes
    assert found.best.p99_ms["ttft_ms"] == found.prediction.predicted.ttft_ms.p99
    assert found.best.attainment == found.prediction.rates.attainment.predicted


@pytest.mark.slow
def test_a_prediction_that_is_too_uncertain_says_so_in_its_headline_alone(demo):
    said = text(demo.open("whatif", run="healthy-a", **{"set.rate_scale": 8}))
    assert f"#### {TOO_UNCERTAIN}" in said
    assert said.count(TOO_UNCERTAIN) == 1


@pytest.mark.parametrize("page", ["overview", "gpu"])
def test_only_a_whole_run_is_suspected_of_a_wrong_zone(site, page):
    requests = [request(n, n / 10) for n in range(300)]
    site.store.import_rows(rows(requests, samples=[sample(0.5, 1), sample(0.5, 2)]), "early")
    site.store.import_rows(rows(requests, samples=[sample(0.5, 3601), sample(0.5, 3602)]), "shifted")
    assert "zone" in text(site.open(page, run="shifted")).lower()
    assert "zone" not in text(site.open(page, run="early", since="2027-01-15T08:00:10Z")).lower()


def test_a_legend_names_only_what_differs_and_zeros_get_no_chart(site):
    gauges = [
        sample(value, at, name=name, series=f"model_name=dense-70b,engine={engine}", replica="a")
        for name, value in (("kv_usage", 0.5), ("running", 3), ("waiting", 0))
        for engine in (0, 1)
        for at in range(3)
    ]
    site.store.import_rows(rows(map(request, range(30)), samples=gauges), "run")
    app = site.open("gpu")
    drawn = chart(app, "engine")
    assert [each["name"] for each in drawn["data"] if each["showlegend"]] == ["engine=0", "engine=1"]
    assert "Waiting" not in str(drawn["layout"]["annotations"])
    assert figures(app)["Waiting"] == "0"


def test_a_busy_engine_s_gauge_does_not_drop_when_an_idle_one_is_scraped(site):
    gauges = [
        sample(value, at + offset, replica=name, series=name)
        for name, value, offset in (("a", 0.9, 0), ("b", 0.1, 2))
        for at in range(0, 60, 5)
    ]
    requests = [request(n, n / 10, replica="ab"[n % 2]) for n in range(600)]
    site.store.import_rows(rows(requests, samples=gauges), "run")
    [drawn] = [each for each in chart(site.open(), "timeline")["data"] if each["name"] == "KV cache"]
    assert np.frombuffer(base64.b64decode(drawn["y"]["bdata"]), np.float32).min() == pytest.approx(90)
