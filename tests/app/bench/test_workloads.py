import gzip

import pytest

from taillens.bench.workloads import read_workload
from taillens_data.errors import InputError

AZURE = """TIMESTAMP,ContextTokens,GeneratedTokens
2024-03-01 23:59:59.5000000,300,40
2024-03-02 00:00:01.2500000,20,2

2024-03-02 00:09:00.0000000,50,5
"""
MOONCAKE = """{"timestamp": 1000, "input_length": 1100, "output_length": 30, "hash_ids": [0, 1, 2]}
{"timestamp": 1500, "input_length": 700, "output_length": 1, "hash_ids": [0, 3]}
"""


@pytest.mark.parametrize(
    "data",
    [
        AZURE.encode(),
        AZURE.replace("\n", "\r\n").encode("utf-8-sig"),
        AZURE.replace(",", ";").encode("utf-16"),
        gzip.compress(AZURE.replace("0000,", "0000+00:00,").encode()),
        ("Requests, March\n" + AZURE.replace("ContextTokens", " context tokens")).encode(),
        AZURE.replace(",300,40", ",300.0,4e1").encode(),
        "\n".join(AZURE.splitlines()[line] for line in (0, 4, 2, 1)).encode(),
    ],
    ids=["plain", "bom-crlf", "utf16-semicolons", "gzip-zoned", "titled", "floats", "newest-first"],
)
def test_an_azure_trace_however_saved(tmp_path, data):
    (tmp_path / "trace").write_bytes(data)
    planned = [each.scaled(0.1) for each in read_workload(tmp_path / "trace", 60)]
    assert planned[2].at_s > 60
    assert [(r.at_s, r.prompt_tokens, r.output_tokens) for r in planned[:2]] == [(0, 30, 4), (1.75, 2, 1)]


def test_a_mooncake_trace_keeps_its_shared_prefixes(tmp_path):
    (tmp_path / "trace").write_text(MOONCAKE)
    planned = [each.scaled(0.25) for each in read_workload(tmp_path / "trace", 60)]
    first, second = (request.prompt(0, 1000) for request in planned)
    assert (planned[1].at_s, len(first), len(second)) == (0.5, 275, 175)
    assert first[:128] == second[:128]
    assert first[128:140] != second[128:140]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "holds no requests"),
        (b"a,b\n1,2\n", "holds no requests: give an Azure trace"),
        (AZURE.replace("20,2", "-20,2").encode(), "line 3: ContextTokens is '-20'"),
        (AZURE.replace("20,2", "20.000,2").encode(), "line 3: ContextTokens is '20.000'"),
        (AZURE.replace("20,2", "20,000,2").encode(), "line 3: it has 4 cells"),
        (MOONCAKE[:-30].encode(), "line 2: it is not a whole JSON"),
        (MOONCAKE.replace("1500", "NaN").encode(), "line 2: timestamp is nan"),
        (gzip.compress(AZURE.encode())[:30], "cannot be read"),
        (b"\x80\x81", "holds no requests"),
    ],
    ids=["empty", "other-columns", "negative", "point", "comma", "cut-line", "nan", "cut-gzip", "binary"],
)
def test_a_bad_workload_is_named(tmp_path, data, message):
    (tmp_path / "trace").write_bytes(data)
    with pytest.raises(InputError, match=message):
        read_workload(tmp_path / "trace", 60)
