"""The command line: one module per group of commands. Each imports its heavy work only when it runs."""

import atexit
import gc
import os
import sys
import traceback
from importlib.metadata import version
from typing import Annotated

import typer

from taillens.base.escaping import for_terminal
from taillens.cli import alerts, bench, compare, diagnose, lab, requests, runs, serve, store, whatif
from taillens.cli.options import with_groups
from taillens_data.errors import NoDataError, TaillensError

BAD_INPUT, NO_FIGURE = 2, 3
ONE_BLAS_THREAD = "OPENBLAS_NUM_THREADS", "1"  # the matrices are tiny, and more threads only spin
ANALYSES = ("diagnose", "requests", "sql", "compare", "whatif", "tune", "capacity")
_OBJECTS_BETWEEN_COLLECTIONS = 200_000  # Python's 700 searches the modules' own objects over and over

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("demo")(with_groups(serve.demo))
app.command("serve")(with_groups(serve.serve))
app.command("diagnose")(with_groups(diagnose.diagnose))
app.command("requests")(with_groups(requests.requests))
app.command("sql")(with_groups(requests.sql))
app.command("compare")(with_groups(compare.compare))
app.command("whatif")(with_groups(whatif.whatif))
app.command("tune")(with_groups(whatif.tune))
app.command("capacity")(with_groups(whatif.capacity))
app.command("import")(with_groups(runs.import_files))
app.command("export")(store.export)
app.command("restore")(store.restore)
app.command("scrub")(store.scrub)
app.command("lab")(lab.lab)
app.command("bench")(with_groups(bench.bench))
app.add_typer(alerts.app, name="alerts")
app.add_typer(runs.app, name="runs")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"taillens {version('taillens')}")
        raise typer.Exit


@app.callback()
def _taillens(
    context: typer.Context,
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Tail-latency diagnosis for LLM inference: why the P99 is slow, and who delayed whom."""
    if context.invoked_subcommand in (*ANALYSES, "import"):  # these end in seconds
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        atexit.register(gc.freeze)  # or the interpreter would search them once more as it exits


def main() -> None:
    os.environ.setdefault(*ONE_BLAS_THREAD)
    try:
        app(prog_name="taillens")
    except TaillensError as error:
        print(f"taillens: {for_terminal(str(error))}", file=sys.stderr)
        sys.exit(NO_FIGURE if isinstance(error, NoDataError) else BAD_INPUT)
    except Exception:  # Python would exit with 1, which a CI gate reads as "regression"
        traceback.print_exc()
        sys.exit(BAD_INPUT)
