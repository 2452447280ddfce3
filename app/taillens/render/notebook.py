"""How a result shows at Python's prompt and in a notebook.

The diagnosis package renders nothing, so its result classes get these two methods from here.
"""

import io
from collections.abc import Callable
from typing import TypeVar

from rich.console import Console

from taillens.base.escaping import for_terminal
from taillens.render.phrases import assignments
from taillens.render.terminal.comparison import comparison_report
from taillens.render.terminal.diagnosis import diagnosis_report
from taillens.render.terminal.layout import WIDTH, Report
from taillens.render.terminal.whatif import capacity_report, prediction_report, tuning_report
from taillens_diagnosis.compare.results import Comparison
from taillens_diagnosis.core.results import Diagnosis
from taillens_diagnosis.core.words import duration
from taillens_diagnosis.whatif.results import Capacity, Prediction, Tuning

T = TypeVar("T")


def add_views() -> None:
    _add(Diagnosis, lambda each: each.finding.text, lambda each: diagnosis_report(each, "Diagnosis"))
    _add(Comparison, lambda each: f"{each.verdict}. {each.summary}", comparison_report)
    _add(Prediction, _predicted, lambda each: prediction_report(each, "Prediction"))
    _add(Tuning, lambda each: each.text, lambda each: tuning_report(each, "Tuning"))
    _add(Capacity, lambda each: each.text, lambda each: capacity_report(each, "Capacity"))


def _add(kind: type[T], headline: Callable[[T], str], report: Callable[[T], Report]) -> None:
    methods = {
        "__repr__": lambda result: f"<{kind.__name__}: {for_terminal(headline(result))}>",
        "_repr_html_": lambda result: _html(report(result)),
    }
    for name, method in methods.items():
        setattr(kind, name, method)


def _predicted(result: Prediction) -> str:
    p99s = (
        f"{name.upper()} {duration(figures.p99)}"
        for name in ("ttft", "tpot", "e2e")
        if (figures := getattr(result.predicted, f"{name}_ms"))
    )
    return f"with {assignments(result.changes) or 'no change'}, the P99s would be {', '.join(p99s)}."


def _html(report: Report) -> str:
    console = Console(file=io.StringIO(), width=WIDTH, record=True, highlight=False, force_jupyter=False)
    for block in report:
        console.print(block)
    return console.export_html(inline_styles=True, code_format='<pre style="white-space: pre">{code}</pre>')
