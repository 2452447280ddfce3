"""What commands print beside their reports: JSON, warnings and progress."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TypeVar

from taillens.base.escaping import for_terminal
from taillens.base.json_text import json_text
from taillens_data.errors import InputError

if TYPE_CHECKING:
    from taillens.query.loading import Origin
    from taillens.render.terminal.layout import Report

T = TypeVar("T")


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"
    MARKDOWN = "markdown"


def print_json(result: object, **more: object) -> None:
    print(json_text(result, **more))


def print_result(result: T, report: "Callable[[T, str], Report]", origin: "Origin", as_json: bool) -> None:
    from taillens.render.terminal.layout import show

    if as_json:
        print_json(result, source=origin)
    else:
        show(report(result, origin.label))


def print_warnings(warnings: Iterable[str]) -> None:
    for text in warnings:
        print(f"warning: {for_terminal(text)}", file=sys.stderr)


@contextmanager
def opened(path: Path | None) -> Iterator[BinaryIO]:
    """The file, or standard output."""
    if path is None:
        yield sys.stdout.buffer
        return
    try:
        with path.open("wb") as file:
            yield file
    except OSError as error:
        raise InputError(f"{path} cannot be written ({error.strerror}); choose another place.") from error


@contextmanager
def reading_progress() -> Iterator[Callable[[str, int, int], None]]:
    """A bar on a terminal's stderr, gone when the reading is done."""
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        DownloadColumn(),
        TimeRemainingColumn(),
    )
    with Progress(
        *columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    ) as bar:
        task = bar.add_task("", visible=False)

        def advance(name: str, done: int, total: int) -> None:
            bar.update(
                task, description=for_terminal(Path(name).name), completed=done, total=total, visible=True
            )

        yield advance
