"""Times a diagnosis of many short-lived replicas, beside the same requests on one replica.

    python -m benchmarks.short_lived [--replicas 1900] [--each 5]

The requests are simulated (benchmarks/fleet_store.py) on a healthy engine, and stored twice: as they are,
and with a new replica's name every few requests. Exits 1 if the target is missed, or a fault is named.
"""

import argparse
import os
import statistics
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa

import taillens
from benchmarks.fleet_store import Fleet
from taillens.cli import ONE_BLAS_THREAD
from taillens_data.store import Store
from taillens_data.tables import Rows
from taillens_diagnosis.core.results import Diagnosis
from taillens_diagnosis.simulator.replay import warm_up

TIMES_ONE_REPLICA = 3


def store_both(folder: Path, replicas: int, each: int) -> None:
    requests = Rows.concat(list(Fleet(replicas * each, 1, incidents=False).batches())).requests
    names = pa.array([f"vllm/pod-{number // each}" for number in range(len(requests))])
    renamed = requests.set_column(
        requests.schema.get_field_index("replica"), requests.field("replica"), names
    )
    with Store(folder) as store:
        store.import_rows(Rows(requests), "one")
        store.import_rows(Rows(renamed), "many")


def diagnose(folder: Path, run: str) -> tuple[float, float, Diagnosis]:
    """With its wall time and CPU time."""
    wall, cpu = time.perf_counter(), time.process_time()
    found = taillens.diagnose(taillens.load(run=run, data_dir=folder))
    return time.perf_counter() - wall, time.process_time() - cpu, found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--replicas", type=int, default=1900)
    parser.add_argument("--each", type=int, default=5, help="requests on each replica")
    parser.add_argument("--rounds", type=int, default=3)
    asked = parser.parse_args()
    warm_up()
    with TemporaryDirectory() as scratch:
        store_both(Path(scratch), asked.replicas, asked.each)
        diagnose(Path(scratch), "one")  # loads the libraries
        rounds = [[diagnose(Path(scratch), run) for run in ("one", "many")] for _ in range(asked.rounds)]
    times = []
    for label, runs in zip(
        ("one replica", f"{asked.replicas:,} replicas"), zip(*rounds, strict=True), strict=True
    ):
        times.append([statistics.median(each[clock] for each in runs) for clock in (0, 1)])
        print(f"{label}: {times[-1][0]:.2f} s, {times[-1][1]:.2f} s of CPU. {runs[-1][2].finding.text}")
    wall, cpu = (many / one for one, many in zip(*times, strict=True))
    met = wall <= TIMES_ONE_REPLICA and not rounds[-1][1][2].finding.fault
    print("met:" if met else "MISSED:", end=" ")
    print(f"{wall:.1f} times as long, {cpu:.1f} in CPU time (target {TIMES_ONE_REPLICA})")
    return int(not met)


if __name__ == "__main__":
    os.environ.setdefault(*ONE_BLAS_THREAD)  # as the command does
    sys.exit(main())
