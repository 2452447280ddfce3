"""The Data page: getting traces in, and what the store holds."""

import pandas as pd
import streamlit as st

from taillens import frames
from taillens.dashboard import upload, widgets
from taillens.dashboard.context import Context
from taillens.server.services import Services
from taillens.times import format_time


def show(context: Context) -> None:
    services = context.services
    runs = services.store.runs()
    if not any(run.requests or run.samples for run in runs):
        st.info(
            "The store is empty. Import a file or connect an engine; `taillens demo` shows real recordings."
        )
    widgets.warnings(services.monitor.problems())
    st.subheader("Import files", anchor=False)
    upload.show_form(context)
    _connect(services)
    _sources(services)
    if runs:
        st.subheader("Runs", anchor=False)
        widgets.table(frames.runs_frame(runs), "runs")


def _connect(services: Services) -> None:
    st.subheader("Connect an engine", anchor=False)
    token = (
        'OTEL_EXPORTER_OTLP_TRACES_HEADERS="authorization=Bearer%20$TAILLENS_TOKEN" \\\n'
        * services.needs_token
    )
    st.code(f"{token}vllm serve MODEL --otlp-traces-endpoint {services.urls.otlp_grpc}", "bash")
    widgets.caption(
        f"That is OTLP over gRPC. OTLP over HTTP goes to {services.urls.otlp_http}/v1/traces. "
        f"Both fill the run {services.config.sources.run!r}."
    )


def _sources(services: Services) -> None:
    states = [
        {
            "source": state.name,
            "last delivery (UTC)": None if state.last_ns is None else format_time(state.last_ns),
            "state": state.problem or "working",
        }
        for state in services.monitor.sources()
    ]
    if states:
        st.subheader("Polled sources", anchor=False)
        widgets.table(pd.DataFrame(states), "sources")
