"""`taillens diagnose`."""

from pathlib import Path
from typing import Annotated

import typer

from taillens.cli.options import AnalysisFlags, FileOptions, Json, Paths, SourceOptions
from taillens.cli.output import opened, print_result
from taillens.cli.startup import keep_arrow_from_importing_pandas


def diagnose(
    paths: Paths = None,
    *,
    source: SourceOptions,
    analysis_options: AnalysisFlags,
    files: FileOptions,
    as_json: Json = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a self-contained report.")
    ] = None,
) -> None:
    """Say where the tail's time went, and why.

    Example: taillens diagnose spans.jsonl.gz --slo ttft=200ms,tpot=50ms

    Or from metrics alone: taillens diagnose --prometheus http://localhost:9090 --since 2h
    """
    if paths and html is None:
        keep_arrow_from_importing_pandas()
    from taillens.api import diagnosing
    from taillens.render.terminal.diagnosis import diagnosis_report

    trace = source.load(paths, files)
    if html is None:
        result = diagnosing.diagnose(trace, **vars(analysis_options))
    else:
        from taillens.api.view import DiagnosisView
        from taillens.base.zones import Zone

        view = DiagnosisView(trace, diagnosing.options_for(trace, **vars(analysis_options)))
        result = view.of_metrics or view.diagnosis
        page = view.html(Zone(), trace.markers)
        with opened(html) as file:
            file.write(page.encode(errors="replace"))
    print_result(result, diagnosis_report, trace.origin, as_json)
