import time

import pytest

from taillens.dashboard.context import Context
from taillens.dashboard.url import View
from taillens_data.tables import Rows
from tests.app.dashboard.pages import Site
from tests.data.upkeep import add_live
from tests.diagnosis.simulated import requests_table


def test_it_shows_the_latest_background_round_unless_that_is_far_behind(store, streamed, monkeypatch):
    requests = requests_table(3, arrival_ns=time.time_ns() - 10**11, e2e_ns=10**9)
    site = Site(store)
    monitor = site.services.monitor
    add_live(store, Rows(requests[:2]))
    monitor.diagnosed_ns = store.runs()[0].updated_ns
    add_live(store, Rows(requests))

    def shown(**changes):
        context = Context(site.services, type(site.cache)(), View(run="live"), store.runs())
        return context.diagnose(**changes).diagnosis.requests.completed

    assert shown() == 2
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("taillens.query.dataset.LARGE_ROWS", 100)
        assert shown() == 3
    monkeypatch.setattr(monitor, "backlog_s", lambda: 600)
    assert shown() == 3
