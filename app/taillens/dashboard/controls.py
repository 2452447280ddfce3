"""The sidebar: which run, which of its requests, and what to ask. Each control is kept in the URL."""

from dataclasses import dataclass

import streamlit as st

from taillens.loading import default_run
from taillens.server.services import Services
from taillens_data.runs import Run, RunKind, Traffic
from taillens_data.store import Store

_TIME_HELP = "A time such as 2026-03-01T14:30 (UTC), or 15m for 15 minutes ago. Selects by arrival."


@dataclass(frozen=True)
class Choice:
    """As typed: a time such as `15m` moves on at each refresh."""

    run: str
    since: str | None
    until: str | None
    model: str | None
    replica: str | None
    metric: str
    percentile: float
    slo: str | None


def choose(services: Services, runs: list[Run]) -> tuple[Run, Choice]:
    by_name = {run.name: run for run in sorted(runs, key=lambda run: -run.run_id)}
    with st.sidebar:
        default = list(by_name).index(default_run(runs).name)
        run = by_name[st.selectbox("Run", list(by_name), default, key="run", bind="query-params")]
        since_column, until_column = st.columns(2)
        whole = "last hour" if run.kind is RunKind.LIVE else "start"
        since = since_column.text_input(
            "Since", key="since", placeholder=whole, help=_TIME_HELP, bind="query-params"
        )
        until = until_column.text_input("Until", key="until", placeholder="end", bind="query-params")
        traffic = _traffic(services.store, run.name, (run.run_id, run.created_ns, run.revision))
        model = _filter("Model", {each.model for each in traffic if each.model is not None})
        replica = _filter("Replica", {each.replica for each in traffic})
        metric = st.segmented_control(
            "Tail of",
            ["e2e", "ttft", "tpot"],
            default="e2e",
            required=True,
            format_func=str.upper,
            key="metric",
            bind="query-params",
        )
        percentile = st.number_input(
            "Percentile", 1.0, 99.99, 99.0, 1.0, "%g", key="percentile", bind="query-params"
        )
        slo = st.text_input(
            "SLO",
            services.config.slo or "",
            key="slo",
            placeholder="ttft=200ms,tpot=50ms",
            bind="query-params",
        )
    since_text, until_text, slo_text = (text.strip() or None for text in (since, until, slo))
    return run, Choice(run.name, since_text, until_text, model, replica, metric, percentile, slo_text)


def _filter(label: str, names: set[str]) -> str | None:
    if len(names) < 2:
        return None
    return st.selectbox(label, sorted(names), None, key=label.lower(), placeholder="All", bind="query-params")


@st.cache_resource(max_entries=16, show_spinner=False)
def _traffic(_store: Store, run: str, version: tuple[int, ...]) -> list[Traffic]:
    return _store.traffic(run)
