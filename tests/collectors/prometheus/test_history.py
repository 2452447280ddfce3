import base64

import httpx
import pytest

from taillens_collectors.files import read_uploads
from taillens_collectors.prometheus.client import Client, base_url
from taillens_collectors.prometheus.credentials import BASIC_AUTH, TOKEN
from taillens_collectors.prometheus.following import SETTLE_MS, Follower
from taillens_collectors.prometheus.history import read_history, why_empty
from taillens_collectors.prometheus.selectors import parse_selector
from taillens_data.errors import InputError
from taillens_data.joins.targets import target_of
from tests.collectors.prometheus.fake import START_MS, URL, FakePrometheus, failure, length_ms

RUNNING, DONE = "vllm:num_requests_running", "vllm:request_success_total"
HOUR = range(15, 3601, 15)
END_MS = START_MS + 3_600_000


@pytest.fixture
def server(monkeypatch):
    return FakePrometheus(monkeypatch)


def read(selector=None, **more):
    with Client(URL) as client:
        return read_history(client, parse_selector(selector), START_MS, END_MS, **more).rows


def seconds(samples):
    return [(time_ns // 10**6 - START_MS) / 1000 for time_ns in samples["time_ns"].to_pylist()]


def in_order(samples):
    return samples.sort_by([(name, "ascending") for name in samples.column_names]).to_pylist()


def test_the_rows_are_the_file_readers(server):
    for pod, times in (("a", HOUR[:100]), ("b", HOUR[80:])):  # one pod goes, and another comes
        server.add(RUNNING.replace(":", "_"), times, pod=pod)
        server.add("vllm:kv_cache_usage_perc", times, lambda second: "NaN" if second % 2 else 0.5, pod=pod)
        server.add("DCGM_FI_DEV_FB_USED", times, pod="dcgm", exported_pod=pod, gpu="0")
        server.add("DCGM_FI_DEV_FB_FREE", times, pod="dcgm", exported_pod=pod, gpu="0")
        server.add("vllm:e2e_request_latency_seconds_bucket", times, pod=pod, le="+Inf")
        for reason in ("stop", "length", "abort"):
            server.add(DONE, times, lambda second: second % 900, pod=pod, finished_reason=reason)
    server.add("node_load1", HOUR)
    lines = [
        f"{name}{{{','.join(f'{key}={value!r}' for key, value in labels)}}} {value} {ms}\n".replace("'", '"')
        for ((_, name), *labels), scrapes in server.stored.items()
        for ms, value in scrapes.items()
    ]
    samples = read().samples
    assert in_order(samples) == in_order(read_uploads([("m.prom", "".join(lines).encode())]).rows.samples)
    assert set(samples["series"].to_pylist()) == {"pod=a", "pod=b", "pod=a,gpu=0", "pod=b,gpu=0"}
    completed = [row["value"] for row in samples.to_pylist() if row["name"] == "completed_total"]
    assert completed[58:61] == [2 * 885, 0, 2 * 15]  # two reasons are summed, and the reset is kept


@pytest.mark.parametrize(
    "refusal",
    [
        failure(422, "execution", "query processing would load too many samples into memory"),
        failure(503, "timeout", "query timed out in expression evaluation"),
        httpx.Response(504, text="<html>Gateway Time-out</html>"),
        httpx.ReadTimeout("timed out"),
    ],
)
def test_a_query_that_is_too_large_is_split_and_no_scrape_is_lost_or_repeated(server, refusal):
    def interfere(_, fields):
        if length_ms(fields) > 100_000 and isinstance(refusal, Exception):
            raise refusal
        return (
            httpx.Response(refusal.status_code, content=refusal.content) if length_ms(fields) > 1e5 else None
        )

    server.add(RUNNING, HOUR)
    server.interfere, shares = interfere, []
    assert seconds(read(progress=lambda _, done, total: shares.append(done / total)).samples) == list(HOUR)
    assert shares == sorted(shares)
    assert shares[0] < 0.1 < shares[-1] == 1


def test_a_reply_that_is_too_large_is_split(server, monkeypatch):
    monkeypatch.setattr("taillens_collectors.prometheus.client.MAX_REPLY_BYTES", 1000)
    server.add(RUNNING, HOUR)
    assert seconds(read().samples) == list(HOUR)


def test_it_gives_up_on_a_server_that_always_times_out(server):
    server.add(RUNNING, HOUR)
    server.interfere = lambda _, fields: failure(503, "timeout", "timed out") if length_ms(fields) else None
    with pytest.raises(InputError, match=r"timed out.*--selector"):
        read()
    assert len(server.requests) == 5


def test_a_busy_server_is_asked_again(server):
    server.add(RUNNING, HOUR)
    server.interfere = lambda *_: httpx.Response(429) if len(server.requests) % 3 else None
    assert seconds(read().samples) == list(HOUR)
    server.interfere = lambda *_: httpx.Response(503, text="Service Unavailable")
    with pytest.raises(InputError, match="answered 503"):
        read()


def test_too_many_values_are_refused_after_the_first_query(server, monkeypatch):
    monkeypatch.setattr("taillens_collectors.prometheus.history.MAX_VALUES", 200)
    server.add(RUNNING, HOUR)
    with pytest.raises(InputError, match="shorter window"):
        read()
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    "reply",
    [
        httpx.Response(200, text="<!doctype html><title>Grafana</title>"),
        httpx.Response(404, json={"detail": "Not Found"}),
        httpx.Response(200, json={"status": "success", "data": {"id": 1}}),
        httpx.Response(200, content=b'{"status": "\xff"}'),
    ],
)
def test_a_reply_that_is_not_prometheuss(server, reply):
    server.interfere = lambda *_: reply
    with pytest.raises(InputError, match=r"not as Prometheus's API does.*path prefix"):
        read()


def test_warnings_are_passed_on_once(server):
    server.add(RUNNING, HOUR)
    server.add("vllm:e2e_request_latency_seconds", HOUR)
    server.warnings = ["store eu-1 is unavailable"]
    partial, native = read().warnings
    assert "may be missing: store eu-1 is unavailable" in partial
    assert "vllm:e2e_request_latency_seconds as native histograms" in native


def test_an_empty_reply_says_what_was_looked_for_and_what_is_there(server):
    def why(selector=None):
        assert not read(selector).samples
        with Client(URL) as client:
            return why_empty(client, parse_selector(selector), START_MS, END_MS)

    assert f"such as {RUNNING}, nor any other" in why()
    for name in ("node_load1", "node_load5", "up"):
        server.add(name, HOUR)
    assert "only node_load*, up" in why()
    server.add(RUNNING, [-7200], job="old")
    assert f"It has {RUNNING}, but at other times" in why()
    server.add(RUNNING, HOUR, job="vllm", pod="a")
    assert why("job=vlm,team=x").endswith(
        '{job="vlm",team="x"}. They have job = vllm; no label team; pod = a.'
    )


def test_an_engine_that_two_targets_give_counts_once(server):
    for site, times in (("east", HOUR), ("west", [second + 1 for second in HOUR[:-1]]), ("north", HOUR)):
        target = {"job": "vllm", "instance": "localhost:8000", "site": site}
        server.add("up", times, **target)
        server.add(DONE, times, finished_reason="stop", **target)
    rows = read()
    assert seconds(rows.samples) == rows.samples["value"].to_pylist() == list(HOUR)
    assert '{site="east"} was read, and {site="north"} was left out, and 1 more' in rows.warnings[0]
    assert read("site=west").warnings == ()


def test_targets_that_follow_one_another_are_one_series(server):
    server.add(RUNNING, HOUR[:100], job="old", pod="a")
    server.add(RUNNING, HOUR[100:], job="new", pod="a")
    rows = read()
    assert (seconds(rows.samples), rows.warnings) == (list(HOUR), ())


@pytest.mark.parametrize(
    ("labels", "series"),
    [
        ({"instance": "collector:8889", "exported_instance": "gpu-1:8000"}, "instance=gpu-1:8000"),
        ({"instance": "gpu-1:8889", "exported_instance": "localhost:8000"}, "instance=gpu-1:8889"),
        ({"pod": "x", "exported_pod": "y", "exported_exported_pod": "z"}, "pod=z"),
        ({"kubernetes_pod_name": "a", "engine": "vllm", "exported_engine": "0"}, "pod=a,engine=0"),
    ],
)
def test_a_series_own_labels_win_over_its_targets(server, labels, series):
    server.add(RUNNING, [15], **labels)
    assert read().samples["series"].to_pylist() == [series]


@pytest.mark.parametrize("instances", [("a", "b"), ("localhost:8000",) * 2])
def test_pods_of_one_name_in_two_namespaces_are_two_replicas(server, instances):
    for namespace, instance in zip(("prod", "staging"), instances, strict=True):
        server.add(RUNNING, HOUR, pod="vllm-0", namespace=namespace, instance=instance)
    server.add(RUNNING, HOUR, pod="vllm-1", namespace="prod", instance="c")
    rows = read()
    pods = {target_of(each) for each in rows.samples["series"].to_pylist()}
    assert (pods, rows.warnings) == ({"vllm-0.prod", "vllm-0.staging", "vllm-1"}, ())


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("prom:9090", "http://prom:9090"),
        (" https://host/a/prometheus/ ", "https://host/a/prometheus"),
        ("http://host/prom/graph?g0.expr=up", "http://host/prom"),
        ("http://[::1]:9090/api/v1/query", "http://[::1]:9090"),
    ],
)
def test_urls_as_people_paste_them(given, meant):
    assert str(base_url(given)) == meant


@pytest.mark.parametrize(
    "url", ["", "http://me:hunter2@host", "me:hunter2/@host", "host?key=hunter2", "ftp://a"]
)
def test_a_bad_url_is_refused_and_not_repeated(url):
    with pytest.raises(InputError) as refused:
        base_url(url)
    assert "hunter2" not in str(refused.value)


def test_selectors_with_and_without_their_quotes():
    assert parse_selector(r"""{ a = "x,\"y", b!~'z', c=~v\d.*, }""") == (
        r'a="x,\"y"',
        "b!~'z'",
        r'c=~"v\\d.*"',
    )
    for text in ("prod", 'a="b"} or {c="d"', "a=", "up{a=b}"):
        with pytest.raises(InputError, match="not a label selector"):
            parse_selector(text)


def test_credentials_are_sent_and_never_shown(server, monkeypatch, tmp_path):
    (tmp_path / "token").write_text("s3cret-token\r\n", encoding="utf-8-sig")
    monkeypatch.setenv(f"{TOKEN}_FILE", str(tmp_path / "token"))
    server.interfere = lambda request, _: failure(400, "bad_data", request.headers["authorization"])
    with pytest.raises(InputError, match=r"refused a query \(Bearer …\)"):
        read()
    assert server.requests[-1].headers["authorization"] == "Bearer s3cret-token"

    monkeypatch.setenv(BASIC_AUTH, "me:pass:word")
    with pytest.raises(InputError, match="unset one"):
        read()
    monkeypatch.delenv(f"{TOKEN}_FILE")
    server.interfere = lambda *_: httpx.Response(302, headers={"location": "http://127.0.0.1:8/login?key=k"})
    with pytest.raises(InputError, match=r"redirects to http://127.0.0.1:8/login, which is not followed"):
        read()
    assert (
        server.requests[-1].headers["authorization"] == f"Basic {base64.b64encode(b'me:pass:word').decode()}"
    )
    assert {request.url.port for request in server.requests} == {9}

    monkeypatch.delenv(BASIC_AUTH)
    server.interfere = lambda *_: httpx.Response(401)
    with pytest.raises(InputError, match=f"needs credentials; set {TOKEN}"):
        read()
    monkeypatch.setenv(TOKEN, "s3cret\ntoken")
    with pytest.raises(InputError, match="one line") as refused:
        read()
    assert "s3cret" not in str(refused.value)


def test_a_follower_gives_each_scrape_once_however_late_it_is_stored(server):
    got = []

    def poll_at(second, store=True):
        server.now_ms = START_MS + second * 1000 + SETTLE_MS
        poll = follower.poll()
        if store:
            got.extend(zip(poll.rows.samples["series"].to_pylist(), seconds(poll.rows.samples), strict=True))
            follower.acknowledge(poll)
        return poll

    with Client(URL) as client:
        follower = Follower(client, (), None, backfill_ms=60_000, longest_gap_ms=10**9)
        server.add(RUNNING, range(15, 61, 15), pod="a")
        poll_at(60, store=False)
        poll_at(61)
        server.add(RUNNING, range(15, 91, 15), pod="b")  # a slow target, or a new one
        assert poll_at(90).problem is None
        assert "no scrape of an engine" in poll_at(600).problem  # remote write is down, and then catches up
        for pod in "ab":
            server.add(RUNNING, HOUR, pod=pod)
        assert [poll_at(3600).is_behind for _ in range(5)] == [True] * 4 + [False]
    assert sorted(got) == [(f"pod={pod}", second) for pod in "ab" for second in HOUR]


def test_a_follower_asks_again_for_one_target_whose_scrapes_came_late(server):
    got = set()
    with Client(URL) as client:
        follower = Follower(client, (), None, backfill_ms=60_000, longest_gap_ms=10**9)
        for second in range(60, 1501, 60):
            for pod in "a" if 300 < second < 1200 else "ab":
                server.add(RUNNING, range(15, second + 1, 15), pod=pod)
            server.now_ms = START_MS + second * 1000 + SETTLE_MS
            follower.acknowledge(poll := follower.poll())
            got |= set(zip(poll.rows.samples["series"].to_pylist(), seconds(poll.rows.samples), strict=True))
    assert got == {(f"pod={pod}", second) for pod in "ab" for second in range(15, 1501, 15)}
    assert poll.position.partial_ms is None
