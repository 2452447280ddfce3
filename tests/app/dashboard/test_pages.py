"""The pages in Streamlit's own test runner, for the states that need no browser."""

import pytest
from streamlit.testing.v1 import AppTest

from taillens.config import load_config
from taillens.server.demo import load_recordings
from taillens.server.monitoring import Monitor
from taillens.server.services import Services, Urls
from taillens_data.recordings import DESCRIPTIONS, FOLDER
from tests.data.rows import request, rows, sample


def script(services):
    from taillens.dashboard.app import show

    show(services)


@pytest.fixture
def services(store):
    urls = Urls(*["http://127.0.0.1:1"] * 3)
    return Services(load_config(None, {"slo": "ttft=200ms"}), store, Monitor(), urls, needs_token=False)


def opened(services, **query):
    app = AppTest.from_function(script, args=[services], default_timeout=120)
    app.query_params.update(query)
    assert not app.run().exception
    return app


def figures(app):
    return {metric.label: metric.value for metric in app.metric}


def test_the_demo_opens_on_the_mixed_recording(services):
    load_recordings(services.store)
    app = opened(services)
    assert app.selectbox(key="run").options == list(DESCRIPTIONS)
    assert (figures(app)["P99 TPOT (server)"], figures(app)["Errors"]) == ("39.2 ms", "0")
    assert sum(path.stat().st_size for path in FOLDER.rglob("*")) < 3_000_000


def test_what_a_source_does_not_record_is_not_zero(services):
    services.store.import_rows(rows([request(1, at=None, boundary="client")]), "client")
    shown = figures(opened(services))
    assert (shown["P99 E2E (client)"], shown["P99 TTFT (client)"]) == ("1,000 ms", "unknown")
    assert (shown["Throughput"], shown["Errors"]) == ("unknown", "not visible")


def test_samples_without_requests_are_still_drawn_and_a_source_that_is_down_is_named(services):
    services.store.import_rows(rows(samples=[sample(0.1, at=0), sample(0.4, at=1)]), "scrapes")
    services.monitor.report_source("target", "It cannot be reached")
    app = opened(services)
    assert "no requests" in app.info[0].value
    assert "It cannot be reached" in app.warning[0].value
    assert "high-water mark 40.0%" in app.get("plotly_chart")[0].proto.spec


@pytest.mark.parametrize("query", [{"slo": "fast"}, {"since": "noon"}])
def test_a_mistake_in_a_control_is_a_sentence(services, query):
    services.store.import_rows(rows([request(1)]), "run")
    assert next(iter(query.values())) in opened(services, **query).error[0].value


def test_an_ambiguous_unit_is_asked_about_before_anything_is_stored(services):
    app = opened(services)
    app.file_uploader[0].upload("log.csv", b"request_id,latency\na,2\nb,2\n").run()
    app.button[0].click().run()
    [question] = [box for box in app.selectbox if "latency" in box.label]
    assert (question.value, app.button[0].disabled, services.store.runs()) == (None, True, [])
    question.select("s").run()
    assert "2,000 ms" in figures(app.button[0].click().run()).values()
