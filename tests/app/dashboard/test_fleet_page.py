import shlex
from dataclasses import replace

import pytest

import taillens
from taillens.api import view
from taillens.dashboard import url
from taillens_data.recordings import FOLDER
from tests.app.dashboard.pages import Site, button, chart, figures, query, text
from tests.app.fleets import fleet_of

RUN = "emulated-fleet"


def table(app, column):
    [found] = [each.value for each in app.dataframe if column in each.value]
    return found


@pytest.mark.slow
def test_one_replica_is_no_fleet(demo):
    assert "so there is no fleet to compare" in text(demo.open("fleet", run="mixed-8192"))


def test_200_replicas_are_paged_whatever_the_replica_filter(demo, monkeypatch):
    names, analyze = [f"pod-{number}" for number in range(200)], view.analyze

    def with_a_fleet(dataset, options, **how):
        assert options.window.replica is None
        found = analyze(dataset, options, **how)
        fleet = fleet_of(names, found.diagnosis.period.start_ns)
        return replace(found, diagnosis=replace(found.diagnosis, fleet=fleet))

    monkeypatch.setattr(view, "analyze", with_a_fleet)
    app = Site(demo.store).open("fleet", run="healthy-a", replica="pod-3")
    assert "Of 200 replicas, only pod-0 has a fault" in text(app)
    assert list(table(app, "Fault")["Replica"]) == names
    button(app, "Next").click().run()
    assert query(app)["row"] == "21"
    drawn = chart(app, "fleet-heat-map")["layout"]["yaxis"]["ticktext"]
    assert [name.strip() for name in drawn] == names[20:40]


@pytest.mark.slow
def test_tenants_and_the_gateway_stand_beside_the_figures(demo):
    app = demo.open(run=RUN, tab="Tenants")
    tenants = table(app, "tenant.id").set_index("tenant.id")
    assert (tenants.index[0], tenants["Requests"].sum()) == ("archive", 1592)
    for wanted in ("Emulated", "gateway adds", "0 failed at the gateway"):
        assert wanted in text(app)


@pytest.mark.slow
def test_a_filter_gives_the_figures_of_the_command_that_share_shows(demo):
    app = demo.open(run=RUN, where="tenant.id=archive, tenant.id=shop")
    where = ["tenant.id=archive", "tenant.id=shop"]
    expected = taillens.diagnose(taillens.load(FOLDER / RUN, where=where))
    assert figures(app)["P99 TTFT"] == f"{expected.metrics.ttft_ms.p99:,.0f} ms"
    [command] = [each.value for each in app.code if each.value.startswith("taillens diagnose")]
    assert shlex.split(command)[-2:] == [f"--where={each}" for each in where]
    app.button(key="clear-where").click().run()
    assert "where" not in query(app)


def test_a_filter_without_a_value_is_named(demo):
    assert "The filter 'archive' needs a key and a value" in text(demo.open(run=RUN, where="archive"))


@pytest.mark.parametrize("value", ["shop", "Acme, Inc", 'a "b"', "a,b=c", "two\nlines"])
def test_any_tenant_s_name_survives_the_link(value):
    where = url.with_filter("route=/chat, tenant.id=old", "tenant.id", value)["where"]
    assert url.filters(where) == ["route=/chat", f"tenant.id={value}"]
