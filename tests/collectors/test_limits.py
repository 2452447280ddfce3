"""A small file that unpacks into something absurd gets one sentence, and a repetitive real one is read."""

import gzip
import io
import random
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from taillens_collectors.files import read_uploads
from taillens_collectors.formats import tables
from taillens_data.errors import InputError
from tests.collectors.builders import framed, read
from tests.collectors.test_archives import tarred, workbook, zipped

HEADER = b"ttft_ms,latency_ms\n1,5\n"
SPREADSHEET = b"http://schemas.openxmlformats.org/spreadsheetml/2006/main"


def repeated(start, unit, megabytes=200):
    return zstandard.compress(start) + zstandard.compress(unit * (2**22 // len(unit))) * (megabytes // 4)


def parquet(columns, **options):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file, compression="zstd", store_schema=False, **options)
    return file.getvalue()


def sheet_with(rows, strings=b""):
    with zipfile.ZipFile(io.BytesIO(workbook(A=[["latency_ms", "tenant"], [5, 1]]))) as book:
        parts = {name: book.read(name) for name in book.namelist()}
    sheet = "xl/worksheets/sheet2.xml"
    parts[sheet] = parts[sheet].replace(b"</sheetData>", rows + b"</sheetData>")
    kind = b"application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    listed = b'<Override PartName="/xl/sharedStrings.xml" ContentType="%s"/></Types>' % kind
    parts["[Content_Types].xml"] = parts["[Content_Types].xml"].replace(b"</Types>", listed)
    return zipped(parts | {"xl/sharedStrings.xml": b'<sst xmlns="%s">%s</sst>' % (SPREADSHEET, strings)})


ABSURD = {
    "commas": (lambda: repeated(HEADER + b"2,6", b","), "values"),
    "rows": (lambda: repeated(HEADER, b"100.5,2000.25\n"), "rows|values"),
    "empty lines": (lambda: repeated(HEADER, b"\n"), "values"),
    "a long line": (lambda: repeated(HEADER, b"x"), "bytes"),
    "an open quote": (lambda: repeated(HEADER + b'2,"', b"x" * 999 + b"\n"), "row of over"),
    "objects": (lambda: repeated(b'{"resourceSpans":[', b"{},"), "values"),
    "objects, not packed": (lambda: b'{"resourceSpans":[' + b"{}," * 2_000_000 + b"{}]}", "nearly empty"),
    "depth": (lambda: repeated(b"", b"["), "values"),
    "spans": (lambda: repeated(b"\x0a\xff\xff\xff\x7f\x12\xf0\xff\xff\x7f", b"\x12\x00"), "values"),
    "a packed message": (lambda: framed(repeated(b"\x0a", b"\x12\x00")), "values"),
    "packed twice": (lambda: gzip.compress(repeated(HEADER, b"x")), "bytes"),
    "in a zip": (lambda: zipped({"a.zst": repeated(HEADER, b",")}), "values"),
    "in a tar": (lambda: tarred({"a.zst": repeated(HEADER, b",")}), "values"),
    "a sheet's width": (lambda: sheet_with(b'<row><c r="XFD3"><v>1</v></c></row>' * 2000), "cells"),
    "a sheet's length": (lambda: sheet_with(b"<row><c><v>1</v></c></row>" * 200_000), "XML tags"),
    "shared strings": (lambda: sheet_with(b"", b"<si><t>a</t></si>" * 200_000), "XML tags"),
    "one shared string": (
        lambda: sheet_with(
            b"<row>%s</row>" % (b'<c t="s"><v>0</v></c>' * 900), b"<si><t>%s</t></si>" % (b"a" * 10**6)
        ),
        "bytes",
    ),
    "Parquet rows": (lambda: parquet({"latency_ms": np.full(10**6, 5, np.int8)}), "rows"),
    "a Parquet list": (
        lambda: parquet(
            {"e2e_ms": [5], "ids": pa.ListArray.from_arrays([0, 2**22], np.ones(2**22, np.int8))}
        ),
        "values",
    ),
}


@pytest.mark.parametrize("name", ABSURD)
def test_an_absurd_file_gets_one_sentence(name):
    make, limit = ABSURD[name]
    with pytest.raises(InputError, match=rf"^file[^\n]*({limit})[^\n]*\.$"):
        read(make())


def test_a_zip_that_cannot_be_unpacked_in_pieces_is_refused():
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("a.csv", HEADER)
    with pytest.raises(InputError, match="unpack it and give the folder"):
        read(packed.getvalue())


def test_parquet_with_too_many_rows_is_refused_by_its_footer(monkeypatch):
    monkeypatch.setattr(tables, "_MAX_PARQUET_ROWS", 9)
    with pytest.raises(InputError, match="has 10 rows"):
        read(parquet({"latency_ms": range(1, 11)}))


def test_rows_that_repeat_a_long_prompt_are_read():
    rng = random.Random(0)
    prompt = " ".join(rng.choices(["the", "contract,", "clause", "says", "that"], k=5000))
    text = "".join(f'{{"e2e_ms": {rng.uniform(200, 900):.3f}, "prompt": "{prompt}"}}\n' for _ in range(1000))
    packed = zstandard.compress(text.encode())
    assert len(text) > 1000 * len(packed)
    assert len(read(packed).requests) == 1000


@pytest.mark.parametrize("encoding", [None, "DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_parquet_that_repeats_a_long_prompt_is_read(encoding):
    options = {"use_dictionary": False, "column_encoding": {"prompt": encoding}} if encoding else {}
    columns = {
        "latency_ms": range(1, 501),
        "prompt": ["some words " * 2000] * 500,
        "tenant": ["a", "b"] * 250,
    }
    rows = read_uploads([("file", parquet(columns, **options))]).rows.requests
    assert (len(rows), rows["attributes"][-1].as_py()) == (500, [("tenant", "b")])
