from dataclasses import replace
from datetime import timedelta

import pytest

import taillens
from taillens.api.diagnosing import options_for
from taillens.api.view import DiagnosisView
from taillens.base.times import parse_time_ns
from taillens.base.zones import Zone
from taillens.render.charts.heat import fleet_figure
from taillens.render.charts.time_axis import TimeAxis
from taillens.render.one_request import cache_sentence
from taillens.render.tables import fleet, model
from taillens.render.terminal.diagnosis import diagnosis_report
from taillens.render.terminal.layout import show
from taillens_data.recordings import FOLDER
from taillens_diagnosis.core.results import SettingChange
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.drilldown.one_request import CacheUse, request_detail
from taillens_diagnosis.simulator.policies import POLICIES
from tests.app.fleets import fleet_of, incidents_of
from tests.data.rows import SECOND

START = parse_time_ns("2026-03-01T23:59:40Z")
NAMES = ["<b>bad</b>", *(f"pod-{number}" for number in range(1, 200))]
FLEET, INCIDENTS = fleet_of(NAMES, START), incidents_of(NAMES, START)
PARIS = Zone(timedelta(hours=1))
TIME = TimeAxis(START, START + 40 * SECOND, PARIS, incidents=INCIDENTS)


@pytest.fixture(scope="module")
def view():
    trace = taillens.load(FOLDER / "emulated-fleet")
    found = DiagnosisView(trace, options_for(trace))
    found.result = found.shown = replace(found.diagnosis, fleet=FLEET, incidents=INCIDENTS)
    return found


def test_an_incident_s_row_has_its_times_in_the_zone_and_its_culprit():
    assert fleet.incidents(INCIDENTS, PARIS).texts()[1] == [
        *("2", "others' long requests", "03-02 01:00:00", "01:00:10", "<b>bad</b>, pod-1 and 198 more"),
        *("40", "10.0", "tenant.id=archive (90%)"),
    ]
    overnight = replace(INCIDENTS[0], end_ns=START + 30 * SECOND)
    assert fleet.incidents([overnight], Zone()).rows[0][2:4] == ["03-01 23:59:50", "03-02 00:00:10"]


def test_the_heat_map_draws_a_screenful_of_replicas_on_one_scale():
    worst, last = (fleet_figure(FLEET, TIME, first=first) for first in (0, 190))
    [cells] = worst.data
    assert worst.layout.yaxis.ticktext[:2] == ("&lt;b&gt;bad&lt;/b&gt; ", "pod-1 ")
    assert len(cells.y) == 20 * 8 - 1
    assert (cells.base[2], cells.marker.color[2], cells.customdata[2]) == ("2026-03-02T00:59:50.000", 0.8, 0)
    assert (set(last.data[0].customdata), last.data[0].marker.cmax) == (
        set(range(190, 200)),
        cells.marker.cmax,
    )
    assert "P95 TTFT 900 ms" in fleet_figure(FLEET, TIME, Metric.TTFT).data[0].hovertext[2]


def test_incidents_are_numbered_on_the_time_axis(view):
    figure = view.timeline("phases", TIME, narrow=False)
    [marks] = [trace for trace in figure.data if trace.name == "incidents"]
    assert (marks.base, marks.x) == (("2026-03-02T00:59:50.000", "2026-03-02T01:00:00.000"), (5000, 10_000))
    assert [each.text for each in figure.layout.annotations if each.xref == "x"] == ["<b>#1</b>", "<b>#2</b>"]


def test_both_reports_have_the_tables(view, capsys):
    show(diagnosis_report(view.diagnosis, "a run"))
    printed, html = capsys.readouterr().out, view.html(PARIS, ())
    for wanted in ("Replicas, the worst 8 of 200", "Incidents, worst first", "tenant.id=archive"):
        assert wanted in printed
    for title in (
        "Replicas, the worst 50 of 200",
        "Incidents, worst first",
        "By tenant.id",
        "At the gateway",
    ):
        assert f"<h2>{title}</h2>" in html
    assert "0 of 1,592 calls failed" in html
    assert "<td>&lt;b&gt;bad&lt;/b&gt;</td>" in html


def test_what_the_model_infers_is_marked(view):
    assert set(model.SCHEDULERS) == set(POLICIES)
    counted = replace(view.diagnosis.replicas[0], cache_hit_rate=0.96, cache_hits_inferred=False)
    inferred = replace(counted, cache_hits_inferred=True, tokens_per_step=2.54, scheduler="prefill_first")
    rows = model.behaviour(
        [counted, replace(inferred, changed=SettingChange("max_num_seqs", START))], PARIS
    ).rows
    assert rows[0][2:] == ["96% of prompt tokens", None, None]
    assert rows[1][1:] == [
        "new prompts first, while answers wait",
        "96% of prompt tokens (inferred)",
        "2.5 tokens a step",
        "max_num_seqs, at 2026-03-02 00:59:40 UTC+01:00",
    ]


def test_a_request_says_what_the_cache_saved_it(view):
    detail = request_detail(view.ledger("vllm/vllm-0", None), 0)
    assert cache_sentence(detail) is None  # no prompt of this run repeats

    def said(*use):
        return cache_sentence(replace(detail, facts={"prompt_tokens": 9000}, cache_use=CacheUse(*use)))

    assert (
        said(200, 0, False)
        == "The engine computed 200 of its 9,000 prompt tokens, and found the rest in the cache."
    )
    assert (
        "about 9,000 of its 9,000 prompt tokens (inferred from its prefill time). About 8,800 were"
        in said(9000, 8800, True)
    )
