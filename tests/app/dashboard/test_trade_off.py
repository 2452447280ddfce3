import pyarrow.compute as pc
import pytest

from taillens_data.tables import Rows
from tests.app.dashboard.pages import text
from tests.diagnosis.alerts.flow import flow


@pytest.mark.slow
def test_the_compare_page_shows_a_trade_off(site):
    """The candidate's first token comes four times as late, and its last one no later."""
    late = flow(100, 160, 0.25)
    late = late.set_column(late.schema.get_field_index("ttft_ns"), "ttft_ns", pc.multiply(late["ttft_ns"], 4))
    site.store.import_rows(Rows(flow(0, 60, 0.25)), "before")
    site.store.import_rows(Rows(late), "after")
    shown = text(site.open("compare", run="after", base="before"))
    assert "Trade-off" in shown.replace("\\", "")
    assert "Decide which latency matters more" in shown
