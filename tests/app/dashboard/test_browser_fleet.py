"""From a fleet's Overview to its bad replica, an incident, the tenant behind it, and the predicted fix."""

import re
from datetime import datetime
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

import taillens
from taillens_data.recordings import FOLDER
from tests.app.browser import drawn, page_of, parameters
from tests.app.dashboard.test_browser_layout import NARROWEST_PLOT, OVERPRINTED
from tests.app.servers import Server, wait_for

pytestmark = pytest.mark.slow

SLOW_REPLICA = "vllm/vllm-1"
# As they were planted, in the time of Tokyo: the cause and where, its start and end, and its fix.
PLANTED = {
    "slow steps": (f"Slow steps on replica {SLOW_REPLICA}", "17:17:20", "17:18:40", "throttling"),
    "others' long requests": ("on every replica.* tenant.id=archive", "17:17:30", "17:18:30", "long prompts"),
}
HEADER_PX, ROW_PX = 35, 30


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet") / "store"
    taillens.import_files(FOLDER / "emulated-fleet", run="emulated-fleet", data_dir=folder)
    with Server(folder, "--slo", "ttft=200ms,tpot=50ms") as running:
        yield running


def open_row(page, name, text):
    """A table is a canvas, with its text in a hidden copy. A row's button is in the first column."""
    grid = page.get_by_role("region", name=name, exact=True)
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
        drawn(page, re.compile(rf"{SLOW_REPLICA}.* from 09:17:(19|2\d) to .* UTC\+01:00"))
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
        page.get_by_role("tab", name="Tenants").click()
        open_row(page, "tenants", "archive")
        drawn(page, "The filter does not apply to the engine's gauges")
        assert parameters(page)["where"] == "tenant.id=archive"
        page.go_back()
        drawn(page, "n = 796 at the server")
        assert page.url.startswith(replica)

        link(page, "Try this fix").click()
        drawn(page, "would go from")
        assert (urlsplit(page.url).path, parameters(page)["set.slow_steps"]) == ("/whatif", "false")
        assert parameters(page)["replica"] == SLOW_REPLICA


def test_each_incident_opens_as_it_was_planted_and_in_the_browser_s_zone(browser, server):
    with page_of(browser, server, "Asia/Tokyo", 1366, 768) as page:
        page.goto("/")
        drawn(page, "P99 TTFT over time")  # the finding's latency
        for rank, (cause, (sentence, *planted, fix)) in enumerate(PLANTED.items(), start=1):
            open_row(page, "incidents", cause)
            drawn(page, f"Incident {rank} of {len(PLANTED)}")
            assert page.get_by_test_id("stMain").evaluate("main => main.scrollTop") == 0
            said = page.locator("h4").inner_text().replace("\u2060", "")
            assert re.search(sentence, said)
            found = re.search(r"from (\S+) to (\S+) UTC\+09:00", said).groups()
            for times in zip(found, planted, strict=True):
                at, truth = (datetime.fromisoformat(f"2026-12-21T{each}+09:00") for each in times)
                assert abs((at - truth).total_seconds()) <= 10  # the last long prompt came before the end
            expect(page.get_by_text("Best fix:").locator("..")).to_contain_text(fix)
        page.reload()
        drawn(page, "Who caused it")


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
