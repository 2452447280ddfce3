import json
import re
from collections import defaultdict

import pytest

from taillens import load
from taillens.api import diagnosing
from taillens.render import perfetto
from taillens_data.errors import InputError, NoDataError
from taillens_data.recordings import FOLDER


def exported(path, **window):
    trace = load(path, **window)
    selection = trace.dataset.select(options := diagnosing.options_for(trace))
    ledgers = trace.dataset.replica_ledgers(trace.dataset.ledger(selection, options))
    return json.loads(perfetto.perfetto_trace(len(selection.traffic), ledgers))["traceEvents"]


def test_a_perfetto_trace_has_each_request_once_in_slices_that_nest():
    events = exported(FOLDER / "cpu-static-batches")
    rows = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            rows[event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
    for slices in rows.values():  # Perfetto drops a slice that overlaps another only in part
        open_until = []
        for start, end in sorted(slices, key=lambda each: (each[0], -each[1])):
            open_until = [until for until in open_until if until > start]
            assert all(end <= until for until in open_until)
            open_until.append(end)
    requests = [event for event in events if "request_id" in event.get("args", {})]
    assert len(requests) == len(load(FOLDER / "cpu-static-batches").requests)
    for event in requests:
        ledger_ms = sum(ms for name, ms in event["args"].items() if name.endswith(", ms"))
        assert ledger_ms == pytest.approx(event["dur"] / 1000, abs=0.02)
    assert {"queue", "prefill", "decode", "step", "delayed", "kv_usage"} <= {
        event["name"] for event in events
    }


def test_what_perfetto_could_not_show_is_refused(tmp_path, monkeypatch):
    (tmp_path / "log.csv").write_text("request_id,e2e_ms\na,1\nb,2\n")
    with pytest.raises(NoDataError, match="no start times"):
        exported(tmp_path / "log.csv")
    monkeypatch.setattr(perfetto, "MOST_REQUESTS", 1)
    with pytest.raises(InputError, match="narrow the window"):
        exported(tmp_path / "log.csv")


def test_a_report_of_a_bare_table_keeps_its_names_as_text(taillens, tmp_path):
    name = "</script><img src=x>"
    (tmp_path / "log.csv").write_text(f"request_id,e2e_ms,replica\n{name},1,{name}\nb,2,b\n")
    assert taillens("diagnose", tmp_path / "log.csv", "--html", tmp_path / "report.html").status == 0
    page = (tmp_path / "report.html").read_text()
    assert name not in page
    assert "&lt;/script&gt;&lt;img src=x&gt;" in page
    assert not re.search(r"<(script|link)[^>]+(src|href)=", page.partition("<script>")[0])
