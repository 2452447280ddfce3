"""Streamlit calls that take text from traces. Most widgets read Markdown, so pages go through these."""

from collections.abc import Iterable
from functools import partial

import pandas as pd
import plotly.graph_objects as go
import streamlit as st

from taillens.text import for_markdown, to_csv


def error(problem: Exception | str) -> None:
    st.error(for_markdown(str(problem)), icon=":material/error:")


def warnings(texts: Iterable[str]) -> None:
    if listing := "\n".join(f"- {for_markdown(text)}" for text in texts):
        st.warning(listing)


def caption(text: str) -> None:
    st.caption(for_markdown(text))


def chart(figure: go.Figure, key: str) -> None:
    st.plotly_chart(figure, key=key, config={"displayModeBar": False})


def table(frame: pd.DataFrame, name: str) -> None:
    """With a download of our own, in which no name can become a spreadsheet's formula."""
    numbers = {
        str(column): st.column_config.NumberColumn(format="localized")
        for column in frame.select_dtypes("number")
    }
    st.dataframe(frame, hide_index=True, column_config=numbers, placeholder="")
    st.download_button(
        "CSV",
        partial(to_csv, frame),
        f"{name}.csv",
        "text/csv",
        key=f"download {name}",
        on_click="ignore",
        type="tertiary",
        icon=":material/download:",
    )
