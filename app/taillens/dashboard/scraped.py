"""The parts of the first page that come from scrapes."""

import streamlit as st

from taillens.dashboard import widgets
from taillens.render.tables import scrapes as tables
from taillens_diagnosis.core.partial_results import Scraped


def figures(scraped: Scraped) -> None:
    where, why = st.columns(2, gap="medium")
    for place, table, name in (
        (where, tables.phases(scraped), "mean-phases"),
        (why, tables.losses(scraped), "losses"),
    ):
        if table.rows:
            with place.container(gap="xxsmall"):
                widgets.heading(table.title)
                widgets.table(table, name)
    histograms(scraped)


def histograms(scraped: Scraped | None) -> None:
    if (table := tables.histograms(scraped)).rows:
        with st.container(gap="xxsmall"):
            widgets.heading(table.title)
            widgets.table(table, "histograms")
