"""Which text is kept, and how. tests/app/test_privacy.py looks for the rest in a store's bytes."""

import csv
import io

import pytest

from taillens_collectors.core.options import ReadOptions
from taillens_collectors.files import read_uploads
from taillens_data.errors import InputError
from taillens_data.privacy.rows import Filter
from tests.collectors.builders import LiveStore, export, lines, ns, only, read, requests, span, vllm_span
from tests.private_text import ADDRESSES, CREDENTIALS, SENTENCES

IDENTIFIERS = [
    *(
        "eu-west-1",
        "v2.3.1",
        "/v1/chat/completions",
        "meta-llama/Llama-3.1-8B-Instruct",
        "sk-telecom",
        "0.25",
    ),
    *("asia-pacific", "3b29a420-6082-478a-af27-404b9a588c9e", "sglang::request", "2027-01-15T08:00:00Z"),
    *(
        "研发部",
        "智能客服系统",
        "カスタマーサポート",
        "検索チーム",
        "ฝ่ายบริการลูกค้า",
        "고객지원",
        "поддержка",
        "सहायता",
    ),
]
NAMES = [
    *("Acme Corp Customer Support Europe Team", "Équipe de recherche appliquée", "Yahoo!", "我爱我家"),
    *(
        "北京字节跳动科技有限公司",
        "株式会社さくらインターネット",
        "บริษัท ไทยเบฟเวอเรจ จำกัด",
        "claude-sonnet@20250514",
    ),
]


def attributes(given, **options):
    return only(read(export(vllm_span(extra=given)), **options))["attributes"]


def table(**columns):
    file, rows = io.StringIO(), list(zip(*columns.values(), strict=True))
    csv.writer(file).writerows(
        [["latency_ms", *columns], *([500 + n * n, *row] for n, row in enumerate(rows))]
    )
    return file.getvalue()


def column(rows, key):
    return [row["attributes"].get(key) for row in requests(rows)]


@pytest.mark.parametrize("value", IDENTIFIERS)
def test_an_identifier_is_kept_under_any_key(value):
    given = {"feature": value, "部门": value, "tenant": value}
    assert attributes(given) == given


@pytest.mark.parametrize("value", NAMES)
def test_a_name_is_kept_under_a_key_that_is_known_as_a_label(value):
    given = {"tenant.id": value, "app.team": value, "route": value}
    assert attributes(given) == given


@pytest.mark.parametrize("value", [*SENTENCES, *ADDRESSES, *CREDENTIALS, "帮我总结离婚文件", "Jane Doe"])
def test_anything_else_is_dropped_and_its_key_is_named(value):
    rows = read(export(vllm_span(extra={"q": value, "提示词": value, "feature": "chat"})))
    [warning] = rows.warnings
    assert (only(rows)["attributes"], "values under 'q', '提示词' were" in warning) == (
        {"feature": "chat"},
        True,
    )


def test_one_word_is_dropped_where_its_key_says_what_it_is():
    given = {"gen_ai.completion": "Paris", "password": 123456, "access_key_id": "minio", "prompt_bytes": 7}
    assert attributes(given) == {"prompt_bytes": "7"}


def test_a_key_is_named_once_for_all_files():
    rows = read(*(export(vllm_span(name, extra={"q": SENTENCES[0], name: SENTENCES[0]})) for name in "abb"))
    assert [warning.partition(" were")[0] for warning in rows.warnings] == [
        "file: values under 'a', 'q'",
        "file1: values under 'b'",
    ]


@pytest.mark.parametrize("key", ["tenant", "user.id", "session.id"])
def test_requests_can_still_be_grouped_by_a_private_label(key):
    private = [*ADDRESSES, *CREDENTIALS[:3], SENTENCES[1]]
    spans = (vllm_span(f"r{n}", n, extra={key: value}) for n, value in enumerate(private * 2))
    stored = column(read(export(*spans)), key)
    assert stored[: len(private)] == stored[len(private) :]
    assert (len(set(stored) - {None}), set(stored) & set(private)) == (len(private), set())


def test_an_address_is_replaced_inside_a_route_or_an_id():
    given = {"http.route": "/users/jane%40example.com/chat?q=hello", "gen_ai.request.id": "req:203.0.113.7:1"}
    request = only(read(export(vllm_span(extra=given))))
    route, id_parts = request["attributes"]["http.route"].split("/"), request["request_id"].split(":")
    assert [part.partition("-")[0] for part in route] == ["", "users", "email", "chat"]
    assert [part.partition("-")[0] for part in id_parts] == ["req", "ip", "1"]


def test_a_replica_may_be_named_by_its_ip_address():
    pods = ["10.0.0.1:8000", "10.0.0.2:8000", "fd00:1::2"]
    exports = [export(vllm_span(pod), resource={"service.instance.id": pod}) for pod in pods]
    assert {row["replica"] for row in requests(read(*exports))} == {f"unknown_service/{pod}" for pod in pods}
    assert [row["replica"] for row in requests(read(table(server=pods), replica_from="server"))] == pods
    scrape = "".join(f'vllm:num_requests_running{{instance="{pod}"}} 1\n' for pod in pods)
    assert all(
        pod in series for pod, series in zip(pods, read(scrape).samples["series"].to_pylist(), strict=True)
    )


def test_a_listed_key_keeps_its_text_but_no_address():
    given = {"title": SENTENCES[0], "system": "billing", "owner": "ask jane@example.com"}
    kept = attributes(given, labels=list(given))
    assert kept.pop("owner").startswith("ask email-")
    assert kept == {"title": SENTENCES[0], "system": "billing"}
    assert column(read(table(title=SENTENCES), labels=["title"]), "title") == SENTENCES
    with pytest.raises(InputError, match="not a list of keys"):
        ReadOptions(labels="title")


def test_many_other_attributes_do_not_displace_a_label():
    rows = read(export(vllm_span(extra={f"flag{n:02}": "on" for n in range(33)} | {"tenant": "acme"})))
    assert (len(kept := only(rows)["attributes"]), kept["tenant"]) == (33, "acme")
    assert "values under 'flag32' were not kept" in rows.warnings[0]


def test_many_attributes_of_a_gateway_do_not_displace_its_times():
    call = span("POST", -9, 510, {f"flag{n:02}": "on" for n in range(40)}, id="call", trace="r", kind=2)
    rows = read(export(call, vllm_span() | {"parentSpanId": call["spanId"]}))
    assert rows.gateway_calls["start_ns"].to_pylist() == [ns(-9)]


def test_a_column_of_ip_addresses_is_named_as_dropped_and_not_as_numbers():
    [warning] = read(table(client=["203.0.113.7", "198.51.100.123"])).warnings
    assert "values under 'client' were not kept" in warning


def test_a_column_may_hold_a_few_phrases_but_no_sentence():
    units, people = ["Data Science", "Customer Care"] * 6, [f"Jane Doe{n}" for n in range(12)]
    rows = read(table(unit=units, who=people, summary=[SENTENCES[0], "hi"] * 6))
    assert [row["attributes"] for row in requests(rows)] == [{"unit": unit} for unit in units]


def test_many_values_are_judged_like_a_few():
    """Arrow sorts out the plain ones among many, and Python judges a few alone."""
    values = [*IDENTIFIERS, *SENTENCES, *ADDRESSES, *CREDENTIALS]
    spans = [
        vllm_span(value, n, extra=dict.fromkeys(("x", "tenant", "user.id", "prompt"), value))
        for n, value in enumerate([*values, *(f"id-{n}" for n in range(100))])
    ]
    together = read(export(*spans))
    assert requests(together)[: len(values)] == [only(read(export(each))) for each in spans[: len(values)]]
    assert Filter().rows(together) == together


@pytest.mark.parametrize("header", ["TENANT", "Tenant", "Tenant ID", "tenantId", "TENANT.ID"])
def test_a_label_is_known_however_its_column_is_spelled(header):
    [(key, value)] = only(read(table(**{header: ["acme"]})))["attributes"].items()
    assert (key in ("tenant", "tenant_id", "tenant.id"), value) == (True, "acme")


def test_a_waiting_span_gives_the_same_row_as_one_that_did_not_wait():
    given = {"tenant": ADDRESSES[0], "user.id": SENTENCES[1], "q": SENTENCES[0], "feature": "检索"}
    call = export(span(f"POST /users/{ADDRESSES[0]}", -9, 510, given, id="call", trace="r", kind=2))
    served = export(
        vllm_span() | {"parentSpanId": call["resourceSpans"][0]["scopeSpans"][0]["spans"][0]["spanId"]}
    )
    first, last = (only(LiveStore().send(a).send(b).rows()) for a, b in ((call, served), (served, call)))
    assert first == last == only(read(call, served))
    assert list(first["attributes"]) == ["tenant", "user.id", "feature"]


def test_no_warning_quotes_a_value():
    statuses = table(status=[*["ok"] * 9, ADDRESSES[0], "请总结我的离婚文件", "throttled"])
    others = lines(export(span(SENTENCES[0], 0, 1), span(f"GET /{ADDRESSES[0]}", 0, 1, trace="other")))
    said = " ".join(read_uploads([("a", statuses.encode()), ("b", others)]).rows.warnings)
    assert ("'throttled'" in said, "no inference request" in said) == (True, True)
    assert not any(text in said for text in (ADDRESSES[0], "离婚", "divorce"))
