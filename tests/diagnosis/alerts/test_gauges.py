import pyarrow as pa

from taillens_data.joins.arrays import with_column
from taillens_data.tables import Signal
from taillens_diagnosis.alerts.gauges import Gauges
from tests.diagnosis.alerts.flow import gauge
from tests.diagnosis.simulated import START_NS


def test_an_engine_that_has_a_probe_and_is_scraped_completes_each_request_once():
    probed = pa.concat_tables(
        [gauge(Signal.RUNNING, 0, 61, 1), gauge(Signal.COMPLETED, 0, 61, lambda s: 10 * s)]
    )
    scraped = with_column(probed, "series", pa.repeat("engine=0", len(probed)))
    window = START_NS - 1, START_NS + 61 * 10**9
    assert Gauges(pa.concat_tables([probed, scraped])).completed(*window) == 600
