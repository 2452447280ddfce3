"""`taillens import` and `taillens runs`: what is in the store."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from taillens.base.arguments import source_flag
from taillens.base.config import data_folder
from taillens.base.escaping import for_terminal
from taillens.base.times import format_time, parse_time_ns
from taillens.cli.options import DataDir, FileOptions, Headers, Json, Prometheus, Selector
from taillens.cli.output import print_json, print_warnings, reading_progress
from taillens_data.errors import InputError

if TYPE_CHECKING:
    from taillens_data.store import StoreAccess

app = typer.Typer(
    help="Stored runs: list, pin, mark, describe, rename and delete them.", no_args_is_help=True
)

RunName = Annotated[str, typer.Argument(metavar="RUN", help="A stored run's name.")]


def import_files(
    paths: Annotated[
        list[str] | None, typer.Argument(metavar="PATH...", help="Files or folders, stored as one run.")
    ] = None,
    *,
    run: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The run to add to. Default: a new one, named after PATH."),
    ] = None,
    data_dir: DataDir = None,
    prometheus: Prometheus = None,
    selector: Selector = None,
    prometheus_headers: Headers = None,
    since: Annotated[str | None, source_flag(metavar="TIME", help="Prometheus's scrapes from then.")] = None,
    until: Annotated[str | None, source_flag(metavar="TIME", help="And before then.")] = None,
    files: FileOptions,
    as_json: Json = False,
) -> None:
    """Put files, or Prometheus's scrapes, in the store. Importing them again changes nothing.

    Example: taillens import spans.jsonl.gz metrics.prom gpu.csv --run before-upgrade
    """
    from taillens.query import importing
    from taillens.render import phrases

    with reading_progress() as progress:
        outcome = importing.import_files(
            *paths or (),
            run=run,
            data_dir=data_dir,
            prometheus=prometheus,
            selector=selector,
            prometheus_headers=prometheus_headers,
            since=since,
            until=until,
            options=files.parsed(),
            progress=progress,
        )
    if as_json:
        print_json(outcome)
    else:
        print(for_terminal(phrases.imported(outcome)))
        print_warnings(outcome.warnings)


@app.command("list")
def list_runs(data_dir: DataDir = None, as_json: Json = False) -> None:
    """List the stored runs, the one written last first."""
    from taillens.base.zones import Zone
    from taillens.render.table import Table
    from taillens.render.tables.runs import run_records, runs_table
    from taillens.render.terminal.layout import plain, show, table

    with _store(data_dir) as store:
        runs = store.runs()
        markers = {run.name: store.markers(run.name) for run in runs}
    if as_json:
        print_json(run_records(runs, markers))
        return
    marks = [[run, format_time(each.time_ns), each.label] for run in markers for each in markers[run][-10:]]
    listed = table(runs_table(runs, Zone()).without("Note")) if runs else [plain("The store holds no runs.")]
    show([*listed, *table(Table("Deploy markers", ["Run", "Marked at (UTC)", "Label"], marks))])


@app.command()
def pin(
    run: RunName,
    name: Annotated[
        str | None, typer.Option("--as", metavar="NAME", help="Pin a copy under this name.")
    ] = None,
    since: Annotated[str | None, typer.Option(metavar="TIME", help="Copy arrivals from then.")] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Copy arrivals before then.")] = None,
    data_dir: DataDir = None,
) -> None:
    """Keep a run, or a part of one, as a baseline that never expires.

    Example: taillens runs pin live --since 1h --as good-monday
    """
    from taillens.query.loading import make_window

    if name is None and (since or until):
        raise InputError("A part of a run is pinned as a copy; name it with --as NAME.")
    window = make_window(since, until, None, None)
    with _store(data_dir, write=True) as store:
        if name is None:
            store.pin_run(run, True)
            print(f"Pinned {run!r}.")
        else:
            print(f"Pinned {store.pin_window(run, window, name).requests:,} requests of {run!r} as {name!r}.")


@app.command()
def unpin(run: RunName, data_dir: DataDir = None) -> None:
    """Let a pinned run expire like any other."""
    with _store(data_dir, write=True) as store:
        store.pin_run(run, False)
    print(f"Unpinned {run!r}.")


@app.command()
def mark(
    label: Annotated[str, typer.Argument(metavar="LABEL", help="What changed, such as a release's name.")],
    run: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the live run.")] = None,
    at: Annotated[str | None, typer.Option(metavar="TIME", help="When it changed. Default: now.")] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the markers with this label.")] = False,
    data_dir: DataDir = None,
) -> None:
    """Mark a deploy, so that before and after can be compared.

    Example: taillens runs mark v1.42
    """
    from taillens_data.runs import live_run

    with _store(data_dir, write=True) as store:
        if remove:
            store.unmark(run or live_run(store.runs()).name, label)
            print(f"Removed the marker {label!r}.")
        else:
            marker = store.mark(run, label, parse_time_ns(at))
            print(f"Marked {label!r} on {marker.run!r} at {format_time(marker.time_ns)} UTC.")


@app.command("set")
def set_conditions(
    run: RunName,
    conditions: Annotated[
        list[str], typer.Argument(metavar="KEY=VALUE...", help="KEY= takes back what was set.")
    ],
    data_dir: DataDir = None,
) -> None:
    """State a run's conditions, which compare shows side by side.

    Example: taillens runs set before-upgrade hardware=H200 precision=fp8
    """
    from taillens_data.runs import run_named

    if lacking := [item for item in conditions if "=" not in item]:
        raise InputError(f"{lacking[0]!r} has no value; write KEY=VALUE, or KEY= to take one back.")
    changes = {key: value or None for key, _, value in (item.partition("=") for item in conditions)}
    with _store(data_dir, write=True) as store:
        store.state_conditions(run, changes)
        known = run_named(store.runs(), run).known_conditions
    for key, value in sorted(known.items()):
        print(for_terminal(f"{key} = {value}"))


@app.command()
def rename(
    run: RunName,
    name: Annotated[str, typer.Argument(metavar="NAME", help="Its new name.")],
    data_dir: DataDir = None,
) -> None:
    """Give a run another name."""
    with _store(data_dir, write=True) as store:
        store.rename_run(run, name)
    print(f"Renamed {run!r} to {name!r}.")


@app.command()
def delete(
    run: RunName,
    data_dir: DataDir = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
) -> None:
    """Delete a run and everything in it."""
    from taillens_data.runs import run_named

    with _store(data_dir) as store:
        requests = run_named(store.runs(), run).requests
    if not yes and not _confirmed(f"Delete run {run!r} and its {requests:,} requests?"):
        raise InputError("Nothing was deleted; answer y, or pass --yes.")
    with _store(data_dir, write=True) as store:
        store.delete_run(run)
    print(f"Deleted {run!r}.")


def _store(data_dir: Path | None, write: bool = False) -> "AbstractContextManager[StoreAccess]":
    from taillens.query.access import open_store, require_store

    return open_store(require_store(data_folder(data_dir)), write=write)


def _confirmed(question: str) -> bool:
    try:
        return typer.confirm(question, err=True)
    except typer.Abort:  # which would exit with 1, the status of a regression
        return False
