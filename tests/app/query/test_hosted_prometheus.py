"""Mimir, Thanos and Google's managed Prometheus, as mocks of their refusals; and windows that are long."""

import logging
from dataclasses import replace

import httpx
import pytest

import taillens as package
from taillens.base.config import load_config
from taillens_collectors.prometheus.credentials import HEADERS
from taillens_collectors.prometheus.following import SETTLE_MS
from taillens_data.errors import InputError, NoDataError
from taillens_data.window import Window
from tests.app.dashboard.pages import Site
from tests.app.query.test_prometheus import HOUR, RUNNING, at, follow
from tests.collectors.prometheus.fake import START_MS, URL, FakePrometheus, failure, length_ms

TENANT = "s3cret-tenant"
WINDOW = {"since": at(0), "until": at(3600)}


@pytest.fixture
def server(monkeypatch):
    server = FakePrometheus(monkeypatch)
    server.now_ms = START_MS + 3_600_000 + SETTLE_MS
    for name in (RUNNING, "vllm:prompt_tokens_total", "up"):
        server.add(name, HOUR, job="vllm", pod="a")
    return server


def load(**more):
    return package.load(prometheus=URL, **WINDOW | more)


def mimir(request, _):
    return None if request.headers.get("x-scope-orgid") == TENANT else httpx.Response(401, text="no org id")


def test_mimir_is_sent_its_tenant_from_python_a_flag_and_the_environment(server, taillens, monkeypatch):
    server.interfere = mimir
    with pytest.raises(InputError, match="--prometheus-header 'X-Scope-OrgID"):
        load()
    assert len(load(prometheus_headers={"X-Scope-OrgID": TENANT}).samples) == 2 * len(HOUR)
    flags = ["--prometheus", URL, "--since", at(0), "--until", at(3600)]
    for command in ("diagnose", "import"):
        done = taillens(command, *flags, "--prometheus-header", f"X-Scope-OrgID: {TENANT}", "--json")
        assert (done.status, TENANT in done.out + done.err) == (0, False)
    monkeypatch.setenv(HEADERS, f"X-Other: 1\n\nX-Scope-OrgID={TENANT}\n")
    assert len(load().samples) == 2 * len(HOUR)


def test_a_server_sends_the_headers_of_its_settings_and_keeps_them_nowhere(server, store, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    settings = tmp_path / "taillens.toml"
    settings.write_text(f'[sources]\nprometheus = "{URL}"\nprometheus_headers = ["X-Scope-OrgID: {TENANT}"]')
    server.interfere = mimir
    follow(replace(Site(store).services, config=load_config(settings)), ticks=2)
    assert store.read("live", Window()).samples.num_rows > 100
    files = [each.read_bytes() for each in store.folder.glob("*.json")]
    assert any(URL.encode() in each for each in files)
    assert not any(TENANT.encode() in each for each in (*files, caplog.text.encode()))


@pytest.mark.parametrize(
    "header", [f"X-Key: {TENANT}", TENANT, f"X-Key: {TENANT}\r\nHost: b", f"X: é{TENANT}"]
)
def test_no_error_repeats_a_header(server, header):
    server.interfere = lambda request, _: failure(400, "bad_data", f"bad key '{request.headers['x-key']}'")
    with pytest.raises(InputError, match=r"bad key '…'|one line of ASCII") as refused:
        load(prometheus_headers=[header])
    assert TENANT not in str(refused.value)


def test_a_service_that_refuses_patterns_of_names_gives_the_same_rows(server):
    def google(request, fields):
        if "__name__=~" in fields.get("query", "") + fields.get("match[]", ""):
            refused.append(request)
            return failure(400, "bad_data", "=~ is an unsupported matchtype for the __name__ label")
        return None

    expected, refused = load().samples, []
    server.interfere = google
    assert load().samples.equals(expected)
    assert len(refused) == 1
    with pytest.raises(NoDataError, match="They have pod = a"):
        load(selector="pod=b")


@pytest.mark.parametrize(
    ("mark", "said"),
    [({"warnings": ["store eu-1 is down"]}, "store eu-1 is down"), ({"isPartial": True}, "is partial")],
)
@pytest.mark.parametrize("lasts", [False, True])
def test_a_partial_reply_is_asked_for_again_and_else_is_said(server, mark, said, lasts):
    def partial(_, fields):
        if length_ms(fields) and (lasts or fields["time"] not in asked):
            asked.add(fields["time"])
            return httpx.Response(200, json={"status": "success", "data": {"result": []}} | mark)
        return None

    server.interfere, asked = partial, set()
    if lasts:
        with pytest.raises(NoDataError, match=f"were partial.*may be missing: .*{said}"):
            load()
    else:
        assert (len((trace := load()).samples), trace.rows.warnings) == (2 * len(HOUR), ())


def test_a_fleet_that_grows_in_a_long_window_gets_a_coarser_grid(server, monkeypatch):
    monkeypatch.setattr("taillens_collectors.prometheus.history.MAX_VALUES", 300)
    shares = []
    trace = load(progress=lambda _, done, total: shares.append(done / total))
    assert "one every 1 min was read" in trace.rows.warnings[0]
    assert (len(trace.samples), len(shares) > 1, shares[-1]) == (2 * 60, True, 1)
    for pod in "bcdefghi":
        server.add(RUNNING, HOUR[40:], job="vllm", pod=pod)
    trace = load()
    assert "one every 5 min was read" in trace.rows.warnings[0]
    assert trace.samples["series"].nunique() == 9
    monkeypatch.setattr("taillens_collectors.prometheus.history.MAX_VALUES", 10)
    with pytest.raises(InputError, match="give a shorter window"):
        load()
