import json
import time
from dataclasses import replace
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import pytest

import taillens
from taillens.base.times import parse_time_ns, timestamp
from taillens.render.charts.style import CAUSE_COLORS
from taillens_data.recordings import DESCRIPTIONS, FOLDER
from taillens_data.runs import run_named
from taillens_data.tables import Rows
from taillens_data.window import Window
from taillens_diagnosis.core.words import duration
from taillens_diagnosis.ledger.causes import NAMES
from tests.app.dashboard.pages import EVERY_PAGE, Site, button, chart, figures, query, sent_bytes, text
from tests.data.rows import EPOCH, SECOND, request, rows, sample
from tests.diagnosis.simulated import chats, documents, served, together

THIN_RUNS = {
    "one request": rows([request(1, ttft_ns=SECOND // 10, prompt_tokens=9, output_tokens=5)]),
    "a client without start times": rows([request(n, at=None, boundary="client") for n in range(3)]),
    "only failures": rows([request(1, outcome="failed")]),
    "only samples": rows(samples=[sample(0.1, at=0), sample(0.4, at=1)]),
}


def test_the_demo_opens_on_the_mixed_recording_and_names_it_in_the_link(demo):
    app = demo.open()
    assert (app.selectbox(key="url-run").options, query(app)) == (list(DESCRIPTIONS), {"run": "mixed-8192"})
    assert (figures(app)["P99 TPOT"], figures(app).get("Errors")) == ("39.2 ms", None)
    assert text(app).count("Failures are not visible") == 1
    assert "84.5% within 200 ms" in text(app)
    assert "GPU memory: peak 113.6 of 140.4 GiB" in json.dumps(chart(app, "timeline"))
    [tail, _] = chart(app, "causes")["data"]
    assert tail["y"][0] == "others' long requests"
    assert dict(zip(tail["y"], tail["marker"]["color"], strict=True)).items() <= {
        (NAMES[cause], color) for cause, color in CAUSE_COLORS.items()
    }
    assert sum(path.stat().st_size for path in FOLDER.rglob("*")) < 3_000_000


@pytest.mark.slow
def test_a_link_gives_the_figures_that_the_same_options_give_in_python(demo):
    first_ns = run_named(demo.store.runs(), "mixed-8192").first_ns
    window = {"since": timestamp(first_ns + 10 * SECOND), "until": timestamp(first_ns + 20 * SECOND)}
    app = demo.open(run="mixed-8192", metric="ttft", length="short", percentile=95, tz="+02:00", **window)
    trace = taillens.load(FOLDER / "mixed-8192", **window)
    expected = taillens.diagnose(trace, metric="ttft", length_class="short", percentile=95, slo="ttft=200ms")
    assert figures(app)["P99 TTFT"] == f"{expected.metrics.ttft_ms.p99:,.0f} ms"
    assert expected.finding.text.replace("03:04:", "05:04:").replace("UTC", "UTC+02:00") in text(app)
    assert app.text_input(key="url-since").value.startswith("2026-12-25 05:03:59")


@pytest.mark.slow
def test_controls_write_the_url_and_another_run_forgets_the_range(demo):
    app = demo.open("gpu", run="mixed-8192", tz="+02:00")
    app.text_input(key="url-since").input("2026-12-25 05:04").run()
    assert query(app)["since"] == "2026-12-25T03:04:00Z"
    app.text_input(key="url-until").input("05:04:20").run()
    assert query(app)["until"] == "2026-12-25T03:04:20Z"
    app.selectbox(key="url-run").select("kv-pressure").run()
    assert query(app) == {"run": "kv-pressure", "tz": "+02:00"}
    assert (figures(app)["KV cache"], figures(app)["Preemptions"]) == ("99.9%", "98")


@pytest.mark.slow
def test_inferred_and_recorded_evidence_look_different(demo):
    def held(run):
        traces = chart(demo.open("batches", run=run), "batch-timeline")["data"]
        [bars] = [trace for trace in traces if trace.get("name", "").startswith("held up")]
        return bars["name"].rpartition(" ")[2], "pattern" in bars["marker"]

    assert (held("mixed-8192"), held("cpu-static-batches")) == (("(inferred)", True), ("(recorded)", False))


@pytest.mark.slow
def test_a_request_is_found_by_its_id_even_outside_the_range(demo):
    last_ns = run_named(demo.store.runs(), "cpu-static-batches").last_ns
    app = demo.open(
        "request", run="cpu-static-batches", request="document-0", since=timestamp(last_ns - SECOND)
    )
    assert "It delayed" in text(app)
    assert len(chart(app, "gaps")["data"]) == 1
    assert "has the id 'nobody'" in text(demo.open("request", run="cpu-static-batches", request="nobody"))


@pytest.mark.slow
def test_a_slider_s_prediction_is_that_of_whatif(demo):
    app = demo.open("whatif", run="mixed-8192")
    app.select_slider(key="url-set.max_num_batched_tokens").set_value("512").run()
    expected = taillens.whatif(FOLDER / "mixed-8192", {"max_num_batched_tokens": 512})
    assert query(app)["set.max_num_batched_tokens"] == "512"
    assert figures(app)["P99 TTFT"] == f"{expected.predicted.ttft_ms.p99:,.0f} ms"
    assert "TTFT would rise" in text(app)
    assert "SLO 200 ms" in json.dumps(chart(app, "trade-off"))


@pytest.mark.slow
def test_a_deploy_is_marked_and_gives_a_before_and_after(site):
    deployed_ns = parse_time_ns("2020-01-01")
    start_s = (deployed_ns - EPOCH) / SECOND - 30
    slower = [request(n, start_s + n / 10, (1 + n % 7 / 10) * (1 if n < 300 else 3)) for n in range(600)]
    site.store.import_rows(rows(slower), "run")
    site.store.mark("run", "v2", deployed_ns)
    assert "⚑ v2" in [each["text"] for each in chart(site.open(), "timeline")["layout"]["annotations"]]
    deploy = site.open("compare", against="deploy", effect="15%", since="2021-01-01")
    assert "Regression" in text(deploy)
    assert "url-since" not in [each.key for each in deploy.text_input]
    assert "Regression" in text(site.open("compare", against="before", since=timestamp(deployed_ns)))
    assert "Nothing came before" in text(site.open("compare", against="before"))


@pytest.mark.parametrize("run", THIN_RUNS)
@pytest.mark.slow
def test_every_page_has_something_to_say_of_a_thin_run(site, run):
    site.store.import_rows(THIN_RUNS[run], run)
    for page in EVERY_PAGE:
        assert site.open(page, request="1", base=run).main.children


def test_what_a_source_does_not_record_is_not_zero(site):
    site.store.import_rows(rows([request(1, at=None, boundary="client")]), "client")
    assert figures(site.open()) == {"P99 E2E": "1,000 ms"}


def test_samples_alone_are_drawn_and_a_source_that_is_down_is_named(site):
    site.store.import_rows(THIN_RUNS["only samples"], "scrapes")
    site.services.monitor.report_source("target", "It cannot be reached")
    app = site.open()
    assert "they could miss one" in text(app)
    assert "It cannot be reached" in app.warning[0].value
    assert "KV cache: peak 40.0%" in json.dumps(chart(app, "timeline"))


def test_the_probe_s_drops_are_shown(site):
    drops = [sample(count, at, name="probe_dropped_total") for at, count in ((0, 0), (1, 37))]
    site.store.import_rows(rows([request(1)], samples=drops), "run")
    assert any("37" in caption.value and "probe" in caption.value for caption in site.open().caption)
    assert "Probe drops" in json.dumps(chart(site.open("gpu"), "engine"))


@pytest.mark.parametrize(
    ("page", "name", "value"),
    [
        *(
            ("overview", name, "nonsense")
            for name in ("run", "since", "slo", "metric", "percentile", "tz", "length")
        ),
        ("overview", "band", "nonsense"),
        ("request", "at", "9" * 30),
        ("compare", "base", "nonsense"),
        ("whatif", "set.max_num_seqs", "nonsense"),
        ("whatif", "current.policy", "nonsense"),
    ],
)
def test_a_mistake_in_a_link_is_a_sentence(demo, page, name, value):
    assert value in demo.open(page, **{name: value}).error[0].value


@pytest.mark.slow
def test_no_page_of_a_crowded_store_sends_two_megabytes(site, monkeypatch):
    """More devices and batches than a chart or a table shows, and long names, read as a large store is."""
    monkeypatch.setattr("taillens.query.dataset.LARGE_ROWS", 0)
    busy = served(
        together(chats(seconds=1200, rate=15), documents(np.arange(2, 1200, 4.0))), replica="r" * 200
    )
    start_s = (busy.requests["arrival_ns"][0].as_py() - EPOCH) / SECOND
    signals = (
        "gpu_memory_used_bytes",
        "gpu_memory_others_bytes",
        "gpu_allocator_peak_bytes",
        "gpu_utilization",
    )
    readings = [
        sample(gpu / 10 + at / 1e4, start_s + at, name=name, series=f"{gpu}" * 200)
        for name in signals
        for gpu in range(8)
        for at in range(0, 1200, 5)
    ]
    site.store.import_rows(
        Rows.concat([busy, replace(rows(), samples=rows(samples=readings).samples)]), "run"
    )
    apps = {page: site.open(page) for page in EVERY_PAGE}
    assert "300 times" in text(apps["batches"])
    assert apps["request"].dataframe[0].value["Request"].str.startswith("rrr").all()
    sizes = {page: sent_bytes(app) for page, app in apps.items()}
    assert 50_000 < max(sizes.values()) < 2_000_000, sizes


def test_an_empty_store_leads_to_the_data_page(site):
    assert "The store is empty" in text(site.open("batches"))


def test_an_ambiguous_unit_is_asked_about_before_anything_is_stored(site):
    app = site.open("data")
    app.file_uploader[0].upload("log.csv", b"request_id,latency\na,2\nb,2\n").run()
    button(app, "Import").click().run()
    [options] = [box for box in app.selectbox if "in what unit" in box.label]
    assert (options.value, button(app, "Import").disabled, site.store.runs()) == (None, True, [])
    options.select("s").run()
    assert figures(button(app, "Import").click().run())["P99 E2E"] == "2,000 ms"


def test_columns_are_mapped_from_a_list_and_skipped_rows_are_explained(site):
    app = site.open("data")
    app.file_uploader[0].upload("log.csv", b"who,spent_ms,other_ms\na,20,1\nb,20,1\nc,20,1,1,1\n").run()
    assert app.selectbox(key="column-e2e").options == ["who", "spent_ms", "other_ms"]
    app.selectbox(key="column-e2e").select("spent_ms").run()
    button(app, "Import").click().run()
    assert figures(app)["P99 E2E"] == "20.0 ms"
    assert app.dataframe[0].value.loc[0, ["Requests", "Skipped"]].tolist() == [2, 1]
    assert "more cells than the header" in text(app)


@pytest.mark.slow
def test_a_paused_view_holds_on_every_page_and_in_its_link(site):
    start_s = (time.time_ns() - EPOCH) / SECOND - 60

    def send(number, at, seconds):
        with site.store.live_commit("live") as commit:
            commit.add(rows([request(number, start_s + at, seconds)]))

    send(1, 0, 1)
    send(2, 10, 1)
    app = site.open(since="15m")
    shared = dict(parse_qsl(urlsplit(app.sidebar.code[0].value).query))
    paused = query(button(app, "Live").click().run())
    assert paused["paused"] in app.get("page_link")[0].proto.query_string
    send(3, 5, 9)  # a slow request reports late, from inside the range
    other_server = Site(site.store)
    for link in (paused, shared):
        assert figures(other_server.open(**link))["P99 E2E"] == "1,000 ms"
    assert len(other_server.open("request", **paused).dataframe[0].value) == 2
    assert query(button(app, "Paused").click().run()) == {"run": "live", "since": "15m"}
    assert figures(other_server.open(paused=1))["P99 E2E"] == "8,840 ms"


@pytest.mark.parametrize(
    "typed", ["cmpl-f4201b98e5ea1143", "F4201B98E5EA1143", '"{trace}"', "00-{trace}-{span}-01"]
)
def test_a_request_is_found_by_its_id_as_people_paste_it(demo, typed):
    requests = demo.store.read("mixed-8192", Window()).requests.to_pylist()
    [row] = [each for each in requests if each["request_id"] == "cmpl-f4201b98e5ea1143-0"]
    app = demo.open("request", request=typed.format(trace=row["trace_id"].upper(), span=row["span_id"]))
    assert "cmpl-f4201b98e5ea1143-0 arrived" in text(app)
    [outside] = [trace for trace in chart(app, "waterfall")["data"] if trace.get("name") == "overhead"]
    phases = chart(app, "phases")["data"][0]
    own_row = [ms for ms, y in zip(outside["x"], outside["y"], strict=True) if y == min(outside["y"])]
    assert sum(own_row) == pytest.approx(phases["x"][phases["y"].index("overhead")], abs=0.01)


def test_an_id_of_another_run_is_pointed_to(demo):
    app = demo.open("request", run="healthy-a", request="cmpl-f4201b98e5ea1143")
    assert app.dataframe[0].value.to_numpy().tolist() == [["Open", "mixed-8192", "cmpl-f4201b98e5ea1143-0"]]


@pytest.mark.slow
def test_a_delay_by_a_prompt_that_was_already_done_is_called_a_backlog(demo):
    def said(name):
        return text(demo.open("request", run="mixed-8192", request=name))

    arrivals = taillens.load(FOLDER / "mixed-8192").rows.requests.to_pydict()
    arrival_ns = dict(zip(arrivals["request_id"], arrivals["arrival_ns"], strict=True))
    batch = taillens.diagnose(FOLDER / "mixed-8192").mixed_batches[0]
    latest = max(batch.short, key=arrival_ns.get)
    assert f"{duration((arrival_ns[latest] - batch.end_ns) / 1e6)} before it arrived" in said(latest)
    assert "backlog" not in said("cmpl-f4201b98e5ea1143-0")


def test_a_p99_over_its_bound_has_no_tick_although_the_target_is_met(site):
    site.store.import_rows(rows([request(n, n, 0.1 if n < 95 else 1) for n in range(100)]), "run")
    said = text(site.open(slo="e2e=200ms,target=90%"))
    assert ":gray[**95% within 200 ms" in said
    assert "✓ 95% in SLO" in said


def test_tables_and_messages_follow_the_zone(demo):
    table = demo.open(tab="Over time", tz="+02:00").dataframe[-1].value
    assert table["From (UTC+02:00)"][0] == "2026-12-25 05:03:49.000"
    assert "P50 E2E, ms" in table
    assert (
        demo.open("gpu", tab="Readings", tz="+02:00").dataframe[0].value.iloc[0, 0][:16] == "2026-12-25 05:03"
    )
    empty = demo.open(since="2020-01-01", until="2020-01-02", tz="+02:00")
    assert "from 2026-12-25 05:03:49 to 05:04:29 UTC+02:00" in text(empty)


def test_charts_of_time_send_no_number_for_a_time(demo):
    """Plotly would shift it to the browser's zone."""
    spec = chart(demo.open(tz="-08:00"), "timeline")
    start, end = spec["layout"]["xaxis"]["range"]
    assert start.startswith("2026-12-24T19:03:49")
    times = [x for trace in spec["data"] for x in trace["base" if trace["name"] == "incidents" else "x"]]
    assert sum(start <= x <= end for x in times) > 0.95 * len(times)
