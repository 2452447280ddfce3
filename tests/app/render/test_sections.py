from dataclasses import replace

import pytest

import taillens
from taillens.api.diagnosing import options_for
from taillens.api.view import DiagnosisView
from taillens.base.zones import Zone
from taillens.render.markdown import diagnosis_markdown
from taillens.render.sections import sections
from taillens.render.terminal.diagnosis import diagnosis_report
from taillens.render.terminal.layout import show
from taillens.render.tiles import headline_tiles
from taillens_data.recordings import FOLDER
from taillens_diagnosis.core.results import Diagnosis
from taillens_diagnosis.core.slo import parse_slo

RECORDING = FOLDER / "engine-stall"


def view_of(path):
    trace = taillens.load(path)
    return DiagnosisView(trace, options_for(trace, slo="ttft=250ms"))


@pytest.fixture(scope="module")
def of_spans():
    return view_of(RECORDING)


@pytest.fixture(scope="module")
def of_scrapes():
    return view_of(RECORDING / "metrics.prom.gz")


@pytest.mark.parametrize(
    ("evidence", "titles"),
    [
        ("of_spans", ["Incidents, worst first", "All latencies", "Load", "Why"]),
        ("of_scrapes", ["Incidents, worst first", "Load", "Time lost"]),
    ],
)
def test_every_report_has_the_sections_that_the_evidence_gives(request, capsys, evidence, titles):
    view = request.getfixturevalue(evidence)
    assert type(view.result) is Diagnosis
    show(diagnosis_report(view.result, "a run"))
    printed, html = capsys.readouterr().out, view.html(Zone(), ())
    for title in titles:
        assert f"\n{title}" in printed
        assert f"### {title.replace('worst first', 'in time order')}\n" in diagnosis_markdown(
            view.result, "a run"
        )
        assert f"<h2>{title}</h2>" in html
    assert not {"fleet", "gateway", "tenants"} & set(sections(view.result, Zone(), brief=False))


def test_the_terminal_names_the_unit_once_and_a_comment_in_each_column(of_spans, capsys):
    show(diagnosis_report(of_spans.result, "a run"))
    printed = capsys.readouterr().out
    assert "All latencies (times in ms)" in printed
    assert "P99, ms" not in printed
    assert "| P99, ms |" in diagnosis_markdown(of_spans.result, "a run")


def test_a_figure_that_is_not_known_has_no_tile(of_spans):
    unjudged = replace(of_spans.result, goodput=None, throughput=None)
    labels = [tile.label for tile in headline_tiles(unjudged, parse_slo("ttft=250ms"), {})]
    assert labels == ["P99 TTFT", "P99 TPOT", "P99 E2E"]
