"""`taillens diagnose`."""

import sys
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from taillens.base.arguments import DiagnoseFlags
from taillens.base.escaping import for_terminal
from taillens.cli.options import FileOptions, Json, Paths, SourceOptions
from taillens.cli.output import Format, opened, print_json
from taillens_data.errors import InputError, NoDataError

if TYPE_CHECKING:
    from taillens.query.loading import Trace
    from taillens_diagnosis.core.options import AnalysisOptions
    from taillens_diagnosis.core.results import Diagnosis
    from taillens_diagnosis.core.slo import Metric

_STATUS = {"passed": 0, "failed": 1, "undecided": 3}


class FailOn(StrEnum):
    SLO = "slo"
    FAULT = "fault"


def diagnose(
    paths: Paths = None,
    *,
    source: SourceOptions,
    analysis_options: DiagnoseFlags,
    files: FileOptions,
    form: Annotated[Format, typer.Option("--format", help="Markdown suits a post-mortem.")] = Format.TEXT,
    as_json: Json = False,
    fail_on: Annotated[
        FailOn | None,
        typer.Option(help="Exit 1 if the run misses --slo, or shows a fault; 3 if the evidence cannot tell."),
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a self-contained report.")
    ] = None,
) -> None:
    """Say where the tail's time went, and why.

    Example: taillens diagnose spans.jsonl.gz --slo ttft=200ms,tpot=50ms

    Or from metrics alone: taillens diagnose --prometheus http://localhost:9090 --since 2h
    """
    if fail_on is FailOn.SLO and analysis_options.slo is None:
        raise InputError("--fail-on slo needs an SLO, such as --slo ttft=200ms,target=99%.")
    from taillens.api import diagnosing
    from taillens.base.zones import Zone
    from taillens.render.markdown import diagnosis_markdown
    from taillens.render.terminal.diagnosis import diagnosis_report
    from taillens.render.terminal.layout import show
    from taillens_diagnosis.compare.gate import if_all_failed, on_fault, on_slo

    trace = source.load(paths, files if paths else replace(files, time_zone=None))
    options = diagnosing.options_for(trace, **analysis_options.arguments(), time_zone=files.time_zone)
    try:
        asked = options.metric if analysis_options.metric else None
        result, shown = _diagnosed(trace, options, asked, html, files.time_zone)
    except NoDataError:
        if not fail_on or not (gate := if_all_failed(trace.dataset.select(options).traffic)):
            raise
    else:
        gate = on_fault(result) if fail_on is FailOn.FAULT else None
        if fail_on is FailOn.SLO and options.slo:
            gate = on_slo(result, options.slo)
        zone = Zone.named(files.time_zone, result.period.end_ns or 0)
        if as_json or form is Format.JSON:
            print_json(result, source=trace.origin, **({"gate": gate} if gate else {}))
        elif form is Format.MARKDOWN:
            sys.stdout.buffer.write(diagnosis_markdown(shown, trace.origin.label, gate, zone).encode())
        else:
            show(diagnosis_report(shown, trace.origin.label, zone))
    if gate:
        sys.stdout.flush()  # so that the gate's line comes last in a CI log
        print(for_terminal(str(gate)), file=sys.stderr)
        raise typer.Exit(_STATUS[gate.status])


def _diagnosed(
    trace: "Trace", options: "AnalysisOptions", asked: "Metric | None", html: Path | None, zone: str | None
) -> tuple["Diagnosis", "Diagnosis"]:
    """As the JSON has it, and with the tail of the latency that a report leads with."""
    from taillens_diagnosis.diagnose import analyze, of_scrapes_alone
    from taillens_diagnosis.drilldown.tail import leading_metric, split_of

    if html is None:
        if result := of_scrapes_alone(trace.dataset, options):
            return result, result
        analysis = analyze(trace.dataset, options)
        return analysis.diagnosis, split_of(analysis, leading_metric(analysis.diagnosis, asked))
    from taillens.api.view import DiagnosisView
    from taillens.base.zones import Zone

    view = DiagnosisView(trace, options, asked)
    page = view.html(Zone.named(zone, view.period.end_ns or 0), trace.markers)
    with opened(html) as file:
        file.write(page.encode(errors="replace"))
    return view.diagnosis, view.shown
