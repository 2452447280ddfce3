"""Terminal building blocks. All text passes through `plain`, so none of it is read as markup or control."""

from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table as Grid
from rich.text import Text

from taillens.base.escaping import for_terminal
from taillens.render.table import InMs, Table

WIDTH = 110

Report = Iterator[RenderableType]


def plain(text: str, style: str = "") -> Text:
    return Text(for_terminal(text), style)


def heading(text: str) -> RenderableType:
    return Padding(plain(text, "bold"), (1, 0, 0, 0), expand=False)


def table(content: Table) -> Report:
    """With its title and its note. A table without rows shows nothing."""
    if not content.rows:
        return
    names = [each.name if isinstance(each, InMs) else each for each in content.header]
    title = content.title if names == list(content.header) else f"{content.title} (times in ms)"
    grid = Grid(box=None, show_header=any(names), header_style="dim", padding=(0, 0, 0, 2))
    for name, right in zip(names, content.right_aligned(), strict=True):
        grid.add_column(plain(name), justify="right" if right else "left", overflow="fold")
    for row in content.texts(unknown="-"):
        grid.add_row(*map(plain, row))
    yield from [heading(title), grid] if title else [grid]
    if content.note:
        yield Padding(plain(content.note, "dim"), (0, 0, 0, 2))


def warnings(texts: Sequence[str]) -> Report:
    if texts:
        yield heading("Warnings")
        yield labelled(("-", text) for text in texts)


def labelled(pairs: Iterable[tuple[str, str]]) -> Grid:
    grid = Grid(box=None, show_header=False, padding=(0, 0, 0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for label, text in pairs:
        grid.add_row(plain(label), plain(text))
    return grid


def show(blocks: Iterable[RenderableType]) -> None:
    console = Console(highlight=False)
    console.width = min(console.width, WIDTH) if console.is_terminal else WIDTH
    with console.capture() as captured:
        for block in blocks:
            console.print(block)
    # Tables pad every line to their width, which shows when a report is pasted into a chat.
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
