"""`taillens alerts`."""

from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from taillens.base.arguments import pairs
from taillens.base.config import data_folder, load_config
from taillens.base.escaping import for_terminal
from taillens.base.times import format_time, parse_duration_s
from taillens.cli.options import DataDir, FileOptions, Json, Paths, SourceOptions, with_groups
from taillens.cli.output import print_json, print_result
from taillens_data.errors import InputError

if TYPE_CHECKING:
    from taillens.alerts.service import AlertService

app = typer.Typer(
    help="Alerts: list, silence and accept them, and try the rules and receivers.", no_args_is_help=True
)

ConfigFile = Annotated[Path | None, typer.Option(metavar="FILE", help="The server's settings, in TOML.")]


@app.command("list")
def list_alerts(data_dir: DataDir = None, as_json: Json = False) -> None:
    """Show the alerts, rules, silences, receivers and recent history."""
    from taillens.alerts.report import status_report
    from taillens.render.terminal.layout import show

    with _alerts(data_dir) as service:
        status = service.status()
    if as_json:
        print_json(status)
    else:
        show(status_report(status))


@app.command("silence")
def silence(
    matchers: Annotated[
        list[str] | None,
        typer.Argument(metavar="[LABEL=VALUE...]", help="All must match. With none, everything."),
    ] = None,
    length: Annotated[str, typer.Option("--for", metavar="DURATION", help="How long.")] = "1h",
    comment: Annotated[str, typer.Option(metavar="TEXT", help="Why.")] = "",
    data_dir: DataDir = None,
) -> None:
    """Send no notice of matching alerts for a while. They are still evaluated and recorded.

    Example: taillens alerts silence rule=silent replica=vllm/gpu-3 --for 2h --comment maintenance
    """

    wanted, seconds = pairs("The matcher", matchers or ()), parse_duration_s(length)
    with _alerts(data_dir, write=True) as service:
        made = service.silence(wanted, seconds, comment)
    what = "the matching" if wanted else "all"
    print(f"Silence {made.id} covers {what} alerts until {format_time(made.until_ns)} UTC.")


@app.command("unsilence")
def unsilence(silence_id: Annotated[str, typer.Argument(metavar="ID")], data_dir: DataDir = None) -> None:
    """End a silence. What is still firing is told at the next pass."""

    with _alerts(data_dir, write=True) as service:
        service.end_silence(silence_id)
    print(f"Ended silence {silence_id}.")


@app.command("accept")
def accept(incident: Annotated[str, typer.Argument(metavar="INCIDENT")], data_dir: DataDir = None) -> None:
    """Take a lasting change as the new normal: its alert ends, and the rolling baseline starts afresh."""

    with _alerts(data_dir, write=True) as service:
        service.accept(incident)
    print(
        f"Incident {incident} ends at the next pass. Its rule then needs about seven minutes to learn again."
    )


@app.command("test")
def check_receivers(config: ConfigFile = None, data_dir: DataDir = None, as_json: Json = False) -> None:
    """Send a trial to every receiver of --config, or else of the running server. Exits 2 if one fails."""
    from taillens.alerts.notifier import send_test

    if config is None:
        with _alerts(data_dir) as service:
            deliveries = service.send_test()
    else:
        settings = load_config(config)
        settings.alerts.resolve(settings.slo)
        deliveries = send_test(settings.alerts.receivers, settings.server.public_url)
    if not deliveries:
        raise InputError("No receiver is set; add one under [[alerts.receivers]], as docs/alerts.md shows.")
    if as_json:
        print_json(deliveries)
    else:
        for each in deliveries:
            print(for_terminal(f"{each.receiver}: {each.problem or 'delivered.'}"))
    raise typer.Exit(2 if any(each.problem for each in deliveries) else 0)


@app.command("replay")
@with_groups
def replay(
    paths: Paths = None,
    *,
    config: ConfigFile = None,
    baseline: Annotated[
        str | None,
        typer.Option(metavar="PATH|run:NAME", help="A calm recording, in place of the rolling baseline."),
    ] = None,
    slo: Annotated[
        str | None, typer.Option(metavar="BOUNDS", help="For burn rate: ttft=200ms,target=99%.")
    ] = None,
    source: SourceOptions,
    files: FileOptions,
    as_json: Json = False,
) -> None:
    """Show what would have fired on a recording. Nothing is sent or stored.

    Example: taillens alerts replay incident/ --baseline healthy/ --slo ttft=200ms
    """
    from taillens.alerts.replay import replay as replayed
    from taillens.alerts.report import replay_report
    from taillens.query.loading import RUN_PREFIX, load
    from taillens_diagnosis.alerts.rules import LEARNING

    settings = load_config(config, {"slo": slo})
    source = replace(
        source, data_dir=source.data_dir or (Path(settings.data_dir) if settings.data_dir else None)
    )
    rules = settings.alerts.resolve(settings.slo)
    if baseline is None:
        names = {rule.baseline for rule in rules if rule.baseline}
        pinned = {name: load(run=name, data_dir=source.data_dir) for name in names}
    else:
        rules = tuple(replace(rule, baseline=baseline) if rule.kind in LEARNING else rule for rule in rules)
        options = FileOptions() if baseline.startswith(RUN_PREFIX) else files
        pinned = {baseline: load(baseline, data_dir=source.data_dir, options=options.parsed())}
    trace = source.load(paths, files)
    result = replayed(trace, rules, settings.alerts.interval_s, pinned)
    print_result(result, replay_report, trace.origin, as_json)


def _alerts(data_dir: Path | None, write: bool = False) -> "AbstractContextManager[AlertService]":
    from taillens.alerts.service import open_alerts

    return open_alerts(data_folder(data_dir), write=write)
