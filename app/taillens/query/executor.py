"""A thread pool, whose threads send their work to Dask if there is a cluster."""

import functools
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import pyarrow as pa

from taillens.query.code_hash import code_hash
from taillens_data.database import first_line
from taillens_data.errors import InputError, TaillensError
from taillens_diagnosis.table.survey import Map

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

TIMEOUT_S = 10.0  # for a scheduler to answer, and for a cluster without workers to get one

_MOST_THREADS = 4  # each holds a shard, and beyond a few they wait for the interpreter's lock
_MOST_IN_FLIGHT = 256
_ADDRESS = re.compile(r"((tcp|tls)://)?([\w.-]+|\[[0-9a-fA-F:]+\]):\d{1,5}")
_GIVE = "give the one that `dask scheduler` prints, such as tcp://HOST:8786."


def in_threads(threads: int, work: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """In the items' order, and only a few ahead of the caller, so that results do not pile up."""

    def run(item: _Item) -> _Result:
        try:
            return work(item)
        finally:  # Arrow's allocator keeps what a thread has freed, where numpy cannot use it
            pa.default_memory_pool().release_unused()

    pool = ThreadPoolExecutor(threads, "executor")
    begun: deque[Future[_Result]] = deque()
    try:
        for item in items:
            begun.append(pool.submit(run, item))
            if len(begun) > threads:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        pa.default_memory_pool().release_unused()


@contextmanager
def workers(cluster: str | None, most_threads: int | None, pause: Callable[[], None]) -> Iterator[Map]:
    """As `in_threads`, on the cluster if there is one. Each thread calls `pause` after an item."""

    def run(work: Callable[[_Item], _Result], item: _Item) -> _Result:
        result = _on_cluster(client, functools.partial(work, item)) if client else work(item)
        pause()
        return result

    with nullcontext() if cluster is None else _connect(cluster) as client:
        if client:
            # One more than can run, so that a task is always waiting.
            threads = min(_count_threads(client) + 1, _MOST_IN_FLIGHT)
            try:
                client.run(code_hash)
            except ImportError as error:
                raise InputError(
                    f"A worker at {cluster} lacks taillens ({error}); install it there."
                ) from error
        else:
            cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
            threads = min(cores or 1, most_threads or _MOST_THREADS)
        yield lambda work, items: in_threads(threads, functools.partial(run, work), items)


def _on_cluster(client: Any, work: "functools.partial[_Result]") -> _Result:
    """Dask runs a task again if its worker dies, so `work` must change nothing."""
    from distributed import KilledWorker

    task = functools.partial(_checked, code_hash(), work)
    future = client.submit(task, key=f"taillens-{work.func.__name__}-{os.urandom(8).hex()}")
    try:
        while True:
            try:
                result: _Result = future.result(timeout=TIMEOUT_S)
                return result
            except TimeoutError:
                _count_threads(client)
    except KilledWorker as error:
        raise TaillensError(
            "One task outlived several of the cluster's workers; give each of their threads 1 GB."
        ) from error
    except (OSError, CancelledError) as error:
        raise TaillensError(
            f"The cluster stopped answering ({first_line(error)}); check its scheduler and ask again."
        ) from error


def _connect(cluster: str) -> Any:
    if not _ADDRESS.fullmatch(cluster):
        raise InputError(f"{cluster!r} is not a scheduler's address; {_GIVE}")
    try:
        import dask
        import distributed
    except ImportError as error:
        raise InputError("--cluster needs Dask; in a clone, run: pip install '.[cluster]'") from error
    # Rows that are not in the archive yet travel with their task.
    dask.config.set({"distributed.admin.large-graph-warning-threshold": "2GiB"})
    library: Any = distributed
    if cluster.startswith("tls:") and not library.Security().tls_ca_file:
        raise InputError(f"{cluster} needs certificates; name them in Dask's settings, distributed.comm.tls.")
    try:
        return library.Client(cluster, timeout=TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"No Dask scheduler answers at {cluster} ({first_line(error)}); {_GIVE}") from error


def _count_threads(client: Any) -> int:
    deadline = time.monotonic() + TIMEOUT_S
    while not (threads := sum(client.nthreads().values())):
        if time.monotonic() > deadline:
            raise TaillensError(
                f"The cluster at {client.scheduler.address} has no workers; start some with `dask worker`."
            )
        time.sleep(0.2)
    return int(threads)


def _checked(expected_hash: str, work: Callable[[], _Result]) -> _Result:
    if expected_hash != code_hash():
        raise InputError("A worker of the cluster runs another version of taillens; install this one on all.")
    return work()
