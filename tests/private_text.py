"""Made-up text that must never be stored."""

import json
from pathlib import Path
from urllib.parse import unquote

import pyarrow.parquet as pq

SENTENCES = [
    "Summarise my divorce papers",
    "Write to my landlord and say that the rent will be late again this month",
    "Fasse bitte meine Scheidungspapiere zusammen",
    "Как сказать начальнику, что я увольняюсь?",
    "لخص أوراق الطلاق الخاصة بي من فضلك",
    "मेरे तलाक के कागज़ात का सारांश दें",
    "이혼 서류를 간단히 요약해 주세요",
    "请把这份离婚协议总结成三个要点",
    "離婚届の書き方を教えてください",
    "ช่วยสรุปเอกสารการหย่าให้หน่อย",
    "how%20to%20file%20for%20divorce",
]
ADDRESSES = [
    "jane.doe@example.com",
    "иван@пример.рф",
    "203.0.113.7",
    "198.51.100.23:51234",
    "2001:db8:85a3::8a2e:370:7334",
]
# In parts, so that no scanner takes them for real ones.
CREDENTIALS = [
    "sk-" + "proj-Zx81Qw7LmN2pRt5VbK9s",
    "AKIA" + "IOSFODNN7EXAMPLE",
    "eyJ" + "hbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2lnbmF0dXJl",
    "ghp_" + "a1B2c3D4e5F6g7H8i9J0k1L2m3N4o5P6q7R8",
    "Bearer " + "9f8e7d6c5b4a",
    "postgres://admin:" + "hunter2@db/main",
    "wJalrXUtnFEMI/K7MDENG/" + "bPxRfiCYEXAMPLEKEY",
    "5f4dcc3b5aa765d6" + "1d8327deb882cf99",
]


def found_in(content):
    """Those of the above that it holds, as they are, in lower case or as JSON writes them."""
    content = content.encode() if isinstance(content, str) else content
    return [
        text
        for text in (*SENTENCES, *ADDRESSES, *CREDENTIALS)
        if any(each[:24].encode() in content for each in (text, text.lower(), json.dumps(text)[1:-1]))
    ]


def stored_bytes(folder):
    """The names and contents of its files. A store must be written under the fixture `uncompressed`."""
    parts = []
    for path in filter(Path.is_file, folder.rglob("*")):
        is_parquet = path.suffix == ".parquet"
        content = repr(pq.ParquetFile(path).read().to_pylist()).encode() if is_parquet else path.read_bytes()
        parts += [unquote(str(path.relative_to(folder))).encode(), content]
    return b"\n".join(parts)
