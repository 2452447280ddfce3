import gzip
import io
import random
import tarfile
import zipfile
from dataclasses import replace
from datetime import date, datetime, time, timedelta

import openpyxl
import pytest

from taillens_collectors.core import archives, limits
from taillens_collectors.files import column_names, read_uploads
from taillens_data.errors import InputError
from tests.collectors.builders import lines, ns, read, requests, timings
from tests.collectors.examples import OTLP, SCRAPE
from tests.collectors.formats.test_damage import check, mutated

FILES = {"spans.jsonl.gz": gzip.compress(lines(OTLP), mtime=0), "metrics.prom": SCRAPE.encode()}


def zipped(files):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def tarred(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return gzip.compress(packed.getvalue(), mtime=0)


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    saved = io.BytesIO()
    book.save(saved)
    return saved.getvalue()


@pytest.mark.parametrize("pack", [zipped, tarred])
@pytest.mark.parametrize("folder", ["", "./", "run/", "home/me/run/"])
def test_an_archive_reads_like_its_folder(pack, folder):
    litter = {f"__MACOSX/{folder}._spans": b"x", f"{folder}.DS_Store": b"x"}
    rows = read(pack({folder + name: data for name, data in FILES.items()} | litter))
    assert replace(rows, warnings=()) == replace(read(*FILES.values()), warnings=())
    assert [warning for warning in rows.warnings if "were not kept" not in warning] == []


@pytest.mark.parametrize("pack", [zipped, tarred])
def test_what_an_archive_holds_besides_is_named(pack):
    more = {"old/spans.jsonl": lines(OTLP), "notes.md": b"# Notes\n", "inner.zip": zipped(FILES)}
    reading = read_uploads([("run.zip", pack(FILES | more))])
    said = " ".join(reading.rows.warnings)
    assert reading.rows.requests.num_rows == 1
    assert all(part in said for part in ("not read ('old')", "run.zip/notes.md", "inner.zip is an archive"))
    with pytest.raises(InputError, match=r"no files of its own; give one of its subfolders \('a', 'b'\)"):
        read(pack({"a/spans": lines(OTLP), "b/spans": lines(OTLP)}))


@pytest.mark.parametrize("pack", [zipped, tarred])
@pytest.mark.parametrize(
    "files",
    [
        {"a": b" " * 2**19, "b": b" " * 2**20},
        {str(number): b"" for number in range(11)},
        {"xl/workbook.xml": b" " * 2**21},
    ],
    ids=["size", "files", "workbook"],
)
def test_an_archive_over_the_limit_is_refused(monkeypatch, pack, files):
    monkeypatch.setattr(limits, "MAX_WHOLE", 2**20)
    monkeypatch.setattr(archives, "MAX_MEMBERS", 10)
    with pytest.raises(InputError, match=r"over 1 MiB|over 10 files"):
        read(pack(files))


START = datetime(2027, 1, 15, 8, 0, 0, 250_000)  # noqa: DTZ001
SHEET = [
    ["Load test, January"],
    [],
    ["start", "ttft_ms", "latency", "tenant"],
    [START, 1.234, timedelta(seconds=1.5), 'Zoë "Z"'],
    [START + timedelta(seconds=1), 60, "700 ms", "acme"],
]


def test_a_workbook_reads_like_its_csv():
    data = workbook(Notes=[["who", "runs"], ["me", 2]], Requests=SHEET)
    rows = read(data, sheet="requests")
    first, second = requests(rows)
    assert (first["arrival_ns"], timings(first)[:2], timings(second)[:2]) == (
        ns(250),
        (1500, 1.234),
        (700, 60),
    )
    assert first["attributes"] == {"tenant": 'Zoë "Z"'}
    assert column_names("file", data) == ["who", "runs", *SHEET[2]]
    assert requests(read(zipped({"run/table.xlsx": data}), sheet="Requests")) == [first, second]


def test_a_workbooks_dates_and_times_of_day_are_joined():
    rows = read(workbook(A=[["Datum", "Uhrzeit", "e2e_ms"], [date(2027, 1, 15), time(8, 0, 1), 5]]))
    assert rows.requests["arrival_ns"].to_pylist() == [ns(1000)]


@pytest.mark.parametrize("kind", ["zip", "tar", "xlsx"])
def test_a_damaged_archive_gives_valid_rows_or_a_one_line_error(kind):
    data = {"zip": zipped(FILES), "tar": tarred(FILES), "xlsx": workbook(A=SHEET)}[kind]
    rng = random.Random(kind)
    for _ in range(60):
        check(mutated(data, rng))
