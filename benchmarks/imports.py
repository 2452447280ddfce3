"""`taillens import` of a CSV beside DuckDB's own `read_csv` of it into a file, each as a whole process.

    python -m benchmarks.imports [--rows N] [--rounds N]

The rows are synthetic: an id, an ISO time, two latencies, two token counts, a status, a model and a tenant.
Memory is the process's peak, for the file and for one four times as long. Exits 1 if a target is missed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

TARGET_TIMES = 6
LONGER, MEMORY_GROWTH = (
    4,
    1.25,
)  # memory "does not grow" if so much longer a file takes at most this much more

_WRITE = """COPY (SELECT 'req-' || left(md5(n::TEXT), 16) AS request_id,
    strftime(make_timestamp(1790000000000000 + n * 10000), '%Y-%m-%dT%H:%M:%S.%gZ') AS timestamp,
    round(20 + hash(n, 1) % 200000 / 1000, 3) AS ttft_ms,
    round(400 + hash(n, 2) % 4000000 / 1000, 3) AS latency_ms,
    50 + hash(n, 3) % 4000 AS prompt_tokens, 2 + hash(n, 4) % 500 AS output_tokens,
    if(hash(n, 5) % 200 = 0, 500, 200) AS status, 'llama-8b' AS model, 'tenant-' || hash(n, 6) % 20 AS tenant
    FROM range({rows}) AS numbers(n)) TO '{path}'"""
_SQL = "import duckdb, sys; duckdb.connect(sys.argv[1]).execute(sys.argv[2]).close()"


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_mb: float


def run(*arguments):
    """A child's peak memory starts at its parent's, so this process imports nothing large before."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return Cost(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e3)


def write_csv(path, rows):
    run("-c", _SQL, ":memory:", _WRITE.format(rows=rows, path=path))
    return path


def imported(csv, folder):
    return run("-m", "taillens", "import", csv, "--data-dir", folder)


def through_server(csv, folder, rows):
    """The import's cost, and the longest wait of an export of 64 spans meanwhile."""
    import taillens
    from tests.app.servers import Server
    from tests.app.spans import export

    waits, yesterday_ns = [], time.time_ns() - 86_400 * 10**9  # too old for the background diagnosis
    with Server(folder) as server, ThreadPoolExecutor(1) as pool:
        importing = pool.submit(imported, csv, folder)
        while not importing.done():
            body = export(range(64 * len(waits), 64 * len(waits) + 64), start_ns=yesterday_ns)
            started = time.perf_counter()
            server.post(body).raise_for_status()
            waits.append(time.perf_counter() - started)
            time.sleep(0.1)
        assert rows in taillens.runs(folder)["requests"].tolist()
    return importing.result(), max(waits)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, default=800_000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    rows, bare, ours = arguments.rows, [], []
    with TemporaryDirectory() as folder:
        scratch = Path(folder)
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # as installed: no process compiles its source
        os.environ["PYTHONPYCACHEPREFIX"] = str(scratch / "bytecode")
        imported(write_csv(scratch / "first.csv", 10), scratch / "first")
        csv = write_csv(scratch / "requests.csv", rows)
        for turn in range(arguments.rounds):  # they take turns, so that a noisy moment falls on both
            bare.append(
                run("-c", _SQL, scratch / f"{turn}.duckdb", f"CREATE TABLE t AS FROM read_csv('{csv}')")
            )
            ours.append(imported(csv, scratch / f"store-{turn}"))
        longer = imported(write_csv(scratch / "longer.csv", LONGER * rows), scratch / "store-longer")
        served, wait_s = through_server(csv, scratch / "served", rows)
    floor, cost = (
        Cost(*map(statistics.median, zip(*(vars(each).values() for each in costs), strict=True)))
        for costs in (bare, ours)
    )
    cases = {f"read_csv, {rows:,} rows": floor, "import": cost, f"import, {LONGER * rows:,} rows": longer}
    for name, each in cases.items():
        print(f"{name:<28}{each.seconds:>7.2f} s{each.cpu_seconds:>7.2f} s of CPU{each.peak_mb:>7,.0f} MB")
    print(f"{'import through a server':<28}{served.seconds:>7.2f} s; spans waited at most {wait_s:.2f} s")
    times, growth = cost.seconds / floor.seconds, longer.peak_mb / cost.peak_mb
    print(f"Time: {times:.1f} times read_csv's (target {TARGET_TIMES}){'  MISSED' * (times > TARGET_TIMES)}")
    print(f"Memory: {growth:.2f} times for {LONGER} times the rows{'  MISSED' * (growth > MEMORY_GROWTH)}")
    return int(times > TARGET_TIMES or growth > MEMORY_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
