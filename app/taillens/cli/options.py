"""Options that several commands share. A command takes a whole group as one parameter."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from taillens.base.arguments import OneWindow, pairs, source_flag
from taillens.cli.output import reading_progress

if TYPE_CHECKING:
    from taillens.query.loading import Trace
    from taillens_collectors.core.options import ReadOptions

_file_flag = functools.partial(typer.Option, rich_help_panel="How to read files")

Paths = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[PATH...]", help="Files or folders, read as one run. With none, the store is read."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of a report.")]
DataDir = Annotated[
    Path | None,
    typer.Option(metavar="FOLDER", help="The store. Default: TAILLENS_DATA_DIR, else your user data folder."),
]
Cluster = Annotated[
    str | None, source_flag(metavar="ADDRESS", help="Share the work out to this Dask scheduler's workers.")
]
LABEL_HELP = "An attribute or column whose text is kept, whatever it looks like. Repeats."
SELECTOR_HELP = "Only Prometheus's series with these labels: namespace=prod,pod=~vllm.*"
Prometheus = Annotated[
    str | None,
    source_flag(metavar="URL", help="Read the engines' metrics in the window from this Prometheus."),
]
Selector = Annotated[str | None, source_flag(metavar="LABELS", help=SELECTOR_HELP)]
HEADER_HELP = "Send this header to Prometheus: 'X-Scope-OrgID: team'. Repeats."
Headers = Annotated[list[str] | None, source_flag("--prometheus-header", metavar="HEADER", help=HEADER_HELP)]


@dataclass(frozen=True)
class FileOptions:
    replica_from: Annotated[
        str | None, _file_flag(metavar="ATTRIBUTE", help="The attribute or column that tells replicas apart.")
    ] = None
    column: Annotated[
        list[str] | None, _file_flag(metavar="FIELD=COLUMN", help="The column that holds a field. Repeats.")
    ] = None
    unit: Annotated[
        list[str] | None,
        _file_flag(
            metavar="[COLUMN=]UNIT", help="s, ms, us, ns or days, for one column or for all. Repeats."
        ),
    ] = None
    date_order: Annotated[str | None, _file_flag(metavar="dmy|mdy", help="How to read 01/02/2026.")] = None
    time_zone: Annotated[
        str | None,
        _file_flag(
            metavar="ZONE",
            help="Of times that carry none, and of a diagnosis: Europe/Paris, +02:00. Default: UTC.",
        ),
    ] = None
    decimal: Annotated[str | None, _file_flag(metavar=".|,", help="The decimal mark.")] = None
    encoding: Annotated[
        str | None, _file_flag(metavar="NAME", help="Of text files: gbk, cp1251. Default: from the content.")
    ] = None
    success: Annotated[
        list[str] | None, _file_flag(metavar="STATUS", help="A table's status that means success. Repeats.")
    ] = None
    sheet: Annotated[str | None, _file_flag(metavar="NAME", help="The sheet of a workbook to read.")] = None
    label: Annotated[list[str] | None, _file_flag(metavar="KEY", help=LABEL_HELP)] = None

    def parsed(self) -> "ReadOptions":
        from taillens_collectors.core.options import ReadOptions

        units = [item.rpartition("=") for item in self.unit or ()]
        return ReadOptions(
            replica_from=self.replica_from,
            columns=pairs("--column", self.column),
            units={column or "*": unit for column, _, unit in units},
            date_order=self.date_order,
            time_zone=self.time_zone,
            decimal=self.decimal,
            encoding=self.encoding,
            success=tuple(self.success or ()),
            sheet=self.sheet,
            labels=tuple(self.label or ()),
        )


@dataclass(frozen=True)
class Places:
    """Where to read and compute. Only a command may say, never a URL."""

    data_dir: DataDir = None
    cluster: Cluster = None
    prometheus: Prometheus = None
    selector: Selector = None
    prometheus_headers: Headers = None


@dataclass(frozen=True)
class SourceOptions(Places, OneWindow):
    def load(self, paths: list[str] | None, files: FileOptions) -> "Trace":
        from taillens.query.loading import load

        with reading_progress() as progress:
            return load(*paths or (), **vars(self), options=files.parsed(), progress=progress)


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of each dataclass parameter, and gives the command the dataclass."""
    own = inspect.signature(command).parameters
    groups = {
        name: inspect.signature(each.annotation).parameters
        for name, each in own.items()
        if is_dataclass(each.annotation) and isinstance(each.annotation, type)
    }
    flat = [part for name, each in own.items() for part in groups.get(name, {name: each}).values()]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        built = {
            name: own[name].annotation(**{part: values.pop(part) for part in parts})
            for name, parts in groups.items()
        }
        command(**values, **built)

    signature = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in flat])
    run.__signature__ = signature  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in flat}
    return run
