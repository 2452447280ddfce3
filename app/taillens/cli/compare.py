"""`taillens compare`."""

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from taillens.base.arguments import CompareFlags, Filters, TwoWindows, values_of
from taillens.base.config import data_folder
from taillens.cli.options import FileOptions, Json, Places, SourceOptions
from taillens.cli.output import Format, print_json

if TYPE_CHECKING:
    from taillens.query.loading import Trace

_STATUS = {"regression": 1, "trade_off": 3, "inconclusive": 3}


@dataclass(frozen=True)
class Sides(Places, TwoWindows):
    def load(self, base: str | None, candidate: str | None, files: FileOptions) -> tuple["Trace", "Trace"]:
        windows = self.bounds(base, candidate)
        if self.marker is not None:
            return self._around(self.marker)
        shared = values_of(self, Filters) | values_of(self, Places)
        before, after = (
            SourceOptions(**shared, since=since, until=until).load(
                None if path is None else [path], FileOptions() if _stored(path) else files
            )
            for path, (since, until) in zip((base, candidate), windows, strict=True)
        )
        return before, after

    def _around(self, marker: str) -> tuple["Trace", "Trace"]:
        from taillens.api import comparing
        from taillens.query.access import open_store
        from taillens.query.loading import with_scrapes
        from taillens.query.prometheus import prometheus_source

        source = prometheus_source(self.prometheus, self.selector, self.prometheus_headers)
        with open_store(data_folder(self.data_dir)) as store:
            before, after = comparing.around_marker(store, self, marker, self.span, self.cluster)
        return with_scrapes(before, source), with_scrapes(after, source)


def compare(
    base: Annotated[str | None, typer.Argument(metavar="BASE", help="A PATH or run:NAME.")] = None,
    candidate: Annotated[str | None, typer.Argument(metavar="CANDIDATE", help="A PATH or run:NAME.")] = None,
    *,
    sides: Sides,
    asked: CompareFlags,
    files: FileOptions,
    form: Annotated[Format, typer.Option("--format", help="Markdown suits a pull request.")] = Format.TEXT,
    as_json: Json = False,
) -> None:
    """Say whether the candidate is worse than the base, and why.

    Exits 1 if so, and 3 on a trade-off or if it cannot tell. With --slo, its attainment decides first.

    Example: taillens compare run:v1 candidate/ --warmup 10s --format markdown
    """
    arguments = asked.arguments()
    from taillens.api import comparing
    from taillens.render.markdown import markdown
    from taillens.render.terminal.comparison import comparison_report
    from taillens.render.terminal.layout import show

    result = comparing.compare(*sides.load(base, candidate, files), **arguments)
    if as_json or form is Format.JSON:
        print_json(result)
    elif form is Format.MARKDOWN:
        sys.stdout.buffer.write(markdown(result).encode())
    else:
        show(comparison_report(result))
    raise typer.Exit(_STATUS.get(result.verdict, 0))


def _stored(path: str | None) -> bool:
    return path is not None and path.startswith("run:")
