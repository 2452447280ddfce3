"""The JSON API against the commands, on one store."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields

import anyio
import pytest
import typer.main
from starlette.applications import Starlette
from starlette.testclient import TestClient

from taillens.cli import app as commands
from taillens.cli.options import FileOptions
from taillens.serve import http_routes
from taillens.server.api import QUERIES, Runs
from taillens_collectors.files import read_paths
from taillens_collectors.receivers.exports import Intake, Receipt
from taillens_data.recordings import FOLDER
from taillens_data.runs import run_named
from taillens_data.store import Store
from tests.app.dashboard.pages import Site
from tests.app.servers import PROTOBUF
from tests.data.rows import request, rows

# Options that name a file, a folder or a host, or that choose the form of the output.
NOT_IN_THE_API = {"paths", "data_dir", "cluster", "prometheus", "selector", "html", "json", "format"}
NOT_IN_THE_API |= {"prometheus_header"}  # it goes with --prometheus
NOT_IN_THE_API |= {"fail_on"}  # it sets an exit status
NOT_IN_THE_API |= {each.name for each in fields(FileOptions)}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with Store(tmp_path_factory.mktemp("api")) as opened:
        opened.import_rows(read_paths([FOLDER / "cpu-static-batches"]).rows, "real")
        for run, count in (("a", 30), ("b/é", 40)):
            opened.import_rows(rows(map(request, range(count))), run)
        real = run_named(opened.runs(), "real")
        opened.mark("real", "v2", (real.first_ns + real.last_ns) // 2)
        yield opened


@pytest.fixture(scope="module")
def client(store):
    intake = Intake(lambda _: Receipt(), on_refused=print, max_export_bytes=2**20, max_buffered_bytes=2**21)
    shared, own = http_routes(Site(store).services, intake)
    with TestClient(Starlette(routes=[*shared, *own])) as opened:
        yield opened


@pytest.fixture
def both(client, store, taillens):
    """Asks the API and the command the same question, given as the route and its parameters."""

    def ask(question):
        name, *given = question.split()
        pairs = [tuple(each.split("=", 1)) for each in given]
        words = [value if key in ("base", "candidate") else f"--{key}={value}" for key, value in pairs]
        command = ["runs", "list"] if name == "runs" else [name]
        done = taillens(*command, *words, "--json", "--data-dir", store.folder)
        return client.get(f"/api/v1/{name}", params=pairs), done

    return ask


@pytest.mark.parametrize(
    "question",
    [
        "runs",
        "diagnose",
        "diagnose sample-rate=0.5",
        "compare base=run:a candidate=run:b/é min-effect=5% base-condition=a=1 candidate-condition=a=2",
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in (
                "compare run=real marker=v2 span=20s slo=e2e=1s",
                "compare run=real base-until=2100-01-01 candidate-since=2001-01-01 warmup=2s long-prompt=90",
                "diagnose run=real metric=ttft percentile=90 slo=ttft=2s length-class=short long-output=20",
                "whatif run=real set=policy=continuous set=max_num_seqs=4 current=max_wait_ms=50 slo=ttft=2s",
            )
        ),
    ],
)
def test_the_reply_is_the_command_s_json(both, question):
    reply, done = both(question)
    assert (reply.status_code, reply.headers["content-type"], done.err) == (200, "application/json", "")
    assert reply.text == done.out


@pytest.mark.parametrize(
    ("question", "status"),
    [
        ("diagnose run=missing", 400),
        ("diagnose since=yesterday", 400),
        ("diagnose since=2030-01-01 until=2029-01-01", 400),
        ("diagnose percentile=nan", 400),
        ("diagnose long-prompt=-1", 400),
        ("diagnose metric=speed", 400),
        ("diagnose where=tenant", 400),
        ("diagnose slo=fast", 400),
        ("diagnose model=missing", 422),
        ("diagnose replica=missing", 422),
        ("diagnose where=tenant=missing", 422),
        ("whatif set=replicas=1000000", 400),
        ("whatif set=replicas", 400),
        ("compare", 400),
        ("compare base=run:a", 400),
        ("compare span=5s", 400),
        ("compare marker=v2 base-since=1h", 400),
        ("compare run=a marker=missing", 400),
        ("compare base=run:a candidate=run:a min-effect=20", 400),
    ],
)
def test_bad_input_gets_the_command_s_sentence(both, question, status):
    reply, done = both(question)
    assert (reply.status_code, f"taillens: {reply.json()['error']}\n") == (status, done.err)


@pytest.mark.parametrize(
    ("url", "sentence"),
    [
        *((f"diagnose?{name}=x", "No such option") for name in sorted(NOT_IN_THE_API)),
        ("runs?run=a", "takes no parameters"),
        ("diagnose?run=a&run=b", "--run is given more than once"),
        ("diagnose?long_prompt=1.5", "Invalid value for '--long-prompt'"),
        (f"compare?base={FOLDER / 'healthy-a'}&candidate=run:a", "the API reads no files"),
        (f"diagnose?run={FOLDER / 'healthy-a'}", "no run named"),
        ("compare?base=run:a&candidate=run:a&run=a", "not both"),
    ],
    ids=lambda text: text.replace(str(FOLDER), ""),
)
def test_a_path_or_an_unknown_parameter_is_refused(client, url, sentence):
    reply = client.get(f"/api/v1/{url}")
    assert (reply.status_code, sentence in reply.json()["error"]) == (400, True)


@pytest.mark.parametrize("name", ["diagnose", "compare", "whatif"])
def test_each_option_of_the_command_is_a_parameter_or_left_out_on_purpose(name):
    options = typer.main.get_command(commands).commands[name].params
    flags = {each.opts[0].lstrip("-").replace("-", "_") for each in options}
    assert flags - NOT_IN_THE_API == {each.name for each in fields(QUERIES[name])}


def test_work_beyond_the_limit_is_refused_and_holds_up_nothing_else(client, monkeypatch):
    begun, finish = threading.Semaphore(0), threading.Event()

    def slowly(*_):
        begun.release()
        assert finish.wait(60)
        return json.dumps("done")

    monkeypatch.setattr(Runs, "answer", slowly)
    with ThreadPoolExecutor(2) as pool:
        try:
            held = [pool.submit(client.get, "/api/v1/runs") for _ in range(2)]
            assert all(begun.acquire(timeout=60) for _ in held)
            refused = client.get("/api/v1/diagnose")
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "2")
            assert client.portal.call(anyio.to_thread.current_default_thread_limiter).borrowed_tokens == 0
            assert client.post("/v1/traces", headers=PROTOBUF).status_code == 200
        finally:
            finish.set()
    assert [each.result().json() for each in held] == ["done"] * 2
    assert client.get("/api/v1/runs").status_code == 200
