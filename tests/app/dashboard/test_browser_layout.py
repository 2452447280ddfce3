"""What only a browser shows: where things are drawn, the history, the clipboard and timers."""

import json
import re
import shlex
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

import taillens
from taillens_data.recordings import FOLDER
from tests.app.browser import drawn, page_of, parameters, upload, visit
from tests.app.servers import TAILLENS, Server, wait_for
from tests.app.spans import export

pytestmark = pytest.mark.slow

# For each plot that has lines: the share of its width that they cover.
LINES = """() => [...document.querySelectorAll('.cartesianlayer > .subplot')].flatMap(subplot => {
    const name = subplot.classList[1], chart = subplot.closest('.js-plotly-plot');
    const own = chart._fullData.filter(trace => trace.xaxis + trace.yaxis === name);
    if (!own.some(trace => trace.type === 'scatter')) return [];
    const plot = chart.querySelector(`.nsewdrag[data-subplot=${name}]`).getBoundingClientRect();
    const lines = [...subplot.querySelectorAll('.js-line')].map(line => line.getBoundingClientRect());
    const left = Math.max(plot.left, Math.min(...lines.map(line => line.left)));
    const right = Math.min(plot.right, Math.max(...lines.map(line => line.right)));
    return [lines.length ? (right - left) / plot.width : 0];
})"""
NARROWEST_PLOT = """() => Math.min(
    ...[...document.querySelectorAll('.js-plotly-plot')].map(chart => chart._fullLayout.xaxis._length))"""
OVERPRINTED = """() => [...document.querySelectorAll('.js-plotly-plot')].flatMap(chart => {
    const labels = [...chart.querySelectorAll('.annotation-text, .bartext, .legendtext, [class$=tick] text')]
        .map(label => [label.textContent, label.getBoundingClientRect()]);
    const shared = (a, b, low, high) => Math.min(a[high], b[high]) - Math.max(a[low], b[low]);
    return labels.flatMap(([text, a], k) => labels.slice(k + 1)
        .filter(([, b]) => shared(a, b, 'left', 'right') > 2 && shared(a, b, 'top', 'bottom') > 5)
        .map(([other]) => [text, other]));
})"""
FINDING = "The slowest 1% of requests"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layout") / "a store"
    for name in ("healthy-a", "mixed-8192"):
        taillens.import_files(FOLDER / name, run=name, data_dir=folder)
    with Server(folder, "--slo", "ttft=200ms") as running:
        yield running


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    subprocess.run([*TAILLENS, "diagnose", FOLDER / "mixed-8192", "--html", path], check=True)
    return path.as_uri()


def lines_fill_their_plots(page, plots):
    wait_for(lambda: len(page.evaluate(LINES)) >= plots)
    assert min(page.evaluate(LINES)) > 0.85


@pytest.mark.parametrize(("zone", "tz"), [("Asia/Tokyo", "UTC"), ("America/Los_Angeles", "Europe/Paris")])
def test_lines_lie_inside_their_plots_in_any_zone(browser, server, report, zone, tz):
    with page_of(browser, server, zone, 1366, 768) as page:
        page.goto(f"/?tz={tz}&tab=Over+time")
        drawn(page, "Over time")
        lines_fill_their_plots(page, 6)
        split = page.locator(".st-key-phases .point").last.bounding_box()
        assert split["y"] + split["height"] < 650  # what a browser's own bars leave of 768
        visit(page, f"/gpu?run=mixed-8192&tz={tz}")
        drawn(page, "Peaks and definitions")
        lines_fill_their_plots(page, 7)
        page.goto(report)
        for title in ("Latency and load over time", "GPU and memory"):
            page.get_by_role("heading", name=title).click()
        lines_fill_their_plots(page, 13)


def test_charts_can_be_read_on_a_phone(browser, server, report):
    def readable():
        page.wait_for_function(f"({NARROWEST_PLOT})() > 120")
        assert page.evaluate(OVERPRINTED) == []

    pages = {
        "/batches?": "held the engine",
        "/request?request=cmpl-f4201b98e5ea1143-0": "Who delayed it",
        "/gpu?": "Peaks and definitions",
        "/whatif?set.max_num_batched_tokens=512": "Capacity, with",
        "/compare?base=healthy-a": "Regression",
    }
    with page_of(browser, server, "America/Sao_Paulo", 390, 844) as page:
        page.goto("/?tab=Over+time")
        page.wait_for_function("document.querySelector('.st-key-over-time')?.offsetHeight > 700")
        drawn(page, FINDING)
        readable()
        drags = "[...document.querySelectorAll('.js-plotly-plot')].map(chart => chart._fullLayout.dragmode)"
        assert set(page.evaluate(drags)) == {False}  # so that a swipe scrolls
        page.get_by_test_id("stExpandSidebarButton").click()
        page.get_by_test_id("stSidebar").get_by_role("link", name="Data").click()
        drawn(page, "Import files")
        expect(page.get_by_test_id("stExpandSidebarButton")).to_be_visible()
        for path, text in pages.items():
            visit(page, f"{path}&run=mixed-8192")
            drawn(page, text)
            readable()
            assert page.get_by_test_id("stMain").evaluate("main => main.scrollWidth") <= 390
        page.goto(report)
        readable()
        assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_a_request_opens_at_its_top_and_back_returns_to_its_batch(browser, server):
    with page_of(browser, server, height=600) as page:
        page.goto("/batches?run=mixed-8192")
        drawn(page, "1 of ")
        page.get_by_role("button", name="Next").click()
        drawn(page, "2 of ")
        batch, main = page.url, page.get_by_test_id("stMain")
        bar = page.locator(".st-key-batch-timeline .subplot.xy .trace.bars").last.locator(".point").last
        bar.scroll_into_view_if_needed()
        bar.hover(force=True)
        expect(page.locator(".hovertext")).to_contain_text("tokens in")
        assert main.evaluate("main => main.scrollTop") > 100
        bar.click(force=True)
        drawn(page, "This request waited")
        assert main.evaluate("main => main.scrollTop") == 0
        request = page.url

        page.go_back()
        drawn(page, "2 of ")
        assert page.url == batch
        page.go_forward()
        drawn(page, "This request waited")
        assert page.url == request


def test_share_s_link_and_command_are_copied_and_the_command_gives_the_figures(browser, server):
    with page_of(browser, server) as page:
        page.context.grant_permissions(["clipboard-read"])
        page.goto("/?run=mixed-8192&metric=TTFT&percentile=95%25")
        drawn(page, "Over time")
        page.get_by_role("button", name="Share").click()
        copied = []
        for place in (0, 1):
            button = page.get_by_test_id("stPopoverBody").get_by_label("Copy to clipboard").nth(place)
            button.click()
            expect(button).to_have_text("Copied")
            copied.append(page.evaluate("navigator.clipboard.readText()"))
    link, command = copied
    assert link.startswith(f"{server.url}/?run=mixed-8192")
    done = subprocess.run([*TAILLENS, *shlex.split(command)[1:], "--json"], capture_output=True, check=True)
    tail = json.loads(done.stdout)["tail"]
    assert (tail["metric"], tail["percentile"], round(tail["value_ms"])) == ("ttft", 95, 544)


def test_the_first_import_opens_its_run_on_a_busy_machine(browser, tmp_path):
    """Each round clicks Import at another point of the empty page's timer."""
    files = sorted((FOLDER / "kv-pressure").iterdir())
    with Server(tmp_path / "data") as server, page_of(browser, server) as page:
        errors = []
        page.on("console", lambda message: errors.append(message.text) if "delta" in message.text else None)
        page.goto("/data")
        drawn(page, "The store is empty")
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as load:
            try:
                for round_ in range(4):
                    page.wait_for_timeout(500 * round_)
                    upload(page, files)
                    drawn(page, "over time")
                    assert (urlsplit(page.url).path, errors) == ("/", [])
                    delete = [
                        "runs",
                        "delete",
                        parameters(page)["run"],
                        "--yes",
                        "--data-dir",
                        server.data_dir,
                    ]
                    subprocess.run([*TAILLENS, *delete], check=True)
                    visit(page, "/data")
                    drawn(page, "The store is empty")
            finally:
                load.kill()
        server.post(export([0]))
        drawn(page, re.compile("The P99 rests on 1 request"))
