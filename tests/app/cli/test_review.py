"""A post-mortem, and a review of two weeks, as each face shows them."""

import json
from dataclasses import replace

import pytest

from taillens.render.markdown import diagnosis_markdown
from taillens_data.store import Store
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.slo import parse_slo
from tests.app.dashboard.pages import Site, text
from tests.diagnosis.findings.fortnight import as_scrapes, fortnight
from tests.diagnosis.pipeline import diagnose
from tests.diagnosis.plain import spans
from tests.diagnosis.plain.inputs import Slowdown
from tests.diagnosis.scrapes.engines import chats, with_more


def test_a_post_mortem_has_its_incidents_in_time_order_and_keeps_a_tenant_as_text():
    workload = with_more(chats(), [80_000, 95_000], prompt=14_000, tenant="a_b@c")
    workload = workload.with_engine(slowdowns=(Slowdown(20_000, 22_000),))
    rows = spans.to_rows(workload.run().results, attributes=["tenant.id"])
    found = diagnose(rows, AnalysisOptions(any_metric=True, slo=parse_slo("ttft=750ms,target=99%")))
    assert [each.cause for each in found.incidents] == ["mixed_batch", "stall"]
    found = replace(found, tenants=tuple(replace(e, value=e.value and "<b>|@all") for e in found.tenants))
    story, _, folded = diagnosis_markdown(found, "a run").partition("<details>")
    titles = [line[4:].split(":")[0] for line in story.splitlines() if line.startswith("### ")]
    assert titles == ["Incidents, in time order", "Error budget", "What to try"]
    assert story.index("| engine stall |") < story.index("| others' long requests |")
    assert "| Caused by | tenant.id=\\<b\\>\\|@\u2060all |" in story
    assert "Incidents" not in folded


@pytest.mark.slow
def test_every_face_gives_the_days_in_the_users_zone(taillens, tmp_path):
    with Store(tmp_path) as store:
        store.import_rows(as_scrapes(fortnight(answers=1.5)), "weeks", "weeks")
        view = {"run": "weeks", "tz": "+12:00", "since": "2026-09-01", "until": "2026-10-09"}
        page, budget = (Site(store).open(**view, tab=tab) for tab in ("Days", "Error budget"))
    assert "Latency drifted" in text(page)
    assert "Error budget: " in text(budget)
    [days] = [each.value for each in page.dataframe if "Day (UTC+12:00)" in each.value]
    assert days.iloc[0, 0] == "Tue 09-22"  # it is still Monday in UTC

    command = [
        "diagnose",
        "--data-dir",
        tmp_path,
        "--run",
        "weeks",
        "--slo",
        "e2e=5s",
        "--time-zone",
        "+12:00",
    ]
    found = json.loads(taillens(*command, "--json", "--html", tmp_path / "a.html").out)
    assert (len(found["days"]), found["trend"]["cause"]) == (14, "long_output")
    assert 0 < found["error_budget"]["spent"] < 1
    shown = taillens(*command).out, taillens(*command, "--format", "markdown").out
    for each in (*shown, (tmp_path / "a.html").read_text()):
        assert all(part in each for part in ("Day (UTC+12:00)", "Tue 09-22", "Error budget: ", "Left"))
