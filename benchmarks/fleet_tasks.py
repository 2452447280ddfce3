"""What benchmarks.fleet times. Each task has a process of its own, so that its peak memory is its own."""

import resource
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import duckdb
from pyarrow import feather

from benchmarks.fleet_store import RATE, RUN, SLOWER, Fleet
from taillens.alerts.evaluator import Evaluator
from taillens.api import comparing, diagnosing
from taillens.base.config import load_config
from taillens.base.times import SECOND, moment_of
from taillens.query.loading import load
from taillens_data.archive import moves
from taillens_data.database import FILE_NAME
from taillens_data.query import LATEST, Table
from taillens_data.runs import run_named
from taillens_data.store import Store
from taillens_data.tables import Rows
from taillens_diagnosis.core.results import Diagnosis
from taillens_diagnosis.simulator.replay import warm_up

_COLUMNS = ("e2e_ns", "ttft_ns", "queue_ns", "prefill_ns", "decode_ns")
_BARE = f"SELECT {', '.join(f'quantile_cont({name}, [0.5, 0.95, 0.99])' for name in _COLUMNS)} FROM requests"
_ROUNDS = 5
_PASS_S = 10


@dataclass(frozen=True)
class Cost:
    wall_s: float
    cpu_s: float
    peak_mb: float = 0
    found: object = None  # what the caller checks the answer by


def measure(task: str, folder: Path, fleet: Fleet) -> Cost:
    warm_up()
    cost = (TASKS | ARCHIVE_TASKS)[task](folder, fleet)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return replace(cost, peak_mb=peak / 1e6)


def simulate(folder: Path, fleet: Fleet) -> None:
    """Leaves the rows beside the store, so that the simulator's memory does not count as the import's."""
    for number, rows in enumerate(fleet.batches()):
        for name, table in (("requests", rows.requests), ("samples", rows.samples)):
            feather.write_feather(table, folder.parent / f"{number:05}.{name}")


def timed(work: Callable[[], object]) -> Cost:
    wall, cpu = time.perf_counter(), time.process_time()
    found = work()
    return Cost(time.perf_counter() - wall, time.process_time() - cpu, found=found)


def median(costs: list[Cost]) -> Cost:
    wall, cpu = (statistics.median(getattr(cost, name) for cost in costs) for name in ("wall_s", "cpu_s"))
    return Cost(wall, cpu, found=costs[-1].found)


def _import(folder: Path, _: Fleet) -> Cost:
    """The simulated rows into the store."""
    batches = (
        Rows(feather.read_table(path), samples=feather.read_table(path.with_suffix(".samples")))
        for path in sorted(folder.parent.glob("*.requests"))
    )
    with Store(folder) as store:
        costs = [timed(lambda rows=rows: store.import_rows(rows, RUN)) for rows in batches]
        costs.append(timed(store.database.checkpoint))
    return Cost(
        sum(cost.wall_s for cost in costs), sum(cost.cpu_s for cost in costs), found=store.path.stat().st_size
    )


def bare(folder: Path, _: Fleet) -> Cost:
    def query() -> list[float]:
        with duckdb.connect(folder / FILE_NAME, read_only=True) as connection:
            connection.execute("SET enable_progress_bar = false")
            return [ns / 1e6 for ns in connection.sql(_BARE).fetchall()[0][0]]

    return median([timed(query) for _ in range(_ROUNDS)])


def _first(folder: Path, fleet: Fleet) -> Cost:
    """It finds the percentiles of E2E, and the planted incidents that it missed."""
    cost = timed(lambda: diagnosing.diagnose(load(run=RUN, data_dir=folder)))
    e2e = cost.found.metrics.e2e_ms
    return replace(cost, found=([e2e.p50, e2e.p95, e2e.p99], missed_incidents(cost.found, fleet)))


def _repeated(folder: Path, fleet: Fleet) -> Cost:
    return median([_first(folder, fleet) for _ in range(_ROUNDS)])


def _filtered(folder: Path, _: Fleet) -> Cost:
    def diagnose() -> int:
        return diagnosing.diagnose(load(run=RUN, data_dir=folder, where="tenant=team-1")).requests.completed

    return median([timed(diagnose) for _ in range(_ROUNDS)])


def _compare(folder: Path, fleet: Fleet) -> Cost:
    """The run's first half against its second."""
    middle = moment_of(fleet.start_ns + round(fleet.seconds / 2 * SECOND))
    return timed(
        lambda: (
            comparing.compare(
                load(run=RUN, data_dir=folder, until=middle), load(run=RUN, data_dir=folder, since=middle)
            ).verdict
        )
    )


def _alert_pass(folder: Path, fleet: Fleet) -> Cost:
    """The default rules on ten more seconds of traffic, in a server that has been running."""
    now_ns, costs = fleet.start_ns + round(fleet.seconds * SECOND), []
    with Store(folder) as store:
        evaluator = Evaluator(store, load_config(None, {"sources.run": RUN}), None, now_ns)
        evaluator.evaluate(now_ns)
        for seed in range(1, 2 * _ROUNDS):
            more = Fleet(int(_PASS_S * RATE * fleet.replicas), fleet.replicas, now_ns, seed, incidents=False)
            store.import_rows(next(more.batches()), RUN)
            now_ns += _PASS_S * SECOND
            costs.append(timed(lambda now_ns=now_ns: evaluator.evaluate(now_ns)))
    return median(costs)


def _flush(folder: Path, _: Fleet) -> Cost:
    """Requests and samples, as a collector of a fleet moves them."""
    with Store(folder) as store:
        run = run_named(store.runs(), RUN)
        cost = timed(lambda: [moves.move(store.database, "archive", run, table, LATEST) for table in Table])
    return replace(cost, found=sum(path.stat().st_size for path in (folder / "archive").rglob("*.parquet")))


def missed_incidents(diagnosis: Diagnosis, fleet: Fleet) -> list[str]:
    """The planted incidents that are not named with their replica, their time and their size."""
    missed = []
    for planted in fleet.planted():
        models = [model for model in diagnosis.replicas if model.replica == planted.replica]
        named = {
            "mixed_batch": [batch for batch in diagnosis.mixed_batches if batch.replica == planted.replica],
            "slow_steps": [
                each
                for model in models
                for each in model.slow_steps
                if abs((each.slower or 0) / SLOWER - 1) < 0.3
            ],
            "stall": [
                each for model in models for each in model.stalls if each.end_ns - each.start_ns > 2 * SECOND
            ],
        }[planted.cause]
        placed = any(each.start_ns < planted.end_ns and each.end_ns > planted.start_ns for each in named)
        if not (placed and diagnosis.tail.causes_ms[planted.cause] > 0):
            missed.append(planted.cause)
    return missed


TASKS: dict[str, Callable[[Path, Fleet], Cost]] = {
    "import": _import,
    "bare query": bare,
    "first diagnosis": _first,
    "repeated diagnosis": _repeated,
    "filter by tenant": _filtered,
    "compare": _compare,
    "alert pass": _alert_pass,
}
ARCHIVE_TASKS = {"move to the archive": _flush, "diagnosis, archived": _repeated}
