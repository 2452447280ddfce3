import pytest

from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.slo import parse_slo
from tests.collectors.builders import ns, only, read, requests, timings
from tests.diagnosis.pipeline import diagnose

TIMINGS = """\
prompt eval time =     200.50 ms /   120 tokens (    1.67 ms per token,   598.50 tokens per second)
       eval time =    1000.00 ms /    40 tokens (   25.00 ms per token,    40.00 tokens per second)
      total time =    1200.50 ms /   160 tokens
"""


def logged(task):
    return f"slot print_timing: id  0 | task {task} | \n{TIMINGS}"


def test_each_tasks_timings_are_a_request():
    rows = read(logged(0) + "srv  update_slots: all slots are idle\n" + logged(41) + logged(0))
    first, *others = requests(rows)
    assert (first["engine"], first["request_id"], len(others)) == ("llamacpp", "task-0", 2)
    assert timings(first) == (1200.5, 200.5, None, 200.5, 1000)
    assert (first["prompt_tokens"], first["output_tokens"], first["arrival_ns"]) == (120, 40, None)
    assert "leave out any queueing" in " ".join(rows.warnings)


def test_a_whole_log_gives_the_cached_tokens_and_the_arrival():
    launch = "slot update_slots: id  0 | task 7 | new prompt, n_ctx_slot = 4096, n_prompt_tokens = 500\n"
    text = "".join(f"2027-01-15T08:00:02.000Z {line}" for line in (launch + logged(7)).splitlines(True))
    request = only(read(text))
    assert (request["prompt_tokens"], request["cached_tokens"], request["arrival_ns"]) == (
        500,
        380,
        ns(799.5),
    )


@pytest.mark.parametrize(
    ("slo", "attainment"),
    [("ttft=1s,tpot=1s", None), ("e2e=9s", None), ("ttft=1s,tpot=1ms", None), ("tpot=1s", 1)],
)
def test_without_the_queue_only_a_bound_on_tpot_is_judged(slo, attainment):
    found = diagnose(read(logged(0) + logged(1)), AnalysisOptions(slo=parse_slo(slo)))
    assert (found.goodput and found.goodput.attainment) == attainment
    assert ("The SLO is not judged" in " ".join(found.warnings)) == (attainment is None)


def test_timings_that_are_cut_off_are_counted():
    rows = read(logged(0) + logged(1).rpartition("total")[0])
    assert (rows.requests.num_rows, rows.skipped) == (1, 1)


@pytest.mark.parametrize(("wrapper", "start_ns"), [("", 0), ("2027-01-15T08:01:00Z ", ns(0))])
def test_a_slots_launch_and_release_are_its_requests_times(wrapper, start_ns):
    said = (
        "1.00.000.000 I srv    load_model: initializing slots, n_slots = 4\n",
        "1.02.500.250 I slot launch_slot_: id  0 | task 7 | processing task, is_child = 0\n",
        "1.02.600.000 I slot launch_slot_: id  1 | task 9 | processing task, is_child = 0\n",
        f"1.03.700.750 I {logged(7)}",
        "1.03.701.000 I slot      release: id  0 | task 7 | stop processing: n_tokens = 159, truncated = 0\n",
        "1.03.800.000 W srv          stop: cancel task, id_task = 9\n",
        "1.03.900.000 I slot      release: id  1 | task 9 | stop processing: n_tokens = 80, truncated = 0\n",
    )
    rows = read("".join(wrapper + each for each in said))
    assert [(each["arrival_ns"] - start_ns, each["e2e_ns"], each["outcome"]) for each in requests(rows)] == [
        (62_500_250_000, 1_200_500_000, "completed"),
        (62_600_000_000, 1_300_000_000, "cancelled"),
    ]
    assert rows.conditions["max_num_seqs"] == "4"
