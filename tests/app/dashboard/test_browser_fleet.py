"""From a fleet's Overview to its bad replica, an incident, the tenant behind it, and the predicted fix."""

import re
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

import taillens
from taillens.base.times import parse_time_ns
from taillens_data.recordings import FOLDER
from tests.app.browser import drawn, page_of, parameters
from tests.app.dashboard.test_browser_layout import NARROWEST_PLOT, OVERPRINTED
from tests.app.servers import Server, wait_for

pytestmark = pytest.mark.slow

SLOW_REPLICA = "vllm/vllm-1"
DOCUMENTS = ("2026-12-21T08:17:30Z", "2026-12-21T08:18:30Z")  # as they were planted, in a run of 260 s
HEADER_PX, ROW_PX = 35, 30


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet") / "store"
    taillens.import_files(FOLDER / "emulated-fleet", run="emulated-fleet", data_dir=folder)
    with Server(folder, "--slo", "ttft=200ms,tpot=50ms") as running:
        yield running


def open_row(page, heading, text):
    """A table is a canvas, with its text in a hidden copy. A row's button is in the first column."""
    grid = page.get_by_role("heading", name=heading).locator(
        "xpath=following::*[@data-testid='stDataFrame'][1]"
    )
    grid.evaluate("grid => grid.scrollIntoView({block: 'center'})")
    rows = grid.locator("tbody tr")
    expect(rows.filter(has_text=text)).to_have_count(1)
    row = [text in each for each in rows.all_text_contents()].index(True)
    box, before = grid.bounding_box(), page.url
    page.mouse.move(box["x"] + 40, box["y"] + HEADER_PX + ROW_PX * (row + 0.5), steps=3)
    page.mouse.down()
    page.mouse.up()
    page.wait_for_url(lambda url: url != before)


def link(page, name):
    return page.get_by_test_id("stMain").get_by_role("link", name=name)


def test_the_path_from_a_fleet_to_a_fix(browser, server):
    with page_of(browser, server, "America/Los_Angeles", 1366, 768) as page:
        page.goto("/?tz=Europe/Paris")
        drawn(page, re.compile(rf"{SLOW_REPLICA}.* from 09:17:2\d to .* UTC\+01:00"))
        drawn(page, "Over time")
        split = page.locator(".st-key-phases .point").last.bounding_box()
        assert split["y"] + split["height"] < 650  # what a browser's own bars leave of 768

        link(page, "2 replicas").click()
        drawn(page, f"{SLOW_REPLICA} is worst")
        cell = page.locator(".st-key-fleet-heat-map .point").nth(28)  # of the first row, while it was slow
        cell.hover(force=True)
        expect(page.locator(".hovertext")).to_contain_text("from 12-21 09:18:00")
        cell.click(force=True)
        drawn(page, "n = 796 at the server")
        assert (urlsplit(page.url).path, parameters(page)["replica"]) == ("/", SLOW_REPLICA)

        replica = page.url
        open_row(page, "Incidents, worst first", "tenant.id=archive")
        drawn(page, "Reset")
        since, until = (parse_time_ns(parameters(page)[end]) for end in ("since", "until"))
        assert since < parse_time_ns(DOCUMENTS[0]) < parse_time_ns(DOCUMENTS[1]) < until < since + 185e9
        drawn(page, "times as long as usual")  # the slow steps at that time are not taken for overload
        assert page.get_by_test_id("stMain").evaluate("main => main.scrollTop") == 0

        incident = page.url
        open_row(page, "Who uses the engine", "archive")
        drawn(page, "tenant.id=archive")
        assert parameters(page)["where"] == "tenant.id=archive"
        page.go_back()
        drawn(page, "Who uses the engine")
        assert page.url == incident != replica

        link(page, "Try a fix").click()
        drawn(page, "would go from")
        assert (urlsplit(page.url).path, parameters(page)["set.slow_steps"]) == ("/whatif", "false")
        assert parameters(page)["replica"] == SLOW_REPLICA


def test_the_fleet_page_can_be_read_on_a_phone(browser, server):
    with page_of(browser, server, "Asia/Tokyo", 390, 844) as page:
        page.goto("/fleet")
        drawn(page, "Incidents, worst first")
        wait_for(lambda: page.evaluate(NARROWEST_PLOT) > 240 and page.evaluate(OVERPRINTED) == [])
        assert page.get_by_test_id("stMain").evaluate("main => main.scrollWidth") <= 390
        page.get_by_role("combobox", name="Diagnose a replica").click()
        page.get_by_role("option", name="vllm/vllm-0").click()
        drawn(page, "n = 796 at the server")
        assert parameters(page)["replica"] == "vllm/vllm-0"
