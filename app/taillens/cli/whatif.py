"""`taillens whatif`, `taillens tune` and `taillens capacity`."""

from dataclasses import replace
from typing import Annotated

import typer

from taillens.base.arguments import Changes, PredictFlags, Slo, analysis_flag, pairs
from taillens.cli.options import FileOptions, Json, Paths, SourceOptions
from taillens.cli.output import print_result


def whatif(
    paths: Paths = None,
    *,
    changes: Changes = None,
    slo: Slo = None,
    engine: PredictFlags,
    source: SourceOptions,
    files: FileOptions,
    as_json: Json = False,
) -> None:
    """Predict the latencies of a change, on the run's own traffic.

    Example: taillens whatif spans.jsonl.gz --set max_num_batched_tokens=2048

    With no --set, it shows how well the replay reproduces the run, and lists the keys.
    """
    from taillens.api import predicting
    from taillens.render.terminal.whatif import prediction_report

    wanted = pairs("--set", changes)
    trace = source.load(paths, files)
    result = predicting.whatif(trace, wanted, slo=slo, **engine.arguments())
    print_result(result, prediction_report, trace.origin, as_json)


def tune(
    paths: Paths = None,
    *,
    slo: Annotated[
        str, analysis_flag(metavar="BOUNDS", help="The bounds to hold: ttft=200ms,tpot=50ms,target=90%.")
    ],
    engine: PredictFlags,
    source: SourceOptions,
    files: FileOptions,
    as_json: Json = False,
) -> None:
    """Search the engine's settings for the most goodput inside an SLO.

    Example: taillens tune spans.jsonl.gz --slo ttft=200ms,tpot=50ms
    """
    from taillens.api import predicting
    from taillens.render.terminal.whatif import tuning_report

    trace = source.load(paths, files)
    result = predicting.tune(trace, slo=slo, **engine.arguments())
    print_result(result, tuning_report, trace.origin, as_json)


def capacity(
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PATH...]", help="A load test or spans. Several are the levels of a sweep."),
    ] = None,
    *,
    slo: Slo = None,
    traffic: Annotated[
        str | None,
        analysis_flag(metavar="5x|RATE", help="To size for: requests/s, or times the highest measured."),
    ] = None,
    gpu_hour: Annotated[
        float | None, analysis_flag(metavar="PRICE", help="Of all the GPUs of one replica, for an hour.")
    ] = None,
    engine: PredictFlags,
    source: SourceOptions,
    files: FileOptions,
    as_json: Json = False,
) -> None:
    """Say how many users and requests a replica takes, where the knee is, and how many replicas it needs.

    Example: taillens capacity runs/sweep --slo ttft=500ms,tpot=50ms --traffic 120 --gpu-hour 2.50
    """
    from taillens.api import sizing
    from taillens.render.terminal.whatif import capacity_report

    traces = [source.load([path], files) for path in paths or ()] or [source.load(None, files)]
    result = sizing.capacity(traces, slo=slo, traffic=traffic, gpu_hour=gpu_hour, **engine.arguments())
    origin = replace(
        traces[0].origin, label=", ".join(each.origin.label for each in traces), paths=tuple(paths or ())
    )
    print_result(result, capacity_report, origin, as_json)
