import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from taillens.base.config import Role
from taillens.base.times import parse_time_ns
from taillens.server.ingest import Ingest
from taillens_collectors.receivers.exports import Export, Telemetry
from taillens_data.recordings import FOLDER
from taillens_data.runs import run_named
from taillens_data.window import Window
from tests.app.dashboard.pages import button, figures, query, text
from tests.app.spans import empty_export, export
from tests.collectors.tabular.test_misreads import BODY, NAMES, SUMMARY, stamped
from tests.collectors.test_archives import workbook, zipped
from tests.data.rows import request, rows, sample

LOG = b"request_id,e2e_ms\na,20\n"
UNCLEAR = b"request_id,timestamp,latency,ttft\na,03/04/2026 10:00:00,2,300\nb,03/04/2026 10:00:01,2,300\n"


def held(site):
    return {run.name: run.requests for run in site.store.runs()}


def with_files(site, files):
    app = site.open("data")
    for name, data in files.items():
        app.file_uploader[0].upload(name, data)
    return app.run()


@pytest.mark.parametrize(
    ("roles", "variable"),
    [({Role.FULL}, "$TAILLENS_TOKEN"), ({Role.FULL, Role.SEND}, "$TAILLENS_SEND_TOKEN")],
)
def test_an_engine_is_given_the_least_token_that_can_send(site, roles, variable):
    site.services = replace(site.services, roles=frozenset(roles))
    assert f"Bearer%20{variable}" in text(site.open("data"))


def field(app, label):
    [found] = [each for each in app.text_input if each.label.startswith(label)]
    return found


def questions(app):
    return {box.key.partition("answer-")[2]: box for box in app.selectbox if "answer-" in (box.key or "")}


def test_files_join_an_existing_run_only_when_confirmed_and_never_a_pinned_one(site):
    site.store.import_rows(rows([request(1)]), "base")
    app = with_files(site, {"log.csv": LOG})
    field(app, "Run name").input("base")
    button(app, "Import").click().run()
    assert (held(site), "exists" in text(app)) == ({"base": 1}, True)
    app.checkbox[0].check().run()
    site.store.pin_run("base")
    button(app, "Import").click().run()
    assert (held(site), "is pinned" in text(app)) == ({"base": 1}, True)
    site.store.pin_run("base", False)
    app.run().checkbox[0].check()
    button(app, "Import").click().run()
    assert held(site) == {"base": 2}


@pytest.mark.slow
def test_all_questions_are_asked_at_once_and_the_answers_return_for_the_same_columns(site):
    app = with_files(site, {"monday.csv": UNCLEAR})
    button(app, "Import").click().run()
    answers = {"units-latency": "s", "units-ttft": "ms", "date_order-": "dmy"}
    assert {name: box.value for name, box in questions(app).items()} == dict.fromkeys(answers)
    for name, box in questions(app).items():
        box.select(answers[name])
    app.selectbox(key="column-model").select("request_id")
    assert figures(button(app.run(), "Import").click().run())["P99 TTFT"] == "300 ms"
    assert run_named(site.store.runs(), "monday").first_ns == parse_time_ns("2026-04-03 10:00")

    app = with_files(site, {"tuesday.csv": UNCLEAR.replace(b"03/", b"05/")})
    assert {name: box.value for name, box in questions(app).items()} == answers
    assert figures(button(app, "Import").click().run())["P99 E2E"] == "2,000 ms"
    assert {each.model for each in site.store.traffic("tuesday")} == {"a", "b"}
    assert questions(with_files(site, {"other.csv": b"latency\n2\n"})) == {}


def test_a_zipped_table_is_read_in_a_stated_encoding(site):
    table = "model,czas_żądania_ms,status\nŁódź,20,gotowe\n".encode("cp1250")
    app = with_files(site, {"monday.zip": zipped({"monday/log.csv": table})})
    app.text_input(key="encoding").set_value("cp1250")
    app.text_input(key="success").set_value("gotowe, ok").run()
    app.selectbox(key="column-e2e").select("czas_żądania_ms").run()
    assert figures(button(app, "Import").click().run())["P99 E2E"].startswith("20")
    assert [each.model for each in site.store.traffic("monday")] == ["Łódź"]


def test_a_file_with_a_stock_name_gives_a_run_named_by_its_time_and_model(site):
    table = b"arrival,model,e2e_ms\n2026-03-04T10:20:00Z,org/Tiny-1B,20\n"
    button(with_files(site, {"requests.csv": table}), "Import").click().run()
    assert held(site) == {"03-04-1020-Tiny-1B": 1}


@pytest.mark.slow
def test_a_gpu_log_in_local_time_is_said_to_be_there(site):
    files = {name: (FOLDER / "kv-pressure" / name).read_bytes() for name in ("spans.jsonl.gz", "gpu.csv")}
    files["gpu.csv"] = files["gpu.csv"].replace(b"/25 03:", b"/25 05:")
    said = text(button(with_files(site, files), "Import").click().run())
    assert "--time-zone=+02:00. (Here, --time-zone is “Zone of the file”" in said
    missing = text(site.open("gpu"))
    assert "GPU memory, GPU utilisation: recorded from 2026-12-25 05:2" in missing
    assert "nvidia-smi" not in missing


def test_the_run_to_change_is_the_link_s_whatever_was_written_last(site):
    for name in ("a", "b"):
        site.store.import_rows(rows([request(1)]), name)
    site.store.mark("a", "v2", parse_time_ns("2026-03-04 10:00"))
    app = site.open("data", run="a", tz="+02:00")
    assert app.dataframe[1].value.to_numpy().tolist() == [["Remove", "v2", "2026-03-04 12:00:00"]]
    site.store.rename_run("a", "c")
    assert (app.run().selectbox(key="url-run").value, button(app, "Delete").disabled) == (None, True)
    assert query(app.selectbox(key="url-run").select("c").run())["run"] == "c"


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_of_a_folder_becomes_a_run_of_its_name(site, tmp_path, kind):
    (tmp_path / "monday").mkdir()
    (tmp_path / "monday" / "log.csv").write_bytes(LOG)
    archive = Path(shutil.make_archive(tmp_path / "monday", kind, tmp_path, "monday"))
    button(with_files(site, {archive.name: archive.read_bytes()}), "Import").click().run()
    assert held(site) == {"monday": 1}


def test_a_sheet_and_then_its_columns_are_asked_for(site):
    book = workbook(Summary=SUMMARY, Daten=[["Model", "llama"], NAMES, *BODY])
    app = with_files(site, {"test.xlsx": book})
    assert set(NAMES) <= set(app.selectbox(key="column-e2e").options)
    button(app, "Import").click().run()
    for name, answer in {"sheet-": "Daten", "columns-e2e": "Round trip", "units-Round trip": "ms"}.items():
        questions(app)[name].select(answer).run()
    button(app, "Import").click().run()
    assert held(site) == {"test": len(BODY)}


def test_an_end_stamp_is_asked_about(site):
    app = with_files(site, {"test.csv": stamped(500, "start_s,latency_s").encode()})
    button(app, "Import").click().run()
    questions(app)["columns-latency_s"].select("finish").run()
    assert figures(button(app, "Import").click().run())["P99 E2E"].startswith("2,9")


def test_a_question_that_the_controls_answer_is_not_asked_again(site):
    app = with_files(site, {"test.csv": b"request_id,Round trip\na,20\n"})
    button(app, "Import").click().run()
    assert "columns-e2e" in questions(app)
    app.selectbox(key="column-e2e").select("Round trip")
    app.selectbox(key="unit").select("ms").run()
    assert questions(app) == {}
    button(app, "Import").click().run()
    assert held(site) == {"test": 1}


def test_spans_that_hold_no_request_are_said_to_have_come(site):
    message, spans = empty_export("web")
    spans.add(trace_id=b"t" * 16, span_id=b"s" * 8, name="GET", start_time_unix_nano=1, end_time_unix_nano=2)
    ingest = Ingest(site.store, site.services.config, site.services.monitor)
    with ingest.running():
        ingest.receive(Export(Telemetry.TRACES, message.SerializeToString()))
        said = text(site.open("data"))
        assert ("1 span arrived" in said, "No span has arrived" in said) == (True, False)
        ingest.receive(Export(Telemetry.TRACES, export([1])))
    assert "no request could be read" not in text(site.open("data"))


def test_a_live_run_of_metrics_alone_can_be_pinned(site):
    with site.store.live_commit("live") as commit:
        commit.add(rows(samples=[sample(0.5, at) for at in range(5)]))
    pinned = site.store.pin_window("live", Window(), "calm")
    assert (pinned.pinned, pinned.samples) == (True, 5)
