"""A real Dask scheduler and two worker processes on loopback."""

import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

import pytest

from taillens.query import executor
from taillens.query.loading import load
from taillens.query.source import StoredRun
from taillens_data.errors import InputError, TaillensError
from taillens_data.store import Store
from taillens_data.tables import Rows
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.diagnose import diagnose
from tests.app.dashboard import pages
from tests.app.query import runs
from tests.app.servers import wait_for
from tests.data.upkeep import add_live, flush

distributed = pytest.importorskip("distributed", reason="needs Dask: pip install '.[cluster]'")

pytestmark = pytest.mark.usefixtures("streamed", "no_cache")


@dataclass
class Cluster:
    address: str
    client: object
    workers: dict


@pytest.fixture
def no_cache(monkeypatch):
    monkeypatch.setattr(StoredRun, "derived", None)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    shared = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    shared += ["--scheduler-file", str(file := folder / "scheduler.json")]
    with ExitStack() as stack:

        def start(role, *arguments):
            log = stack.enter_context((folder / "log").open("a"))
            command = [sys.executable, "-m", f"distributed.cli.dask_{role}", *shared, *arguments]
            process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log, cwd=folder))
            stack.callback(process.kill)
            return process

        start("scheduler", "--port", "0")
        workers = {name: start("worker", "--name", name, "--nthreads", "1", "--no-nanny") for name in "ab"}
        client = stack.enter_context(
            distributed.Client(scheduler_file=str(file), set_as_default=False, timeout=120)
        )
        client.wait_for_workers(2, timeout=120)
        yield Cluster(client.scheduler.address, client, workers)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two collectors. The newest rows of the one that is asked are not in the archive yet."""
    home = tmp_path_factory.mktemp("fleet")
    own = runs.engine("c", 7)
    with Store(home / "other") as other, Store(home / "own") as store:
        add_live(other, runs.stock())
        add_live(store, Rows(own.requests[:300]))
        for each in (other, store):
            flush(each, home / "archive")
        add_live(store, own)
    return home / "own"


@pytest.fixture(scope="module")
def expected(folder):
    return diagnose(load(data_dir=folder).dataset, AnalysisOptions())


@pytest.mark.slow
def test_the_command_gives_the_answer_of_one_process(cluster, folder, expected, taillens):
    with distributed.get_task_stream(cluster.client) as stream:
        done = taillens(
            "diagnose", "--data-dir", folder, "--cluster", cluster.address, "--metric=e2e", "--json"
        )
    assert done.status == 0, done.err
    found = json.loads(done.out)
    del found["source"]
    assert found == runs.plain(expected)
    assert found["metrics"]["e2e_ms"]["p99"] == expected.metrics.e2e_ms.p99
    workers = [task["worker"] for task in stream.data if "_fit_shard" in task["key"]]
    assert (len(workers), len(set(workers))) == (3, 2)


@pytest.mark.slow
def test_compare_and_the_dashboard_use_the_cluster(cluster, folder, expected, taillens):
    def used(stream):
        return any("_fit_shard" in task["key"] for task in stream.data)

    command = ("compare", "run:live", "run:live", "--data-dir", folder, "--json")
    with distributed.get_task_stream(cluster.client) as stream:
        spread = taillens(*command, "--cluster", cluster.address)
    assert used(stream)
    assert json.loads(spread.out) == json.loads(taillens(*command).out)

    with Store(folder) as store, distributed.get_task_stream(cluster.client) as stream:
        page = pages.text(pages.Site(store, cluster.address).open(since="2000-01-01"))
    assert used(stream)
    assert expected.finding.text in page


@pytest.mark.slow
def test_a_worker_with_other_code_is_refused(cluster, monkeypatch):
    with executor.workers(cluster.address, None, lambda: None) as spread:
        monkeypatch.setattr(executor, "code_hash", lambda: "another")
        with pytest.raises(InputError, match="another version of taillens"):
            list(spread(abs, [1]))


@pytest.mark.slow
def test_the_answer_is_the_same_when_a_worker_is_killed_part_way(cluster, folder, expected, monkeypatch):
    def running():
        return [
            key for keys in cluster.client.processing(["a"]).values() for key in keys if "_fit_shard" in key
        ]

    with ThreadPoolExecutor() as pool, distributed.get_task_stream(cluster.client) as stream:
        answer = pool.submit(
            diagnose, load(data_dir=folder, cluster=cluster.address).dataset, AnalysisOptions()
        )
        while True:
            wait_for(lambda: running() or answer.done())
            assert not answer.done(), answer.result()
            cluster.workers["a"].send_signal(signal.SIGSTOP)  # so that it cannot finish between look and kill
            if lost := running():
                break
            cluster.workers["a"].send_signal(signal.SIGCONT)
        cluster.workers["a"].kill()
        assert runs.exact(answer.result()) == runs.plain(expected)
    assert set(lost) <= {task["key"] for task in stream.data}

    cluster.workers["b"].kill()
    wait_for(lambda: not cluster.client.nthreads())
    monkeypatch.setattr(executor, "TIMEOUT_S", 0.5)
    with pytest.raises(TaillensError, match="has no workers"):
        executor._count_threads(cluster.client)


def test_an_address_where_no_scheduler_listens_is_named(folder, monkeypatch, taillens):
    monkeypatch.setattr(executor, "TIMEOUT_S", 0.2)
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{held.getsockname()[1]}"
        done = taillens("diagnose", "--data-dir", folder, "--cluster", address)
    assert done.status == 2
    assert f"No Dask scheduler answers at {address}" in done.err
    for wrong, advice in ((address.replace("tcp", "tls"), "needs certificates"), ("", "not a scheduler's")):
        assert advice in taillens("diagnose", "--data-dir", folder, "--cluster", wrong).err
