"""`taillens import` and `taillens runs`: what is in the store."""

from typing import Annotated

import typer

from taillens.cli.options import DataDir, FileOptions, Json
from taillens.cli.output import print_json, print_warnings, reading_progress
from taillens.config import data_folder
from taillens.text import for_terminal

app = typer.Typer(help="List, rename and delete stored runs.", no_args_is_help=True)

RunName = Annotated[str, typer.Argument(metavar="RUN", help="A stored run's name.")]


def import_files(
    paths: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="Files or folders, stored as one run.")
    ],
    *,
    run: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The run to add to. Default: a new one, named after PATH."),
    ] = None,
    data_dir: DataDir = None,
    files: FileOptions,
    as_json: Json = False,
) -> None:
    """Put files in the store. Importing them again changes nothing.

    Example: taillens import spans.jsonl.gz metrics.prom gpu.csv --run before-upgrade
    """
    from taillens import api
    from taillens.report import phrases

    with reading_progress() as progress:
        outcome = api.import_files(
            *paths, run=run, data_dir=data_dir, options=files.parsed(), progress=progress
        )
    if as_json:
        print_json(outcome)
    else:
        print(for_terminal(phrases.imported(outcome)))
        print_warnings(outcome.warnings)


@app.command("list")
def list_runs(data_dir: DataDir = None, as_json: Json = False) -> None:
    """List the stored runs, the one written last first."""
    from taillens.access import open_store
    from taillens.report.layout import show, table
    from taillens.times import format_range

    with open_store(data_folder(data_dir)) as store:
        runs = store.runs()
    if as_json:
        keys = ("name", "kind", "requests", "steps", "samples", "first_ns", "last_ns", "conditions")
        print_json([{key: getattr(run, key) for key in keys} for run in runs])
        return
    rows = [
        [
            run.name,
            run.kind,
            "" if run.first_ns is None or run.last_ns is None else format_range(run.first_ns, run.last_ns),
            *(f"{count:,}" for count in (run.requests, run.steps, run.samples)),
        ]
        for run in runs
    ]
    show([table(["run", "kind", "arrivals", "requests", "steps", "samples"], rows, left=3)])


@app.command()
def rename(
    run: RunName,
    name: Annotated[str, typer.Argument(metavar="NAME", help="Its new name.")],
    data_dir: DataDir = None,
) -> None:
    """Give a run another name."""
    from taillens.access import open_store, require_store

    with open_store(require_store(data_folder(data_dir)), write=True) as store:
        store.rename_run(run, name)
    print(f"Renamed {run!r} to {name!r}.")


@app.command()
def delete(
    run: RunName,
    data_dir: DataDir = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
) -> None:
    """Delete a run and everything in it."""
    from taillens.access import open_store
    from taillens_data.errors import InputError
    from taillens_data.runs import run_named

    with open_store(data_folder(data_dir)) as store:
        requests = run_named(store.runs(), run).requests
    if not yes and not _confirmed(f"Delete run {run!r} and its {requests:,} requests?"):
        raise InputError("Nothing was deleted; answer y, or pass --yes.")
    with open_store(data_folder(data_dir), write=True) as store:
        store.delete_run(run)
    print(f"Deleted {run!r}.")


def _confirmed(question: str) -> bool:
    try:
        return typer.confirm(question, err=True)
    except typer.Abort:  # which would exit with 1, the status of a regression
        return False
