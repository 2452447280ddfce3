"""One server and one page serve all these tests. Each brings its own run."""

import json
import re
import time
from urllib.parse import urlencode, urlsplit

import pytest
from playwright.sync_api import expect

import taillens
from taillens.alerts.service import open_alerts
from taillens.base.times import parse_time_ns
from taillens.query.access import open_store
from taillens_data.recordings import FOLDER
from tests.app.alerts.receivers import listening
from tests.app.alerts.test_alertmanager import spans
from tests.app.browser import drawn, page_of, parameters, upload, visit
from tests.app.servers import Server, wait_for
from tests.app.spans import export

TOKEN = "a-token-for-these-tests"
# It has only two spaces, because an id of more words is stored as a pseudonym.
MARKUP = "![x](http://other.invalid/x)<img src=x>**b**:smile:(www.other.invalid)$x$<a href='/invalid'>a</a>"

pytestmark = pytest.mark.slow


SETTINGS = """
[alerts]
interval_s = 0.5
defaults = false
rules = [{{name = "regression", for_s = 0, by = ["replica"]}}]
receivers = [{{kind = "webhook", url = "{url}"}}]
"""


@pytest.fixture(scope="module")
def inbox():
    with listening() as opened:
        yield opened


@pytest.fixture(scope="module")
def server(tmp_path_factory, inbox):
    config = tmp_path_factory.mktemp("browser") / "taillens.toml"
    config.write_text(SETTINGS.format(url=inbox.url))
    with Server(config.parent / "data", "--config", config, token=TOKEN) as running:
        yield running


@pytest.fixture(scope="module")
def page(browser, server):
    with page_of(browser, server) as opened:
        opened.goto("/")
        opened.get_by_label("token").fill(TOKEN)
        opened.get_by_role("button", name="Sign in").click()
        drawn(opened, "The store is empty")
        assert urlsplit(opened.url).path == "/data"
        yield opened


def figure(page, label):
    return page.get_by_test_id("stMetric").filter(has_text=label).get_by_test_id("stMetricValue")


def go_to(page, title, text):
    page.get_by_test_id("stSidebar").get_by_role("link", name=title).click()
    drawn(page, text)


def downloaded(page, label, path):
    with page.expect_download() as download:
        page.get_by_role("button", name=label).first.click()
    download.value.save_as(path)
    return path


def drag(page, chart, start, end):
    """From one share of the first plot's width to another."""
    plot = page.locator(f".st-key-{chart} .nsewdrag").first
    plot.scroll_into_view_if_needed()
    box = plot.bounding_box()
    page.mouse.move(box["x"] + start * box["width"], box["y"] + box["height"] / 2)
    page.mouse.down()
    page.mouse.move(box["x"] + end * box["width"], box["y"] + box["height"] / 2, steps=4)
    page.mouse.up()


def test_the_path_from_an_upload_to_a_fix(page, server, tmp_path):
    upload(page, sorted((FOLDER / "mixed-8192").iterdir()))
    drawn(page, re.compile("The slowest 1% of requests .* other requests' prompts"))
    expect(page.get_by_text("Added 1,182 requests and 1,046 samples")).to_be_visible()
    expect(figure(page, "P99 E2E")).to_have_text("2,822 ms")
    expect(figure(page, "P99 TTFT")).to_have_text("972 ms")

    page.get_by_role("link", name="See the worst batch").click()
    drawn(page, "held the engine for")
    expect(page.get_by_text("19,264-token prompt")).to_be_visible()

    # The last trace is the hatching on the short requests.
    victim = page.locator(".st-key-batch-timeline .subplot.xy .trace.bars").last.locator(".point").first
    victim.hover(force=True)
    expect(page.locator(".hovertext")).to_contain_text("tokens in")
    victim.click(force=True)
    drawn(page, re.compile("This request took .* Main cause: others' long requests"))
    expect(page.get_by_role("heading", name="Who delayed it")).to_be_visible()
    events = json.loads(downloaded(page, "Export for Perfetto", tmp_path / "t.json").read_text())[
        "traceEvents"
    ]
    assert parameters(page)["request"] in {event.get("args", {}).get("request_id") for event in events}

    go_to(page, "What if", "Nothing is changed yet")
    page.get_by_role("button", name="Send long prompts to a replica").click()
    drawn(page, "of the requests that stay would go from")
    assert float(figure(page, "P99 TTFT").inner_text().removesuffix(" ms")) < 200

    taillens.import_files(FOLDER / "healthy-a", run="healthy", data_dir=server.data_dir)
    go_to(page, "Compare", "Choose a base")
    page.get_by_role("combobox", name="Base").click()
    page.get_by_role("option", name="healthy").click()
    drawn(page, "Regression")
    expect(page.get_by_text(re.compile("Cause: others' long requests"))).to_be_visible()


def test_an_alert_s_link_opens_its_window_and_the_alert_can_be_silenced(page, server, inbox):
    visit(page, "/data")
    drawn(page, "Connect an engine")
    start_ns = time.time_ns() - 720 * 10**9
    server.post(spans(start_ns, 0, 480, times_slower=1))
    server.post(spans(start_ns, 480, 570, times_slower=3))
    [alert] = wait_for(lambda: inbox.bodies)
    expect(page.get_by_test_id("stSidebar").get_by_role("link", name="Alerts")).to_contain_text("1")
    page.goto(alert["link"])
    drawn(page, "over time")
    asked = parameters(page)
    window = {name: asked[name] for name in ("run", "since", "until", "replica")}
    expected = taillens.diagnose(taillens.load(data_dir=server.data_dir, **window), metric=asked["metric"])
    assert expected.requests.completed < 570 * 5
    expect(figure(page, "P99 E2E")).to_have_text(f"{expected.metrics.e2e_ms.p99:,.0f} ms")

    go_to(page, "Alerts", "1 alert firing")
    page.get_by_role("button", name="Silence for 1 h").click()
    drawn(page, "rule=regression, replica=engine")
    page.get_by_role("button", name="Send a trial notification").click()
    drawn(page, "webhook took the trial")
    assert len(inbox.bodies) == 2
    inbox.answers = [500]
    page.get_by_role("button", name="Send a trial notification").click()
    drawn(page, "webhook: It answered 500")  # the table says it too, in a hidden cell
    page.get_by_label("Comment").fill("half typed")
    with open_alerts(server.data_dir, write=True) as alerts:
        alerts.silence({"rule": "regression", "severity": "critical"}, 60, "from a terminal")
    drawn(page, "from a terminal")
    expect(page.get_by_label("Comment")).to_have_value("half typed")
    page.get_by_role("link", name="Diagnose this window").click()
    drawn(page, "over time")
    assert parameters(page) == asked


def test_a_drag_diagnoses_its_range_and_the_link_and_the_report_keep_it(page, server, tmp_path):
    taillens.import_files(FOLDER / "engine-stall", run="stall", data_dir=server.data_dir)
    visit(page, "/?run=stall&tz=%2B02:00")
    drawn(page, "while the engine stood still")
    whole = figure(page, "P99 E2E").inner_text()
    drag(page, "timeline", 0.05, 0.2)
    drawn(page, "Reset")

    window = {name: parameters(page)[name] for name in ("since", "until")}
    all_of_it = taillens.diagnose(FOLDER / "engine-stall").period
    for edge, share in zip(window.values(), (0.05, 0.2), strict=True):
        assert (parse_time_ns(edge) - all_of_it.start_ns) / 1e9 == pytest.approx(
            share * all_of_it.duration_s, abs=0.3
        )
    expected = taillens.diagnose(taillens.load(FOLDER / "engine-stall", **window))
    p99 = f"{expected.metrics.e2e_ms.p99:,.0f} ms"
    expect(figure(page, "P99 E2E")).to_have_text(p99)

    page.get_by_role("button", name="Share").click()
    link = page.get_by_test_id("stPopoverBody").get_by_text("?run=stall").inner_text()
    report = downloaded(page, "Report for a post-mortem", tmp_path / "report.html")
    page.go_back()
    expect(figure(page, "P99 E2E")).to_have_text(whole)
    page.goto(link)
    expect(figure(page, "P99 E2E")).to_have_text(p99)

    reader = page.context.new_page()
    reader.goto(report.as_uri())
    expect(reader.locator(".tiles")).to_contain_text(p99)
    expect(reader.locator("#timeline .point").first).to_be_attached()
    reader.close()


def test_a_run_is_renamed_pinned_and_deleted_only_when_confirmed(page, server, tmp_path):
    def stored():
        with open_store(server.data_dir) as store:
            return {run.name: run.pinned for run in store.runs()}

    def act(button, confirmation, typed=None):
        drawn(page, "Runs")
        page.get_by_role("button", name=button).click()
        dialog = page.get_by_role("dialog")
        if typed:
            dialog.get_by_role("textbox").first.fill(typed)
            dialog.get_by_role("textbox").first.press("Enter")
        dialog.get_by_role("button", name=confirmation).click()
        expect(dialog).to_have_count(0)

    (tmp_path / "log.csv").write_text("request_id,e2e_ms\n=1+1,20\n")
    taillens.import_files(tmp_path / "log.csv", run="client", data_dir=server.data_dir)
    visit(page, "/request?run=client")
    drawn(page, "one of the slowest")
    assert downloaded(page, "CSV", tmp_path / "slowest.csv").read_text().splitlines()[1] == '"\'=1+1",20.0'
    go_to(page, "Data", "Runs")
    act("Delete", "Cancel")
    act("Rename", "Rename it", "kept")
    act("Mark a deploy", "Mark it", "v7")
    drawn(page, "Marked 'v7' on 'kept'")
    markers = page.get_by_role("region", name="markers")
    markers.click(position={"x": 40, "y": 50}, delay=100)
    page.get_by_role("dialog").get_by_role("button", name="Remove it").click()
    drawn(page, "Removed 'v7' from 'kept'")

    page.get_by_role("button", name="Delete").click()
    expect(page.get_by_role("dialog")).to_contain_text("cannot be undone")
    with open_store(server.data_dir, write=True) as store:  # as from another tab
        store.pin_run("kept", True)
    page.get_by_role("button", name="Delete it").click()
    expect(page.get_by_role("dialog")).to_contain_text("unpin it first")
    page.get_by_role("button", name="Cancel").click()
    act("Unpin", "Unpin it")
    act("Pin", "Pin it")
    assert (stored()["kept"], parameters(page)["run"]) == (True, "kept")
    act("Unpin", "Unpin it")
    act("Delete", "Delete it")
    assert not stored().keys() & {"client", "kept"}


def test_one_request_gives_its_figures_and_says_how_little_they_rest_on(page):
    upload(page, [{"name": "one.pb", "mimeType": "application/octet-stream", "buffer": export([0])}])
    drawn(page, "The P99 rests on 1 request")
    expect(figure(page, "P99 E2E")).to_have_text("1,000 ms")
    expect(figure(page, "P99 TTFT")).to_have_text("100 ms")


def test_a_client_s_file_gives_its_figures_and_no_prediction(page):
    table = "e2e_ms,ttft_ms,prompt_tokens,output_tokens\n" + "750,50,200,36\n" * 30
    upload(page, [{"name": "client.csv", "mimeType": "text/csv", "buffer": table.encode()}])
    drawn(page, "Where the tail")
    expect(figure(page, "P99 TPOT")).to_have_text("20.0 ms")
    go_to(page, "What if", "no model of the engine to predict with")


def test_names_full_of_markup_stay_text_and_a_live_view_keeps_its_selection(page, server):
    def stays_text():
        assert (
            page.get_by_test_id("stMain").locator("a[href^=http], a[*|href$='/invalid'], img, .katex").count()
            == 0
        )

    upload(page, [{"name": MARKUP.replace("/", "|"), "mimeType": "text/plain", "buffer": b"\0\1\2"}])
    alert = page.get_by_test_id("stAlertContentError")
    expect(alert).to_contain_text("<img src=x>**b**")
    assert MARKUP.replace("/", "|") in alert.inner_text().replace("\u2060", "")
    stays_text()

    start_ns = time.time_ns() - 60 * 10**9
    named = {"gen_ai.response.model": MARKUP, "gen_ai.request.id": MARKUP, MARKUP: MARKUP}
    server.post(export([0], MARKUP, start_ns, named))
    server.post(export([1], "other", start_ns))
    server.http.post(f"{server.url}/markers", content="<a href='/invalid'>")
    view = {"run": "live", "replica": MARKUP, "slo": "e2e=1500ms"}
    visit(page, "/?" + urlencode(view))
    drawn(page, "1 of 1 met it")
    stays_text()
    server.post(export([2], MARKUP, start_ns, named))
    drawn(page, "1 of 2 met it")
    assert parameters(page) == view

    page.get_by_role("link", name="Open the slowest request").click()
    drawn(page, "This request took")
    assert MARKUP in page.get_by_test_id("stMain").inner_text().replace("\u2060", "")
    stays_text()
