"""What a release's docs showed (surface.toml) keeps working, unless CHANGELOG.md says how to upgrade."""

import ast
import gzip
import inspect
import json
import re
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from pkgutil import resolve_name

import grpc
import httpx
import pytest

import taillens
from taillens_probe import Probe
from tests.release import traffic
from tests.release.server import serving
from tests.release.test_stored_files import FILES, unpack

HERE = Path(__file__).parent
RELEASED = tomllib.loads((HERE / "surface.toml").read_text())
CHANGELOG = (HERE.parents[1] / "CHANGELOG.md").read_text()
RECORDINGS = HERE.parents[1] / "data/taillens_data/recordings"
PROBE_FILE = FILES / "probe.jsonl.gz"
MIXED, HEALTHY = RECORDINGS / "mixed-8192", RECORDINGS / "healthy-a"
SMALL = HERE.parent / "lab_runs/batch-window.jsonl.gz"
SLO = "--slo", "ttft=200ms"

# Runs whose output, taken together, has each released key. The first number is the exit status.
RUNS = {
    "diagnose": [
        (0, "diagnose", MIXED, *SLO),
        (0, "diagnose", PROBE_FILE, FILES / "client.csv"),
        (0, "diagnose", SMALL.with_name("mixed-static.jsonl.gz")),
        (0, "diagnose", RECORDINGS / "engine-stall"),
        (0, "diagnose", RECORDINGS / "shared-gpu"),
        (0, "diagnose", "--run", "baseline"),
    ],
    "compare": [(1, "compare", HEALTHY, MIXED, *SLO), (1, "compare", HEALTHY, RECORDINGS / "engine-stall")],
    "whatif": [(0, "whatif", MIXED, "--set", "max_num_batched_tokens=2048", *SLO)],
    "tune": [(0, "tune", SMALL, *SLO)],
    "import": [(0, "import", PROBE_FILE)],
    "runs list": [(0, "runs", "list")],
    "alerts list": [(0, "alerts", "list")],
    "alerts replay": [(0, "alerts", "replay", MIXED, "--slo", "ttft=1ms")],
}


def withdrawn(changelog):
    """The names in backticks that start an entry under "Removed". The upgrade step follows a colon."""
    sections = re.findall(r"^### Removed\n(.*?)(?=^#|\Z)", changelog, re.M | re.S)
    entries = re.findall(r"^- (.*?`): +\S", "".join(sections), re.M)
    return {name for entry in entries for name in re.findall(r"`([^`]+)`", entry)}


def missing(released, present, changelog=CHANGELOG):
    """`released` is text with a name in each word."""
    assert released.split()
    gone = set(released.split()) - set(present)
    return sorted(name for name in gone if name.removesuffix("=") not in withdrawn(changelog))


def test_a_name_may_go_only_with_an_upgrade_step_in_the_changelog():
    changelog = "### Changed\n- `--a`: so.\n### Removed\n- `--b`: use `--c`.\n- `--d`:\n## 0\n- `--e`: new."
    assert missing("--a --b= --c --d --e --f", ["--f"], changelog) == ["--a", "--c", "--d", "--e"]


def key_paths(value, path=""):
    """Such as `metrics.e2e_ms.p99` and `remedies[].flag`."""
    yield path.lstrip(".")
    if isinstance(value, dict):
        for key, item in value.items():
            yield from key_paths(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from key_paths(item, f"{path}[]")


def missing_keys(name, outputs):
    released = RELEASED["json"][name].items()
    paths = " ".join(f"{parent}.{key}".lstrip(".") for parent, keys in released for key in keys.split())
    return missing(paths, (path for output in outputs for path in key_paths(output)))


def metric_names(text):
    """Each name alone, and with each of its labels, as in `name{label}`."""
    yield from re.findall(r"^# TYPE (\w+)", text, re.M)
    for name, labels in re.findall(r"^(\w+)(\{.*\})? ", text, re.M):
        yield from (name, *(f"{name}{{{label}}}" for label in re.findall(r'(\w+)="', labels)))


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_a_command_takes_its_flags(command, name):
    """Flags are parsed before --help ends the command, so an unknown one exits with 2."""
    flags = [f"{flag}1" if flag.endswith("=") else flag for flag in RELEASED["commands"][name].split()]
    assert f"taillens {name}" in command(*name.split(), "--help", *flags)
    command(*name.split(), "--help", *flags, "--never-released", status=2)


def test_the_version_flag(command):
    assert re.fullmatch(r"taillens \d\S+\n", command("--version"))


@pytest.mark.slow
def test_flags_take_their_choices(command, tmp_path):
    for choice in ("csv", "jsonl", "parquet", "perfetto"):
        command("requests", PROBE_FILE, "--format", choice, "--out", tmp_path / choice)
    for choice in ("text", "json", "markdown"):
        command("compare", PROBE_FILE, PROBE_FILE, "--format", choice, status=3)
    for choice in ("e2e", "ttft", "tpot"):
        command("diagnose", PROBE_FILE, "--metric", choice)
    for choice in ("short", "long-prompt", "long-output"):
        command("diagnose", PROBE_FILE, "--length-class", choice, "--long-prompt", 100, "--long-output", 3)


@pytest.mark.parametrize("flag", ["set", "current"])
@pytest.mark.slow
def test_whatif_takes_its_keys(command, flag):
    for change in RELEASED["whatif"][flag].split():
        command("whatif", SMALL, *(f"--{flag}={each}" for each in change.split("&")))


def test_the_settings_take_their_keys(command, tmp_path):
    replay = ("alerts", "replay", PROBE_FILE, "--baseline", HEALTHY, "--config")
    command(*replay, HERE / "settings.toml")
    (tmp_path / "unknown.toml").write_text("never_released = 1")
    command(*replay, tmp_path / "unknown.toml", status=2)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow
def test_json_has_its_keys(command_json, monkeypatch, tmp_path, name):
    monkeypatch.setenv("TAILLENS_DATA_DIR", str(unpack("backup", tmp_path)))
    outputs = [command_json(*arguments, status=status) for status, *arguments in RUNS[name]]
    assert not missing_keys(name, outputs)


def test_requests_has_its_keys_and_columns(command):
    rows = [json.loads(line) for line in command("requests", MIXED, "--format", "jsonl").splitlines()]
    assert not missing_keys("requests", rows)
    header = command("requests", PROBE_FILE, "--format", "csv").splitlines()[0]
    assert not missing(RELEASED["frames"]["requests"], header.replace('"', "").split(","))


@pytest.mark.parametrize("name", RELEASED["python"]["signatures"])
def test_a_python_call_takes_its_arguments(name):
    now = inspect.signature(resolve_name(name))
    released = ast.parse(f"def call({RELEASED['python']['signatures'][name]}): ...").body[0].args
    positional = [each.arg for each in released.args]
    required = positional[: len(positional) - len(released.defaults)]
    keywords = {
        each.arg: default for each, default in zip(released.kwonlyargs, released.kw_defaults, strict=True)
    }
    # Nothing new is required, and each argument lands where it did.
    now.bind(*required, **{key: key for key, default in keywords.items() if default is None})
    more = ["one", "two"] if released.vararg else []
    bound = now.bind(*positional, *more, **{key: key for key in keywords}).arguments
    assert [bound[key] for key in [*positional, *keywords]] == [*positional, *keywords]


def test_the_vllm_plug_in_keeps_its_name():
    try:
        from taillens_probe.vllm import Scheduler
    except ModuleNotFoundError as error:
        lacking = error.name
    else:
        lacking = None if inspect.isclass(Scheduler) else "Scheduler"
    assert lacking in (None, "vllm")


def test_python_errors_keep_their_base():
    assert issubclass(taillens.InputError, taillens.TaillensError)
    assert issubclass(taillens.NoDataError, taillens.TaillensError)


@pytest.mark.slow
def test_python_results_have_the_json_keys_as_fields():
    trace = taillens.load(SMALL)
    results = {
        "diagnose": taillens.diagnose(trace),
        "compare": taillens.compare(trace, trace),
        "whatif": taillens.whatif(trace),
        "tune": taillens.tune(trace, slo="ttft=200ms"),
    }
    assert isinstance(trace, taillens.Trace)
    for name, result in results.items():
        assert not missing(RELEASED["python"]["fields"][name], dir(result)), name


def test_frames_have_their_columns(tmp_path):
    now = frames(tmp_path)
    for name, columns in RELEASED["frames"].items():
        assert not missing(columns, now[name].columns), name


def frames(folder):
    trace = taillens.load(PROBE_FILE)
    tables = taillens.tables(taillens.diagnose(trace))
    return {
        **{f"Trace.{name}": getattr(trace, name) for name in ("requests", "steps", "samples")},
        **{f"tables.{name}": table for name, table in tables.items()},
        "requests": taillens.requests(trace),
        "timeline": taillens.timeline(trace, slo="ttft=200ms"),
        "runs": taillens.runs(unpack("backup", folder)),
    }


@pytest.mark.slow
def test_the_server_has_its_routes_and_metrics(command_json, tmp_path):
    with serving(tmp_path, "") as server:
        for port in (server.dashboard, server.otlp):
            assert port.post("/v1/traces", json=traffic.export(range(3), 10**18)).status_code == 200
            assert port.post("/v1/metrics", json={"resourceMetrics": []}).status_code == 200
            assert port.get("/healthz").status_code == 200
            assert not missing(RELEASED["metrics"]["server"], metric_names(port.get("/metrics").text))
        marker = {"run": "live", "at": "2026-03-01T14:30"}
        assert server.dashboard.post("/markers", content="v2", params=marker).status_code == 200
        with grpc.insecure_channel(server.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
            for service in ("trace.v1.TraceService", "metrics.v1.MetricsService"):
                export = channel.unary_unary(f"/opentelemetry.proto.collector.{service}/Export")
                assert export(b"", timeout=60) == b""
        store = "--data-dir", tmp_path / "store"
        [run] = command_json("runs", "list", *store)
        assert (run["requests"], [each["label"] for each in run["markers"]]) == (3, ["v2"])
        assert not missing_keys("alerts list, from a server", [command_json("alerts", "list", *store)])


def test_a_webhook_is_sent_its_keys(command_json, tmp_path):
    bodies = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        threading.Thread(target=receiver.serve_forever, args=(0.01,), daemon=True).start()
        config, url = tmp_path / "taillens.toml", f"http://127.0.0.1:{receiver.server_port}"
        config.write_text(f'alerts.receivers = [{{ kind = "webhook", url = "{url}" }}]')
        deliveries = command_json("alerts", "test", "--config", config)
        receiver.shutdown()
    assert not missing_keys("alerts test", [deliveries])
    assert not missing_keys("webhook", bodies)


def probe_names(file):
    """Span and metric names, `SPAN:attribute`, `resource:attribute`, `scope:name` and `packed:key`."""
    for line in gzip.decompress(file.read_bytes()).splitlines():
        export = json.loads(line)
        for group in export.get("resourceSpans", ()):
            yield from (f"resource:{each['key']}" for each in group["resource"]["attributes"])
            for scope in group["scopeSpans"]:
                yield f"scope:{scope['scope']['name']}"
                for span in scope["spans"]:
                    values = {each["key"]: each["value"] for each in span.get("attributes", ())}
                    yield from (span["name"], *(f"{span['name']}:{key}" for key in values))
                    if packed := values.get("taillens.steps"):
                        yield from (f"packed:{path}" for path in key_paths(json.loads(packed["stringValue"])))
        for group in export.get("resourceMetrics", ()):
            yield from (metric["name"] for scope in group["scopeMetrics"] for metric in scope["metrics"])


def test_the_probe_has_its_span_attributes_and_metrics(tmp_path):
    file, conditions = tmp_path / "probe.jsonl.gz", {"kv_cache_tokens": 4096}
    with Probe(model="m", engine="e", file=file, conditions=conditions, data_parallel_rank=1) as probe:
        traffic.drive(probe)
    assert probe.dropped == 0
    names = set(probe_names(file))
    assert not missing(RELEASED["probe"]["spans"], names)
    assert not missing(RELEASED["metrics"]["probe"], names)


def test_the_probe_has_its_routes():
    probe = Probe(port=0)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{probe.port}", trust_env=False) as client:
            assert client.get("/metrics").status_code == 200
            for route in ("/v1/traces", "/v1/metrics"):
                cursor = client.get(route).headers["Taillens-Cursor"]
                answer = client.get(route, params={"cursor": cursor})
                assert (answer.status_code, answer.headers["Taillens-More"]) == (200, "0")
    finally:
        probe.close(timeout_s=0.1)
