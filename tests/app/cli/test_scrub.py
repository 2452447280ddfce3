"""`taillens scrub`, on a store that is filled without the filter, as the first release filled it."""

import json
from urllib.parse import quote_plus

import msgspec
import pyarrow as pa
import pytest

from taillens_collectors.core.spans import Span
from taillens_data.archive import manifests
from taillens_data.store import Store, alerts
from taillens_data.tables import PENDING_SPANS
from taillens_data.window import Window
from tests.data.rows import request, rows, sample, step
from tests.data.upkeep import add_live, flush
from tests.private_text import ADDRESSES, CREDENTIALS, SENTENCES, found_in, stored_bytes
from tests.release.test_stored_files import unpack

pytestmark = pytest.mark.usefixtures("uncompressed")

EMAIL, IP, POD = ADDRESSES[0], ADDRESSES[2], "10.0.0.5:8000"


def traffic(first):
    requests = [
        request(n, n, replica=POD, attributes={"q": text, "tenant": EMAIL, "class": "chat"})
        for n, text in enumerate([*SENTENCES, *CREDENTIALS], first)
    ]
    requests.append(request(-first, first, replica=POD, request_id=f"id/{IP}"))
    steps = [step(first, first, replica=POD, request_ids=[f"id/{IP}"])]
    samples = [sample(1, first, series=f"instance={POD},model_name={EMAIL}")]
    warning = f"spans: it has no inference request among its spans ({SENTENCES[1]!r} × 1, 'GET /' × 2)."
    return rows(requests, steps, samples, warnings=(warning,), conditions={"owner": EMAIL})


def add_notices(cursor):
    labels = {"tenant": EMAIL, "replica": POD, "q": SENTENCES[2]}
    culprits = [f"app.title={SENTENCES[0]}: 90% of the delay, from 2% of the requests", f"id/{IP}, 9 tokens"]
    why = f"Mixed batches on {POD}. Requests with 提示词={SENTENCES[7]} caused 90% of it."
    link = f"http://host/?where={quote_plus(SENTENCES[2])}"
    notice = json.dumps(
        {"labels": labels, "link": link, "why": why, "culprits": culprits}, ensure_ascii=False
    )
    row = alerts.Row(json.dumps(["the rule of the search team", labels]), "firing", 1, notice)
    alerts.replace_active(cursor, [row])
    alerts.add_history(cursor, [row])
    alerts.enqueue(cursor, [alerts.OutboxEntry("1", "slack", notice)])
    alerts.add_silence(cursor, alerts.Silence("1", {"tenant": EMAIL}, 2**62, ""))


@pytest.fixture
def home(tmp_path):
    with Store(tmp_path / "store") as store:
        add_live(store, traffic(100))
        flush(store, tmp_path / "archive")
        manifests.publish(store.database, str(tmp_path / "archive"), 10**18, True)
        add_live(store, traffic(200))
        for name in ("baseline", "deleted"):
            store.import_rows(traffic(300), name)
        store.pin_run("baseline")
        store.delete_run("deleted")
        store.copy_database()  # as an interrupted export leaves one
        span = Span("t", "s", "", f"GET /users/{EMAIL}", 2, 1, 2, {"q": SENTENCES[3]}, {})
        pending = pa.table([["t"], ["s"], [None], [msgspec.msgpack.encode(span)]], schema=PENDING_SPANS)
        with store.live_commit("live") as commit:
            commit.update_pending(keep=pending, drop=PENDING_SPANS.empty_table())
        with store.database.writing() as cursor:
            add_notices(cursor)
    (tmp_path / "store" / "derived" / "1-1").mkdir(parents=True)
    (tmp_path / "store" / "derived" / "1-1" / "0_kept").write_text(EMAIL)
    return tmp_path / "store"


def test_it_leaves_no_byte_of_private_text_and_loses_no_row(taillens, home, tmp_path):
    assert set(found_in(stored_bytes(tmp_path))) >= {*SENTENCES, *CREDENTIALS, EMAIL, IP}
    done = taillens("scrub", "--data-dir", home)
    assert (done.status, found_in(stored_bytes(tmp_path)), found_in(done.out)) == (0, [], [])
    assert done.out.splitlines()[:6] == [
        "Removed free text, addresses or credentials from:",
        "  the run 'baseline': 22 rows; values dropped under 'q'",
        "  the run 'live': 44 rows; values dropped under 'q'",
        "  3 archive files",
        "  1 waiting span",
        "  7 stored messages",
    ]
    with Store(home) as store, store.database.reading() as cursor:
        assert [(run.name, run.requests, run.pinned) for run in store.runs()] == [
            ("baseline", 20, True),
            ("live", 40, False),
        ]
        live = store.read("live", Window())
        [notice], [silence] = alerts.active(cursor), alerts.silences(cursor, 0)
        store.import_rows(rows([request(1)]), "new")
        assert len({run.run_id for run in store.runs()}) == 3
    [labels] = {tuple(each) for each in live.requests["attributes"].drop_null().to_pylist() if each}
    tenant = dict(labels)["tenant"]
    assert (labels, set(live.requests["replica"].to_pylist())) == (
        (("tenant", tenant), ("class", "chat")),
        {POD},
    )
    assert live.steps["request_ids"][0][0] in live.requests["request_id"].combine_chunks()
    assert json.loads(notice.detail)["labels"]["tenant"] == silence.matchers["tenant"] == tenant
    assert (f"Mixed batches on {POD}." in notice.detail, "of the search team" in notice.key) == (True, True)
    with Store(tmp_path / "archive", read_only=True) as archive:
        assert archive.read("live", Window()).requests.num_rows == 20
    assert taillens("scrub", "--data-dir", home).out.startswith("Found nothing private")


def test_a_dry_run_says_the_same_and_removes_nothing(taillens, home, tmp_path):
    before = found_in(stored_bytes(tmp_path))
    would = taillens("scrub", "--data-dir", home, "--dry-run").out
    assert found_in(stored_bytes(tmp_path)) == before
    assert would.replace("Would remove", "Removed") == taillens("scrub", "--data-dir", home).out


def test_it_keeps_the_text_under_a_key_that_was_listed_at_import(taillens, tmp_path):
    (table := tmp_path / "table.csv").write_text(f"latency_ms,title\n5,{SENTENCES[0]}\n")
    taillens("import", table, "--label", "title", "--data-dir", tmp_path / "store")
    assert taillens("scrub", "--data-dir", tmp_path / "store").out.startswith("Found nothing private")
    assert found_in(stored_bytes(tmp_path / "store")) == SENTENCES[:1]


def test_a_released_store_without_private_text_stays_as_it_is(taillens, tmp_path):
    home = unpack("backup", tmp_path)

    def contents():
        with Store(home) as store, store.database.reading() as cursor:
            return [store.read(run.name, Window()) for run in store.runs()], alerts.active(cursor)

    before = contents()
    assert taillens("scrub", "--data-dir", home).out.startswith("Found nothing private")
    assert contents() == before


def test_nothing_is_changed_while_the_archive_is_not_mounted(taillens, home, tmp_path):
    (tmp_path / "archive").rename(tmp_path / "elsewhere")
    done = taillens("scrub", "--data-dir", home)
    assert (done.status, "mount it" in done.err) == (2, True)
