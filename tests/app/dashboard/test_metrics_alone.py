import numpy as np
import pytest

from taillens_data.store import Store
from tests.app.dashboard.pages import EVERY_PAGE, Site, figures, text
from tests.diagnosis.plain.scrapes import to_rows
from tests.diagnosis.scrapes.engines import FLEETS, fleet_text


@pytest.fixture(scope="module")
def scraped(tmp_path_factory):
    with Store(tmp_path_factory.mktemp("scraped")) as store:
        store.import_rows(to_rows(fleet_text("slow_steps")), "pods", "pods")
        yield Site(store)


@pytest.mark.slow
def test_the_overview_gives_the_finding_with_bounds(scraped):
    app = scraped.open(run="pods")
    assert "Slow steps: on replica pod-1" in text(app)
    e2e = [r.finish - r.request.arrival for each in FLEETS["slow_steps"]() for r in each.run().results]
    assert (5000 < np.percentile(e2e, 99) < 10_000, figures(app)["P99 E2E"]) == (True, "5–10 s")


@pytest.mark.slow
@pytest.mark.parametrize("page", EVERY_PAGE)
def test_every_page_works_or_says_what_it_lacks(scraped, page):
    app = scraped.open(page, run="pods")
    expected = dict.fromkeys(["batches", "request"], "only the engine's metrics")
    expected |= dict.fromkeys(["whatif", "capacity"], "requests are synthetic")
    assert not app.error
    assert (expected | {"fleet": "only pod-1 has a fault"}).get(page, "") in text(app)
