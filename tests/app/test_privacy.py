"""Private text is planted under random keys of each source, and looked for in all that comes out."""

import csv
import gzip
import io
import json
import random
import re
import string

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from taillens.base.config import load_config
from taillens.server.ingest import Ingest
from taillens.server.monitoring import Monitor
from taillens_collectors.receivers.exports import Export, Telemetry
from taillens_data import recordings
from taillens_data.store import Store
from tests.app.bench.fake_server import serving, write_workload
from tests.collectors import examples
from tests.collectors.builders import DATA, any_value, export, lines, pairs, protobuf, span, vllm_span
from tests.collectors.dialects import test_tgi
from tests.private_text import ADDRESSES, CREDENTIALS, SENTENCES, found_in, stored_bytes

pytestmark = pytest.mark.usefixtures("uncompressed")

PRIVATE = [*SENTENCES, *ADDRESSES, *CREDENTIALS]
KNOWN_KEYS = ["user.email", "summary", "q", "app.title", "提示词", "x-forwarded-for", "access_key_id"]
LABEL = "标签-kept"  # shows that a search of the same bytes finds what was stored


def planted(draw):
    keys = [
        "".join(draw.choices(string.ascii_letters + "._-键名поле", k=draw.randint(5, 12))) for _ in range(6)
    ]
    given = {key: draw.choice(PRIVATE) for key in (*keys, *KNOWN_KEYS)}
    labels = {key: draw.choice(ADDRESSES) for key in ("tenant", "user.id", "session.id")}
    route = {"http.route": f"/users/{draw.choice(ADDRESSES)}?q={draw.choice(SENTENCES)}"}
    return given | labels | route | {draw.choice(PRIVATE): "as-a-key", "feature": LABEL}


def with_text(otlp, draw):
    """In each place of an export that can hold text."""
    otlp = json.loads(json.dumps(otlp))
    for group in otlp["resourceSpans"]:
        group["resource"]["attributes"] += pairs(planted(draw) | {"taillens.condition.owner": ADDRESSES[0]})
        for each in (each for scoped in group["scopeSpans"] for each in scoped["spans"]):
            nested = {"kvlistValue": {"values": pairs(planted(draw))}}
            each["attributes"] = [*each.get("attributes", ()), *pairs(planted(draw))]
            each["attributes"] += [
                {"key": "map", "value": nested},
                {"key": "list", "value": any_value(PRIVATE)},
            ]
            event = {"name": draw.choice([*PRIVATE, "log"]), "attributes": pairs(planted(draw))}
            each["events"] = [*each.get("events", ()), event]
            each["status"] = each.get("status", {}) | {"message": draw.choice(PRIVATE)}
            each["traceState"] = f"user={draw.choice(ADDRESSES)}"
    return otlp


def exports(draw):
    """Every dialect, a gateway above a request, and a gateway's other traffic."""
    call = span(f"POST /users/{ADDRESSES[0]}", -9, 510, id="call", trace="r", kind=2)
    named = {"gen_ai.request.id": f"req/{draw.choice(PRIVATE[:-2])}", "gen_ai.request.model": ADDRESSES[0]}
    reason = {"gen_ai.response.finish_reasons": [draw.choice(SENTENCES)]}
    sglang = gzip.decompress((DATA / "sglang.jsonl.gz").read_bytes()).splitlines()
    given = [
        export(call),
        export(vllm_span(extra=named | reason) | {"parentSpanId": call["spanId"]}),
        export(
            vllm_span("trtllm", extra={"gen_ai.request.id": 7, "gen_ai.latency.time_in_model_prefill": None})
        ),
        export(*(span(text, 0, 5, trace=text, kind=2) for text in PRIVATE)),
        export(span(draw.choice(SENTENCES), 0, 9, {"gen_ai.operation.name": "chat"} | reason, trace="genai")),
        export(span("prefill", 1, 5, parent="root"), span(SENTENCES[0], 0, 9, id="root")),
        export(test_tgi.ROOT, *test_tgi.BELOW, resource=test_tgi.ROUTER),
        *map(json.loads, sglang),
    ]
    return [with_text(each, draw) for each in given]


def files(draw):
    one = planted(draw)
    rows = [
        {"id": text, "latency_ms": 500 + n * n, "status": "ok", "error": None} | one | {"note": text}
        for n, text in enumerate(PRIVATE[:-2] * 3)
    ]
    rows += [rows[0] | {key: text} for key in ("status", "error") for text in PRIVATE[:-2]]
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    pq.write_table(pa.Table.from_pylist(rows), parquet := io.BytesIO())
    [jaeger], (header, line, footer) = examples.JAEGER["spans"], examples.TAILLENS_BENCH
    tags = [{"key": key, "value": value} for key, value in planted(draw).items()]
    error = {"code": draw.choice(SENTENCES), "message": draw.choice(PRIVATE)}
    labels = f'model_name="{ADDRESSES[0]}",user="{ADDRESSES[2]}",q="{SENTENCES[0]}"'
    return {
        "spans.jsonl": lines(*exports(draw)),
        "jaeger.json": lines(examples.JAEGER | {"spans": [jaeger | {"tags": jaeger["tags"] + tags}]}),
        "zipkin.json": lines([examples.ZIPKIN | {"tags": examples.ZIPKIN["tags"] | planted(draw)}]),
        "console.json": json.dumps(examples.CONSOLE | {"attributes": examples.ATTRIBUTES | one}, indent=4),
        "table.csv": text.getvalue(),
        "table.jsonl": lines(*(row | {"nested": {"list": PRIVATE, **one}} for row in rows)),
        "table.parquet": parquet.getvalue(),
        "bench.jsonl": lines(header, line | {"attributes": one}, line | {"outcome": SENTENCES[0]}, footer),
        "aiperf.jsonl": lines(examples.AIPERF, examples.AIPERF | {"error": error}),
        "llmperf.json": lines([examples.LLMPERF, examples.LLMPERF | {"error_code": error["code"]}]),
        "sglang.jsonl": lines(examples.SGLANG_LOG | {"id": ADDRESSES[0], "finish_reason": SENTENCES[1]}),
        "metrics.prom": f"vllm:num_requests_running{{{labels}}} 1 1800000000000\n",
    }


@pytest.mark.parametrize("seed", range(2))
def test_nothing_private_is_stored_of_a_file(seed, taillens, tmp_path):
    said = ""
    for name, content in files(random.Random(seed)).items():
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        done = taillens("import", tmp_path / name, "--data-dir", tmp_path / "store")
        assert done.status == 0, done.err
        said += done.out + done.err
    stored = stored_bytes(tmp_path / "store")
    assert (found_in(stored), found_in(said), LABEL.encode() in stored) == ([], [], True)


@pytest.mark.parametrize("seed", range(2))
def test_nothing_private_is_stored_or_logged_of_live_spans(seed, tmp_path, caplog):
    draw = random.Random(seed)
    draw.shuffle(sent := exports(draw))
    with Store(tmp_path) as store, (ingest := Ingest(store, load_config(None, {}), Monitor())).running():
        for number, each in enumerate(sent):
            body = lines(each) if number % 2 else protobuf(each)
            assert ingest.receive(Export(Telemetry.TRACES, body, is_json=bool(number % 2))).rejected == 0
        assert store.expire_pending(0, 10**6) > len(PRIVATE)
        stored = stored_bytes(tmp_path)  # with the write-ahead log, which has the spans that no longer wait
    stored += stored_bytes(tmp_path)
    assert (found_in(stored), found_in(caplog.text), LABEL.encode() in stored) == ([], [], True)
    named = [key for line in caplog.messages for key in re.findall(r"'(.+?)'", line)]
    assert len(named) == len(set(named)) > 0


def test_the_search_finds_a_sentence_under_a_key_that_the_server_lists(tmp_path):
    config = load_config(None, {"sources.labels": ["q"]})
    with Store(tmp_path) as store, (ingest := Ingest(store, config, Monitor())).running():
        spans = (vllm_span(f"r{n}", extra={"q": text}) for n, text in enumerate(SENTENCES * 20))
        ingest.receive(Export(Telemetry.TRACES, protobuf(export(*spans))))
    assert found_in(stored_bytes(tmp_path)) == SENTENCES


@pytest.mark.slow
def test_no_report_or_notice_names_private_text_as_the_culprit(taillens, tmp_path):
    recorded = gzip.decompress((recordings.FOLDER / "mixed-8192" / "spans.jsonl.gz").read_bytes())
    given, text = [json.loads(line) for line in recorded.splitlines()], pairs(planted(random.Random(0)))
    groups = (group for each in given for group in each["resourceSpans"])
    for each in (each for group in groups for scoped in group["scopeSpans"] for each in scoped["spans"]):
        [prompt] = (pair["value"] for pair in each["attributes"] if pair["key"].endswith("prompt_tokens"))
        each["attributes"] += text if int(prompt["intValue"]) > 4000 else []
    (spans := tmp_path / "spans.jsonl").write_bytes(lines(*given))
    report = taillens("diagnose", spans, "--html", tmp_path / "report.html")
    notices = taillens("alerts", "replay", spans)
    for said in (report.out + report.err, (tmp_path / "report.html").read_text(), notices.out + notices.err):
        assert (found_in(said), LABEL in said) == ([], True), said[-2000:]


def test_bench_writes_nothing_private_that_the_server_says(taillens, tmp_path):
    def answer(call):
        call.start()
        call.event({"id": ADDRESSES[0], "choices": [{"text": SENTENCES[0], "finish_reason": SENTENCES[1]}]})

    labels = f'instance="10.0.0.5:8000",client="{ADDRESSES[2]}",q="{SENTENCES[0]}"'
    workload, out = write_workload(tmp_path / "load.jsonl", [(0, 30, 5)]), tmp_path / "out"
    with serving(answer, pages={"/metrics": f"vllm:num_requests_running{{{labels}}} 3\n"}) as server:
        assert taillens("bench", server.url, "--workload", workload, "--out", out).status == 0
    written = (out / "requests.jsonl").read_bytes() + gzip.decompress((out / "metrics.prom.gz").read_bytes())
    assert (found_in(written), b'"id":"email-' in written, b"10.0.0.5:8000" in written) == ([], True, True)
