from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from taillens_data.recordings import FOLDER
from tests.app.browser import chromium, page_of
from tests.app.servers import Server
from tests.app.spans import export

TOKEN = "a-token-for-these-tests"


@pytest.fixture
def browser():
    with chromium() as opened:
        yield opened


def figure(page, label):
    return page.get_by_test_id("stMetric").filter(has_text=label).get_by_test_id("stMetricValue")


def upload(page, files):
    page.locator("input[type=file]").set_input_files(files)
    page.get_by_role("button", name="Import", exact=True).click()


def test_sign_in_upload_and_read_the_p99(browser, tmp_path):
    with Server(tmp_path / "data", token=TOKEN) as server, page_of(browser, server) as page:
        page.goto("/")
        page.get_by_label("token").fill(TOKEN)
        page.get_by_role("button", name="Sign in").click()
        expect(page.get_by_text("The store is empty")).to_be_visible()

        # Every name is full of Markdown and HTML, which must come out as it went in.
        markup = "![x](http://other.invalid/x) <img src=x> **b** :smile: www.other.invalid $x$"
        upload(page, [{"name": markup.replace("/", "|"), "mimeType": "text/plain", "buffer": b"\0\1\2"}])
        alert = page.get_by_test_id("stAlertContentError")
        expect(alert).to_contain_text("<img src=x> **b**")
        assert markup.replace("/", "|") in alert.inner_text().replace("\u2060", "")
        assert alert.locator("a, img, strong, .katex").count() == 0
        assert server.http.get(f"{server.url}/internal/runs").json() == []

        page.reload()
        upload(page, sorted((FOLDER / "mixed-8192").iterdir()))
        expect(figure(page, "P99 E2E")).to_have_text("2,822 ms")
        expect(figure(page, "P99 TTFT")).to_have_text("972 ms")
        expect(page.get_by_text("Added 1,182 requests and 926 samples")).to_be_visible()
        expect(page.get_by_text("high-water mark 113.6 of 140.4 GiB")).to_be_attached()

        server.post(export([0], markup, more={"gen_ai.response.model": markup}))
        server.post(export([1], "other"))
        page.goto("/?" + urlencode({"run": "live", "replica": markup, "slo": "e2e=1500ms"}))
        expect(figure(page, "P99 E2E")).to_have_text("1,000 ms")
        expect(page.get_by_text("100% (1 of 1) met e2e=1500ms")).to_be_visible()
        assert page.get_by_test_id("stMain").locator("a[href*=invalid], img").count() == 0
