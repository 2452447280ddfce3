import gzip
import json

import pytest

from taillens_collectors import open_traces
from taillens_collectors.core import limits
from taillens_collectors.files import column_names, read_paths, read_uploads
from taillens_data.errors import InputError
from tests.collectors.builders import export, lines, protobuf, read, requests, span, vllm_span
from tests.collectors.examples import EVERY, OTLP, ROW, SCRAPE


@pytest.fixture
def folder(tmp_path):
    files = {"a.bin": lines(OTLP), "b": protobuf(OTLP), "c.txt": SCRAPE.encode(), "notes.md": b"# Notes\n"}
    for name, content in {**files, ".hidden": b"x", "sub/more": lines(export(vllm_span("x")))}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    return tmp_path


def test_a_folder_is_its_own_files_found_by_content(folder):
    seen = []
    reading = read_paths([folder], progress=lambda name, done, total: seen.append((done, total)))
    assert [(file.format, file.requests, file.samples) for file in reading.files] == [
        ("OTLP JSON", 1, 0),
        ("OTLP protobuf", 1, 0),
        ("Prometheus text", 0, 5),
        (None, 0, 0),
        (None, 0, 0),
    ]
    assert reading.rows.requests.num_rows == 1
    subfolders, dropped, warning = reading.rows.warnings
    assert "subfolders were not read ('sub')" in subfolders
    assert "values under 'gen_ai.prompt.0.content', 'llm.inputMessages', 'note' were not kept" in dropped
    assert "notes.md is in no known format" in warning
    assert seen == sorted(seen)
    assert seen[0][0] < seen[-1][0] == seen[-1][1]


def test_a_named_file_must_be_usable(folder):
    with pytest.raises(InputError, match=r"notes\.md is in no known format"):
        read_paths([folder / "a.bin", folder / "notes.md"])
    with pytest.raises(InputError, match=r"absent cannot be read \(No such file"):
        read_paths([folder / "absent"])
    (folder / "empty").mkdir()
    with pytest.raises(InputError, match="holds no files"):
        read_paths([folder / "empty"])


@pytest.mark.parametrize(("path", "cause"), [("", "not a path"), ("http://localhost/metrics", "is a URL")])
def test_what_is_no_path_is_not_looked_up(path, cause):
    with pytest.raises(InputError, match=cause):
        read_paths([path])


def test_a_name_that_is_not_unicode_can_be_stored_in_a_warning():
    warning, _ = read_uploads([("caf\udce9", lines(OTLP) + b'{"res')]).rows.warnings
    assert warning.startswith("caf?: it is cut off")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"[]", "holds no records"),
        (b"checksumDUCK", "--data-dir"),
        (b"PK\x03\x04", "cannot be unpacked"),
        (b"\x1f\x8b damaged", "compressed data is damaged"),
        (export(span("GET /", 0, 1), span("GET /", 1, 2, id="2")), "no inference request .*'GET /' × 2"),
    ],
)
def test_the_cause_is_named(content, cause):
    with pytest.raises(InputError, match=cause):
        read(content)


@pytest.mark.parametrize(
    "name", ["otlp lines", "otlp indented", "console", "vllm bench", "scrape", "nvidia-smi"]
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_text_saved_on_windows_reads_the_same(name, encoding):
    assert read(EVERY[name].decode().replace("\n", "\r\n").encode(encoding)) == read(EVERY[name])


def test_a_tables_columns_can_be_listed_before_they_are_understood():
    assert column_names("file", b"Title\n\nwho;took\n" + b"a;1\n" * 50_000) == ["who", "took"]
    assert column_names("file", EVERY["parquet"]) == column_names("file", lines(ROW)) == list(ROW)
    assert column_names("file", lines(OTLP)) == column_names("file", b"") == []


def test_a_cut_gzip_gives_its_whole_records():
    packed = gzip.compress(lines(*(export(vllm_span(str(number), number)) for number in range(200))))
    rows = read(packed[: len(packed) // 2])
    ids = [row["request_id"] for row in requests(rows)]
    assert len(ids) > 50
    assert ids == [str(number) for number in range(len(ids))]
    assert "cut off" in rows.warnings[0]


@pytest.mark.parametrize("roots_first", [False, True])
def test_traces_that_are_put_together_while_reading_give_the_same_rows(monkeypatch, roots_first):
    """Each span is a file of its own, so every trace is read in pieces."""
    pieces = [
        (each["name"], {"resourceSpans": [group | {"scopeSpans": [scoped | {"spans": [each]}]}]})
        for line in EVERY["sglang spans"].splitlines()
        for group in json.loads(line)["resourceSpans"]
        for scoped in group["scopeSpans"]
        for each in scoped["spans"]
    ]
    files = [file for name, file in sorted(pieces, key=lambda piece: ("Req" in piece[0]) != roots_first)]
    whole = read(*files)
    monkeypatch.setattr(open_traces, "IDLE_SPANS", 1)
    pieced = read(*files)
    assert (len(requests(pieced)), requests(pieced)) == (3, requests(whole))
    assert members(pieced) == members(whole) != []


def members(rows):
    return sorted((step["start_ns"], sorted(step["request_ids"])) for step in rows.steps.to_pylist())


def test_a_record_that_unpacks_without_end_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_WHOLE", 2**20)
    with pytest.raises(InputError, match="over 1 MiB"):
        read(gzip.compress(b'{"resourceSpans": "' + b"x" * 2**22))
