"""A live run that has only the plain simulator's scrapes."""

import json

import pyarrow.compute as pc
import pytest

from taillens_data.joins.arrays import with_column
from taillens_data.tables import Rows
from tests.app.alerts.test_evaluator import BEGIN_NS, Live
from tests.diagnosis.plain.inputs import Slowdown
from tests.diagnosis.plain.scrapes import to_rows, to_text
from tests.diagnosis.scrapes.engines import START_NS, chats, with_more


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_new_cause_is_told_though_another_causes_incident_is_open(taillens, tmp_path):
    slowed = chats(0, 2, 660).with_engine(slowdowns=(Slowdown(330_000, 660_000, 2.5),))
    flooded = with_more(chats(1, 2, 660), range(480_000, 600_000, 45))
    pods = (to_text(each, every_s=15, pod=f"pod-{n}") for n, each in enumerate((slowed, flooded)))
    (tmp_path / "metrics.prom").write_text("".join(pods))
    replayed = json.loads(taillens("alerts", "replay", tmp_path / "metrics.prom", "--json").out)
    opened = [each for each in replayed["notifications"] if not each["resolved_ns"]]
    assert [each["explanation"]["cause"] for each in opened] == ["slow_steps", "imbalance"]
