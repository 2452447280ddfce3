"""What comes again under other keys counts once, and the live run's name stays its own."""

import pytest

from taillens_data.errors import InputError
from taillens_data.runs import RunKind
from taillens_data.window import Window
from tests.data.rows import EPOCH, SECOND, request, rows, sample
from tests.data.upkeep import add_live, counts, traffic

REQUESTS = [request(n, n, e2e=1 + n / 100) for n in range(20)]


def gpu_log(shift_s=0, value=lambda n: n % 7):
    """An hour of readings, so that a copy in a zone half an hour away overlaps it."""
    times = range(0, 3600, 60)
    used = [sample(value(at), at + shift_s, name="gpu_memory_used_bytes") for at in times]
    return used + [sample(80, at + shift_s, name="gpu_memory_capacity_bytes") for at in times]


def test_files_read_in_another_zone_make_a_new_run(store):
    store.import_rows(rows(REQUESTS, samples=gpu_log(7200)), None, "spans")
    assert store.import_rows(rows(REQUESTS, samples=gpu_log()), None, "spans").run == "spans-2"
    assert counts(store, "spans") == counts(store, "spans-2") == [20, 0, 120]


@pytest.mark.parametrize("shift_s", [7200, -1800])
def test_samples_added_again_in_another_zone_replace_their_copy(store, shift_s):
    store.import_rows(rows(REQUESTS, samples=[*gpu_log(shift_s), sample(0.5)]), "run")
    done = store.import_rows(rows(samples=gpu_log()), "run")
    times = store.read("run", Window()).samples["time_ns"].to_pylist()
    assert (counts(store, "run"), min(times), max(times)) == ([20, 0, 121], EPOCH, EPOCH + 3540 * SECOND)
    assert "replace" in done.warnings[0]
    assert store.import_rows(rows(samples=gpu_log()), "run").warnings == ()


@pytest.mark.parametrize(("first", "second"), [(lambda _: 5, lambda _: 5), (lambda n: n, lambda n: n + 1)])
def test_the_next_hours_samples_replace_nothing(store, first, second):
    store.import_rows(rows(samples=gpu_log(0, first)), "run")
    store.import_rows(rows(samples=gpu_log(3600, second)), "run")
    assert counts(store, "run") == [0, 0, 240]


def test_a_pinned_runs_samples_are_not_replaced(store):
    store.import_rows(rows(samples=gpu_log(7200)), "run")
    store.pin_run("run")
    with pytest.raises(InputError, match="pinned"):
        store.import_rows(rows(samples=gpu_log()), "run")
    assert min(store.read("run", Window()).samples["time_ns"].to_pylist()) == EPOCH + 7200 * SECOND


def test_an_export_that_overlaps_the_last_adds_only_its_new_requests(store):
    store.import_rows(rows(REQUESTS), "run")
    later = (request(f"b{n}", n, e2e=1 + n / 100, request_id=None) for n in range(10, 35))
    done = store.import_rows(rows(later), "run")
    assert (done.added.requests, done.already_stored.requests, counts(store, "run")) == (15, 10, [35, 0, 0])


def test_a_plug_ins_records_are_no_repeats_of_the_engines_spans(store):
    store.import_rows(rows(REQUESTS), "run")
    records = (each | {"span_id": "record", "part": "scheduler"} for each in REQUESTS)
    assert store.import_rows(rows(records), "run").added.requests == 20


def test_requests_added_again_in_another_zone_are_refused(store):
    store.import_rows(rows(REQUESTS), "run")
    with pytest.raises(InputError, match="holds these requests already"):
        store.import_rows(rows(request(f"b{n}", n + 7200, e2e=1 + n / 100) for n in range(20)), "run")
    assert counts(store, "run") == [20, 0, 0]


@pytest.mark.parametrize("name", ["live", "prod"])
def test_no_baseline_takes_the_name_that_live_data_goes_to(store, name):
    store.live_names.add("prod")
    store.import_rows(traffic([0]), "baseline")
    store.pin_run("baseline")
    assert store.import_rows(traffic([1]), None, name).run == f"{name}-2"
    with pytest.raises(InputError, match="is kept for the run that live data goes to"):
        store.rename_run("baseline", name)
    with pytest.raises(InputError, match="is kept for"):
        store.pin_window("baseline", Window(), name)
    store.import_rows(traffic([2]), name)
    with pytest.raises(InputError, match="rename the run before you pin it"):
        store.pin_run(name)
    assert add_live(store, traffic([3]), name).requests == 1
    assert store.runs()[0].kind is RunKind.LIVE
