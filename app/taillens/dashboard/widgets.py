"""Streamlit calls that take text from traces. Most widgets read Markdown, so pages go through these."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from taillens.base.escaping import for_markdown, to_csv
from taillens.base.times import timestamp
from taillens.base.zones import Zone
from taillens.dashboard import browser, url
from taillens.dashboard.url import OF_A_RANGE, Changes
from taillens.dashboard.wording import for_page
from taillens.render.charts.time_axis import TimeAxis
from taillens.render.table import Table
from taillens.render.tiles import Tile
from taillens_data.errors import NoDataError, TaillensError
from taillens_diagnosis.core.results import Evidence

MOST_ROWS = 200

_CONFIG = {"displayModeBar": False, "showTips": False, "showAxisDragHandles": False}
_ROW_PX = 30
_LETTER_PX, _CELL_PADDING_PX, _WIDEST_COLUMN_PX = 6.2, 20, 500
_BEFORE_UNIT = re.compile(r"(?<=\d) (?=(?:ms|s|min)\b)")
_EVIDENCE = {
    Evidence.RECORDED: ("green", "fact_check", "The engine recorded its steps: who ran with whom is exact."),
    Evidence.INFERRED: ("violet", "functions", "From request spans, with a cost model fitted to this trace."),
    Evidence.SAMPLED: ("blue", "scatter_plot", "Only some requests have spans, so no culprit is named."),
    Evidence.METRICS: ("blue", "monitoring", "From the engine's gauges, counters and histograms."),
    Evidence.CLIENT_ONLY: ("gray", "visibility_off", "From a load tester's times, without the engine's own."),
}
_MS = 10**6
_WHOLE = 0.95  # of an axis: a box that covers so much does not narrow it


def reword_for(zone: Zone, store_folder: Path) -> None:
    st.session_state["wording"] = (zone, store_folder)


def reworded(text: str) -> str:
    return for_page(text, *st.session_state.get("wording", (Zone(),)))


def message(text: str) -> str:
    """As Markdown, in the page's words."""
    return for_markdown(reworded(text))


def error(problem: Exception | str) -> None:
    st.error(message(str(problem)), icon=":material/error:")


@contextmanager
def showing_errors() -> Iterator[None]:
    """Shows an error in place, so that the rest of the page is still drawn."""
    try:
        yield
    except NoDataError as problem:  # nobody has made a mistake
        info(str(problem))
    except TaillensError as problem:
        error(problem)


def info(text: str) -> None:
    st.info(message(text), icon=":material/info:")


def warnings(texts: Iterable[str]) -> None:
    """Beyond the first two they are folded, so that they do not push the figures off the screen."""
    lines = [message(text) for text in texts]
    if lines:
        st.warning("  \n".join(f":small[{line}]" for line in lines[:2]), icon=":material/warning:")
    if len(lines) > 2:
        with st.expander(f"{len(lines) - 2} more to keep in mind", type="compact"):
            st.markdown("\n".join(f"- {line}" for line in lines[2:]))


def caption(text: str) -> None:
    st.caption(message(text))


def code(text: str, language: str | None = None) -> None:
    """With a copy button, which page.js serves. Streamlit's own is turned off with its CSV export."""
    with st.container(gap=None):
        st.code(text, language, wrap_lines=True)
        st.html('<button class="copy" aria-label="Copy to clipboard">Copy</button>')


def sentence(text: str) -> None:
    """What a page found: the first thing to read."""
    unbroken = _BEFORE_UNIT.sub("&nbsp;", message(text))
    st.markdown(f"#### {unbroken}", anchors=False)


def heading(text: str, meaning: str | None = None) -> None:
    st.subheader(for_markdown(text), anchor=False, help=meaning and for_markdown(meaning))


def section(title: str, meaning: str | None = None, gap: Any = "xsmall") -> DeltaGenerator:
    """A container that begins with a heading."""
    with (container := st.container(gap=gap)):
        heading(title, meaning)
    return container


def row(**look: Any) -> DeltaGenerator:
    return st.container(horizontal=True, vertical_alignment="center", **look)


def labelled(pairs: Iterable[tuple[str, str]]) -> str:
    """Markdown, a line for each."""
    return "  \n".join(f"**{name}:** {message(text)}" for name, text in pairs)


def evidence(grade: Evidence) -> None:
    color, icon, meaning = _EVIDENCE[grade]
    st.badge(f"{grade} evidence", color=color, icon=f":material/{icon}:", help=meaning)  # type: ignore[arg-type]


def tiles(every: Sequence[Tile]) -> None:
    if not every:
        return
    grid = st.grid(len(every), min_column_width=140, gap="xsmall", border=True)
    for tile in every:
        with grid.container(gap="xxsmall"):
            st.metric(for_markdown(tile.label), for_markdown(tile.value), help=for_markdown(tile.meaning))
            lines = [f":gray[{for_markdown(detail)}]" for detail in tile.details]
            if tile.verdict:
                color, mark = {True: ("green", "✓ "), False: ("red", "✗ "), None: ("gray", "")}[tile.good]
                lines.append(f":{color}[**{mark}{for_markdown(tile.verdict)}**]")
            if lines:
                st.markdown("  \n".join(f":small[{line}]" for line in lines))


def tabs(contents: Mapping[str, Callable[[], object]]) -> None:
    """Only the open one is drawn, and the URL says which."""
    chosen = url.get("tab") if url.get("tab") in contents else next(iter(contents))
    for tab, (name, draw) in zip(
        st.tabs(list(contents), **url.bound("tab", chosen)), contents.items(), strict=True
    ):
        if name == chosen:
            with tab:
                draw()


def chart(figure: go.Figure, key: str, about: str) -> None:
    st.plotly_chart(figure, key=key, config=_CONFIG, alt=about)


def time_chart(figure: go.Figure, key: str, about: str, time: TimeAxis, bands: bool = False) -> None:
    """Dragging over it makes that range the view's."""

    def narrow() -> None:
        rows = figure.layout.yaxis.range if bands else None
        url.update(dragged(st.session_state[key]["selection"], time, rows))

    if browser.is_narrow():  # a swipe must scroll
        chart(figure, key, about)
        return
    st.plotly_chart(figure, key=key, config=_CONFIG, alt=about, on_select=narrow, selection_mode="box")


def clickable_chart(figure: go.Figure, key: str, about: str, on_click: Callable[[int], None]) -> None:
    """`on_click` gets the number that the clicked mark carries."""
    state = st.plotly_chart(
        figure, key=key, config=_CONFIG, alt=about, on_select="rerun", selection_mode="points"
    )
    for point in state["selection"]["points"]:
        if isinstance(number := point.get("customdata"), int) and number >= 0:
            on_click(number)


def table(
    content: Table,
    name: str,
    *,
    on_open: Callable[[int], None] | None = None,
    openable: Sequence[bool] | None = None,
    action: str = "Open",
    rows: int = 10,
    columns: Mapping[str, Any] | None = None,
) -> None:
    """With a download of all its rows, in which no name can become a spreadsheet's formula."""
    frame = content.frame()
    shown = frame.head(MOST_ROWS).copy()
    config: dict[str, Any] = {}
    for column, right in zip(frame, content.right_aligned(), strict=True):
        if frame[column].dtype.kind in "iuf":
            config[str(column)] = st.column_config.NumberColumn(format="localized")
            continue
        shown[column] = shown[column].map(lambda text: str(text)[:300], na_action="ignore")
        # Streamlit's own width comes from a sample of the rows, and cuts a longer cell in another.
        letters = max(map(len, [str(column), *shown[column].dropna()]))
        width = min(_CELL_PADDING_PX + round(_LETTER_PX * letters), _WIDEST_COLUMN_PX)
        config[str(column)] = st.column_config.TextColumn(width=width, alignment="right" if right else None)
    if columns and not browser.is_narrow():  # a phone has room for a figure, but not for its bar
        config |= columns
    if on_open:
        shown.insert(0, " ", [action if not openable or openable[k] else None for k in range(len(shown))])
        width = 32 + 8 * len(action)
        config[" "] = st.column_config.ButtonColumn(width=width, pinned=True, key=f"open {name}")
    height = _ROW_PX * min(len(shown), rows) + 36
    with st.container(gap=None):
        st.dataframe(
            shown,
            height=height,
            hide_index=True,
            row_height=_ROW_PX,
            column_config=config,
            placeholder="",
            key=f"table-{name}",
            alt=name.replace("-", " "),
        )
        with row():
            _download_csv(frame, name, rows)
            if content.note:
                caption(content.note)
    if on_open and (click := st.session_state.get(f"open {name}")):
        on_open(click["row"])


def prose_table(content: Table, name: str) -> None:
    """For cells that are sentences, which must wrap."""
    with st.container(gap=None):
        frame = content.frame()
        cells = frame.head(MOST_ROWS).fillna("").map(lambda cell: message(str(cell)))
        if browser.is_narrow():  # a column would be one word wide
            for first, *rest in cells.itertuples(index=False):
                named = zip(map(for_markdown, cells.columns[1:]), rest, strict=True)
                st.markdown(
                    "  \n".join([f"**{first}**", *(f":gray[{name}:] {cell}" for name, cell in named if cell)])
                )
                st.space("xsmall")
        else:
            st.table(cells, border="horizontal", hide_index=True)
        _download_csv(frame, name, MOST_ROWS)


def _download_csv(frame: pd.DataFrame, name: str, rows_in_view: int) -> None:
    more = f" (all {len(frame):,} rows)" if len(frame) > rows_in_view else ""
    download(f"CSV{more}", partial(to_csv, frame), f"{name}.csv", "text/csv", type="tertiary")


def download(label: str, make: Callable[[], str], file_name: str, mime: str, **look: Any) -> None:
    """Made only when it is clicked."""
    icon = ":material/download:"
    st.download_button(
        label, make, file_name, mime, f"download-{file_name}", on_click="ignore", icon=icon, **look
    )


def dragged(selection: Mapping[str, Any], time: TimeAxis, log_rows: Sequence[float] | None = None) -> Changes:
    """A box gives the time range. On the heat map, whose rows span `log_rows`, it also gives a band."""
    if not selection["box"]:
        return {}
    box = selection["box"][-1]
    since, until = sorted(_time_ns(edge, time) for edge in box["x"])
    changes: dict[str, object] = {"band": None}
    if until - since >= _MS and until - since < _WHOLE * (time.end_ns - time.start_ns):
        changes |= {"since": timestamp(since), "until": timestamp(until), **dict.fromkeys(OF_A_RANGE)}
    if log_rows is not None and box["yref"] == "y":
        low, high = sorted(box["y"])
        if 0 < low < high and np.log10(high / low) < _WHOLE * (log_rows[1] - log_rows[0]):
            changes["band"] = f"{low:.4g}~{high:.4g}"
    return changes


def _time_ns(edge: str | float, time: TimeAxis) -> int:
    wall = pd.Timestamp(edge) if isinstance(edge, str) else pd.Timestamp(edge, unit="ms")
    return int((wall - time.zone.offset).value)
