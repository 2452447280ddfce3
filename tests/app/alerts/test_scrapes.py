"""A live run that has only the plain simulator's scrapes."""

import pyarrow.compute as pc

from taillens_data.joins.arrays import with_column
from taillens_data.tables import Rows
from tests.app.alerts.test_evaluator import BEGIN_NS, Live
from tests.diagnosis.plain.scrapes import to_rows, to_text
from tests.diagnosis.scrapes.engines import START_NS, chats


def test_a_slow_pod_is_told_with_its_cause(store, inbox):
    pods = (
        to_text(chats(n, 2, 300, slower=2 if n == 1 else 1), every_s=15, pod=f"pod-{n}") for n in range(3)
    )
    samples = to_rows("".join(pods)).samples
    samples = with_column(samples, "time_ns", pc.add(samples["time_ns"], BEGIN_NS - START_NS))
    live = Live(store, inbox)
    for second in range(60, 301, 60):
        since_ns, until_ns = live.now_ns, BEGIN_NS + second * 10**9
        with store.live_commit("live") as commit:
            commit.add(
                Rows(
                    samples=samples.filter(
                        (pc.field("time_ns") > since_ns) & (pc.field("time_ns") <= until_ns)
                    )
                )
            )
        live.at(second)
        live.diagnose()
    [notice] = inbox.bodies
    assert (notice["rule"], notice["cause"]) == ("scraped_fault", "slow_steps")
    assert notice["labels"] == {"replica": "pod-1", "seen_in": "metrics"}
