"""Time and peak memory at a fleet's size, each beside a bare DuckDB query in the same run.

    python -m benchmarks.fleet [--sizes 100000 1000000 10000000] [--replicas 8] [--page]

The stores are simulated (benchmarks/fleet_store.py); 10 million requests take 5 GB of the temporary
folder. Times run from opening the store to the answer, with Python and the libraries already loaded.
Exits 1 if a target is missed.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from math import isclose
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.fleet_store import Fleet
from benchmarks.fleet_tasks import ARCHIVE_TASKS, TASKS, Cost, measure, simulate
from taillens.cli import ONE_BLAS_THREAD

TIMES_BARE = {"first diagnosis": 20, "repeated diagnosis": 5, "filter by tenant": 10, "compare": 10}
GROWTH = 12  # for ten times the data
ALERT_GROWTH = 1.5  # for any more data: noise
MOST_MB = 2000
PAGE_SLOWDOWN = 1.25
IN_DEPTH = 1_000_000  # the size at which the page and the archive are timed too

Costs = dict[str, Cost]
Check = tuple[str, bool]


def apart(work: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def measure_size(folder: Path, fleet: Fleet, tasks: Iterable[str]) -> Costs:
    return {task: apart(measure, task, folder, fleet) for task in tasks}


def show(size: int, costs: Costs) -> None:
    places = {"import": "the store", "move to the archive": "the archive"}
    room = (f"{costs[task].found / size:.0f} in {place}" for task, place in places.items() if task in costs)
    print(f"\n{size:,} requests. Bytes for each, with its share of the samples: {', '.join(room)}.")
    print(f"  {'':<20}{'wall s':>9}{'× bare':>9}{'CPU s':>9}{'× bare':>9}{'peak MB':>9}")
    bare = costs["bare query"]
    for task, cost in costs.items():
        wall, cpu = cost.wall_s / bare.wall_s, cost.cpu_s / bare.cpu_s
        print(
            f"  {task:<20}{cost.wall_s:>9.3f}{wall:>9.1f}{cost.cpu_s:>9.3f}{cpu:>9.1f}{cost.peak_mb:>9,.0f}",
            flush=True,
        )


def size_checks(size: int, costs: Costs) -> Iterator[Check]:
    for task, most in TIMES_BARE.items():
        ratio = costs[task].wall_s / costs["bare query"].wall_s
        yield f"{size:,}: the {task} takes {ratio:.1f} times the bare query (target {most})", ratio <= most
    peak, hungriest = max((cost.peak_mb, task) for task, cost in costs.items())
    yield f"{size:,}: memory peaks at {peak:,.0f} MB, in the {hungriest} (target {MOST_MB:,})", peak < MOST_MB
    percentiles, missed = costs["first diagnosis"].found
    pairs = zip(percentiles, costs["bare query"].found, strict=True)
    yield f"{size:,}: the percentiles are DuckDB's", all(isclose(*pair, abs_tol=1e-5) for pair in pairs)
    yield f"{size:,}: the planted incidents are found{f', but for {missed}' * bool(missed)}", not missed


def growth_checks(measured: dict[int, Costs]) -> Iterator[Check]:
    for small, large in pairwise(sorted(measured)):
        for task in (task for task in TASKS if task != "bare query"):
            ratio = measured[large][task].wall_s / measured[small][task].wall_s
            most = ALERT_GROWTH if task == "alert pass" else GROWTH * large / small / 10
            yield (
                f"{small:,} to {large:,}: the {task} takes {ratio:.1f} times as long (target {most:g})",
                ratio <= most,
            )


def page_check(folder: Path) -> Check:
    from benchmarks.fleet_page import SPANS_PER_S, page_times  # here, or Streamlit would count as memory

    idle, busy, rate = page_times(folder)
    text = f"a page takes {idle:.3f} s, and {busy:.3f} s at {rate:,.0f} spans/s: {busy / idle:.2f} times"
    return f"{text} (target {PAGE_SLOWDOWN})", busy <= PAGE_SLOWDOWN * idle and rate >= 0.95 * SPANS_PER_S


def help_check() -> Check:
    command = [sys.executable, "-X", "importtime", "-m", "taillens", "--help"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    heavy = {line.split()[-1] for line in lines} & {"pandas", "duckdb", "streamlit"}
    return f"`taillens --help` imports {', '.join(heavy) or 'no pandas, DuckDB or Streamlit'}", not heavy


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--page", action="store_true", help="also time a page under ingest, for 2 minutes")
    parser.add_argument("--replicas", type=int, default=8)
    asked = parser.parse_args()
    os.environ.setdefault(*ONE_BLAS_THREAD)  # as the command does
    measured, checks = {}, [help_check()]
    for size in asked.sizes:
        with TemporaryDirectory() as scratch:
            folder, fleet = Path(scratch) / "store", Fleet(size, asked.replicas)
            apart(simulate, folder, fleet)
            measured[size] = measure_size(folder, fleet, TASKS)
            checks += size_checks(size, measured[size])
            if size == IN_DEPTH:
                checks += [page_check(folder)] if asked.page else []
                stored = apart(
                    measure, "first diagnosis", folder, fleet
                ).found  # the alert pass has added rows
                measured[size] |= measure_size(folder, fleet, ARCHIVE_TASKS)
                same = measured[size]["diagnosis, archived"].found == stored
                checks.append((f"{size:,}: the archive gives the same percentiles", same))
            show(size, measured[size])
    checks += growth_checks(measured)
    print()
    for text, met in checks:
        print(f"{'met   ' if met else 'MISSED'} {text}")
    return int(not all(met for _, met in checks))


if __name__ == "__main__":
    sys.exit(main())
