"""The plug-in's guards, on a stand-in for vLLM. test_vllm.py has the real schedulers."""

from types import SimpleNamespace

import pytest

from taillens_probe.vllm import hooks
from taillens_probe.vllm.recorder import external_id


class Stock:
    def __init__(self, **settings):
        self.settings = settings

    def schedule(self, *args):
        return args

    def finish_requests(self, ids, status):
        return ids

    def update_from_output(self, scheduled, result):
        self.finish_requests(["broken"], "error")
        return 1 / result


class Scheduler(hooks.Hooks, Stock):
    pass


@pytest.mark.parametrize(
    ("scheduler_id", "randomised", "expected"),
    [
        ("cmpl-abc-0-9f3a11bc", True, "cmpl-abc-0"),
        ("12_chatcmpl-3_x-9f3a11bc", True, "chatcmpl-3_x"),
        ("chatcmpl-deadbeef-9f3a11bc", True, "chatcmpl-deadbeef"),
        ("chatcmpl-deadbeef", False, "chatcmpl-deadbeef"),
    ],
)
def test_the_external_id_is_recovered(scheduler_id, randomised, expected):
    assert external_id(scheduler_id, randomised=randomised) == expected


def test_a_scheduler_that_it_does_not_understand_runs_without_it(caplog):
    scheduler = Scheduler(anything=1)
    assert (scheduler.settings, scheduler.schedule(True)) == ({"anything": 1}, (True,))
    assert "could not start" in caplog.text


def test_its_first_error_turns_it_off_and_vllms_own_errors_pass(monkeypatch, caplog):
    calls = []
    monkeypatch.setattr(hooks.Recorder, "__init__", lambda *_: None)
    for name in ("updated", "close_finished", "abandon"):
        monkeypatch.setattr(hooks.Recorder, name, lambda *_, name=name: calls.append(name))
    scheduler = Scheduler()
    with pytest.raises(ZeroDivisionError):
        scheduler.update_from_output(SimpleNamespace(), 0)
    assert scheduler.update_from_output(SimpleNamespace(), 2) == 0.5
    assert scheduler.schedule("not a SchedulerOutput") == ("not a SchedulerOutput",)
    assert scheduler.update_from_output(SimpleNamespace(), 4) == 0.25
    assert calls == ["updated", "abandon"]
    assert "is now off" in caplog.text
