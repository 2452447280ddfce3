"""`taillens whatif` and `taillens tune`."""

from typing import Annotated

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
