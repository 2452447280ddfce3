"""Times a live view whose ledger the server has made, beside a bare DuckDB query in the same run.

    python -m benchmarks.fleet_live [--requests 1000000] [--joined gateway|plug-in]

The simulated traffic (benchmarks/fleet_store.py) is stored five minutes at a time, and the server's own
background diagnosis follows it. Exits 1 if a target is missed.
"""

import argparse
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow.compute as pc

from benchmarks.fleet import apart
from benchmarks.fleet_store import JOINED, Fleet
from benchmarks.fleet_tasks import Cost, bare, median, missed_incidents, timed
from taillens.base.config import load_config
from taillens.base.times import SECOND
from taillens.cli import ONE_BLAS_THREAD
from taillens.query.loading import load_stored
from taillens.server.diagnosing import BackgroundDiagnosis
from taillens.server.monitoring import Monitor
from taillens_data.store import Store, derived
from taillens_data.tables import Rows
from taillens_data.window import Window
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.results import Diagnosis
from taillens_diagnosis.diagnose import analyze
from taillens_diagnosis.simulator.replay import warm_up

TIMES_BARE = {
    "opening the view": 5,
    "moving its range": 5,
    "filtering by tenant": 10,
    "without its ledger": 20,
}

_BETWEEN_ROUNDS_NS = 300 * SECOND
_UNSEEN_NS = 15 * SECOND  # of traffic since the latest round


def store_until(store: Store, rows: Rows, since_ns: int, until_ns: int) -> None:
    """What was reported between two times."""
    clocks = pc.field("arrival_ns") + pc.field("e2e_ns"), pc.field("time_ns")
    requests, samples = (
        table.filter((clock >= since_ns) & (clock < until_ns))
        for table, clock in zip((rows.requests, rows.samples), clocks, strict=True)
    )
    with store.live_commit("live") as commit:
        commit.add(Rows(requests, samples=samples))


def measure(folder: Path, fleet: Fleet) -> dict[str, Cost]:
    warm_up()
    rows, end_ns = Rows.concat(fleet.batches()), fleet.start_ns + round(fleet.seconds * SECOND)
    with Store(folder) as store:
        monitor, rounds, stored_ns = Monitor(), [], 0
        background = BackgroundDiagnosis(store, load_config(None), monitor)
        for now_ns in [
            *range(fleet.start_ns + _BETWEEN_ROUNDS_NS, end_ns - _UNSEEN_NS, _BETWEEN_ROUNDS_NS),
            end_ns - _UNSEEN_NS,
        ]:
            store_until(store, rows, stored_ns, stored_ns := now_ns)
            rounds.append(timed(lambda now_ns=now_ns: background.run_once(now_ns)))
        store_until(store, rows, stored_ns, end_ns)
        store.database.checkpoint()

        def view(window: Window, as_of_ns: int | None) -> Diagnosis:
            options = AnalysisOptions(
                window=window, now_ns=stored_ns if as_of_ns else end_ns, any_metric=True
            )
            dataset = load_stored(store, "live", window, None, as_of_ns).dataset
            return analyze(dataset, options).diagnosis

        def repeated(window: Window, as_of_ns: int | None) -> Cost:
            return median([timed(lambda: view(window, as_of_ns)) for _ in range(3)])

        whole, edge_ns = Window(fleet.start_ns), round(fleet.seconds * SECOND / 37)
        costs = {
            "a background round": median(rounds),
            "opening the view": repeated(whole, monitor.diagnosed_ns),
            "moving its range": repeated(
                Window(fleet.start_ns + edge_ns, end_ns - edge_ns), monitor.diagnosed_ns
            ),
            "filtering by tenant": repeated(
                replace(whole, where=(("tenant", "team-1"),)), monitor.diagnosed_ns
            ),
            "with the newest 15 s": timed(lambda: view(whole, None)),
        }
        shutil.rmtree(folder / derived.FOLDER)
        costs["without its ledger"] = timed(lambda: view(whole, None))
    kept_bytes = sum(path.stat().st_size for path in (folder / derived.FOLDER).glob("*/*/*"))
    return {"bare query": replace(bare(folder, fleet), found=kept_bytes), **costs}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--requests", type=int, default=1_000_000)
    parser.add_argument("--joined", choices=list(JOINED))
    asked = parser.parse_args()
    fleet = Fleet(asked.requests, joined=asked.joined)
    os.environ.setdefault(*ONE_BLAS_THREAD)  # as the command does
    with TemporaryDirectory() as scratch:
        costs = apart(measure, Path(scratch) / "store", fleet)
    floor = costs["bare query"]
    print(f"{asked.requests:,} requests. The ledger takes {floor.found / asked.requests:.0f} bytes for each.")
    print(f"  {'':<24}{'wall s':>9}{'× bare':>9}{'CPU s':>9}{'× bare':>9}")
    for task, cost in costs.items():
        wall, cpu = cost.wall_s / floor.wall_s, cost.cpu_s / floor.cpu_s
        print(f"  {task:<24}{cost.wall_s:>9.3f}{wall:>9.1f}{cost.cpu_s:>9.3f}{cpu:>9.1f}")
    kept, fresh = (costs[task].found for task in ("with the newest 15 s", "without its ledger"))
    checks = {
        f"{task}: at most {most} times the bare query": costs[task].wall_s <= most * floor.wall_s
        for task, most in TIMES_BARE.items()
    }
    same = (kept.metrics, kept.finding, kept.incidents) == (fresh.metrics, fresh.finding, fresh.incidents)
    checks["the percentiles, the finding and the incidents are a first diagnosis's"] = same
    checks["the planted incidents are found"] = not missed_incidents(kept, fleet)
    for text, met in checks.items():
        print(f"{'met   ' if met else 'MISSED'} {text}")
    return int(not all(checks.values()))


if __name__ == "__main__":
    sys.exit(main())
