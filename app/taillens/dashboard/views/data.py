"""Getting traces in, how fresh they are, and what the store holds."""

import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import streamlit as st

from taillens.base.config import Role
from taillens.dashboard import browser, run_actions, upload, url, widgets
from taillens.dashboard.cache import REFRESH_S
from taillens.dashboard.context import Context
from taillens.render.table import Table
from taillens.render.tables.runs import runs_table
from taillens.server import following
from taillens.server.auth import LOGOUT_PATH
from taillens.server.monitoring import Monitor
from taillens.server.services import Services
from taillens_data.errors import InputError
from taillens_data.runs import Run, RunKind
from taillens_diagnosis.core import words

_BEHIND_S = 60  # two background diagnoses
# The command, and where the engine's own gauges are scraped.
_ENGINES = {
    "vLLM": ("vllm serve MODEL --otlp-traces-endpoint {url}", "http://localhost:8000/metrics"),
    "vLLM with steps": (
        "vllm serve MODEL --otlp-traces-endpoint {url} \\\n  --scheduler-cls taillens_probe.vllm.Scheduler",
        "http://localhost:8000/metrics",
    ),
    "SGLang": (
        "python -m sglang.launch_server --model-path MODEL --enable-metrics \\\n"
        "  --enable-trace --otlp-traces-endpoint {address}",
        "http://localhost:30000/metrics",
    ),
    "TensorRT-LLM": (
        "trtllm-serve MODEL --otlp_traces_endpoint {url}",
        "http://localhost:8000/prometheus/metrics",
    ),
    "TGI": ("text-generation-launcher --model-id MODEL --otlp-endpoint {url}", None),
    "Any OpenTelemetry SDK": (
        "export OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=http/protobuf\n"
        "export OTEL_EXPORTER_OTLP_TRACES_ENDPOINT={http}/v1/traces",
        None,
    ),
}
_SIGN_OUT = f"""<form action="{LOGOUT_PATH}" method="post"><button style="font: inherit; color: inherit;
background: none; border: 1px solid #8886; border-radius: 6px; padding: 6px 12px">Sign out</button></form>"""
_NO_REQUEST = (
    "but no request could be read from them. They may be a proxy's or an application's, lack token counts, "
    "or wait for their trace's root span. Send the engine's own spans, as shown below."
)
_NOTES = {
    "vLLM with steps": "Install taillens-probe beside vLLM first. It adds batches, preemptions and aborts.",
    "TensorRT-LLM": "It sends a span only with return_perf_metrics on.",
}


def show(context: Context) -> None:
    if not any(map(_has_data, context.runs)):
        widgets.sentence(
            "The store is empty. Drop in a load test or a log, or connect an engine or Prometheus."
        )
        st.caption("To look around first, `taillens demo` opens real recordings.")
        browser.every(2, "first-data", partial(_wait_for_data, context))
    upload.show_outcome()
    with widgets.section("Import files"):
        upload.show_form(context)
    browser.every(REFRESH_S, "sources", lambda _: _sources(context))
    if context.runs:
        _runs(context)
    _prometheus(context)
    _connect(context.services)
    if context.services.needs_token:  # a link button would open another tab
        st.html(_SIGN_OUT)


def _has_data(run: Run) -> bool:
    return bool(run.requests or run.samples)


def _wait_for_data(context: Context, timer_fired: bool) -> None:
    if timer_fired and (run := next(filter(_has_data, context.services.store.runs()), None)):
        context.open_run(run.name)


def _runs(context: Context) -> None:
    runs = context.runs
    with widgets.section("Runs"):
        widgets.table(
            runs_table(runs, context.zone), "runs", on_open=lambda row: context.open_run(runs[row].name)
        )
        run_actions.show(context)


def _sources(context: Context) -> None:
    store, monitor, now_ns = context.services.store, context.services.monitor, time.time_ns()

    def lag(last_ns: int | None) -> str:
        if last_ns is None:
            return "never"
        return f"{words.duration(abs(now_ns - last_ns) / 1e6)} {'ago' if last_ns <= now_ns else 'ahead'}"

    states = {state.name: state for state in monitor.sources()}
    polled = states.pop(following.SOURCE_NAME, None)
    rows = [(each.name, "polled", lag(each.last_ns), each.problem or "working") for each in states.values()]
    source = None
    with suppress(InputError):  # the section on Prometheus shows it
        source = following.followed(context.services)
    if source:
        saved = following.progress_of(context.services, source)
        newest_ns = saved.position.newest_ms * 10**6 if saved and saved.position.newest_ms else None
        working = (" ".join(saved.warnings) or "working") if polled and saved else "starting"
        state = (polled and polled.problem) or working
        rows.insert(0, (source.label, "metrics", lag(newest_ns), state))
    for run in store.runs():
        for each in context.traffic(run) if run.kind is RunKind.LIVE else ():
            held = f"{words.count(each.requests, 'request')} in run {run.name}"
            rows.append(
                (each.replica, f"spans of {each.model or 'an unnamed model'}", lag(each.last_ns), held)
            )
    with widgets.section(
        "Sources", "Counted from the newest request's arrival. Its span is sent only when it ends."
    ):
        unstored, problems = list(_unstored(monitor, now_ns)), monitor.problems()
        if (behind_s := monitor.backlog_s()) >= _BEHIND_S:
            problems.append(f"The background diagnosis is {words.duration(1000 * behind_s)} behind.")
        widgets.warnings([*unstored, *problems])
        if rows:
            widgets.table(Table("Sources", ["Source", "Gives", "Newest data", "State"], rows), "sources")
        elif not unstored:
            widgets.caption(
                "No span has arrived, and this server polls nothing. If an engine is sending, check its "
                "address and protocol: HTTP that is sent to the gRPC port leaves no trace here."
            )


def _unstored(monitor: Monitor, now_ns: int) -> Iterator[str]:
    """What has arrived since the server's start and gave no request, and why."""
    if monitor.spans and not monitor.requests:
        yield f"{words.count(monitor.spans, 'span')} arrived since the server started, {_NO_REQUEST}"
    for reason, loss in sorted(monitor.losses.items(), key=lambda each: -each[1].last_ns):
        what, ago = (
            "refused" if reason else "stored only in part",
            words.duration((now_ns - loss.last_ns) / 1e6),
        )
        yield f"{words.count(loss.exports, 'export')} {what}, most recently {ago} ago. {loss.why}"


def _prometheus(context: Context) -> None:
    services, meaning = context.services, "The engines' metrics alone are enough for a finding."
    with widgets.section("Connect Prometheus", meaning), widgets.showing_errors():
        if (source := following.followed(services)) is None:
            _prometheus_form(context)
            return
        widgets.caption(f"{source.label} fills the run {services.config.sources.run!r}.")
        if following.configured(services.config):
            st.caption("It is named in this server's settings.")
        elif context.action("Disconnect"):
            following.disconnect(services)
            st.rerun()


def _prometheus_form(context: Context) -> None:
    with st.form("prometheus", border=False), st.container(horizontal=True, vertical_alignment="bottom"):
        address = st.text_input("Prometheus URL", placeholder="http://prometheus:9090", width=320)
        selector = st.text_input("Label selector", placeholder='namespace="prod" (optional)', width=320)
        clicked = context.action("Connect", st.form_submit_button)
    st.caption("For one that needs a token or a password, start the server with `--prometheus URL`.")
    if clicked:
        with st.spinner("Asking Prometheus…"):
            following.connect(context.services, address, selector)
        st.rerun()


def _connect(services: Services) -> None:
    with widgets.section("Connect an engine"):
        engine = url.choice(
            "Engine", "engine", {name: name for name in _ENGINES}, label_visibility="collapsed"
        )
        (command, metrics), grpc = _ENGINES[engine], services.urls.otlp_grpc
        command = command.format(url=grpc, address=grpc.partition("//")[2], http=services.urls.otlp_http)
        if services.needs_token:
            token = "TAILLENS_SEND_TOKEN" if Role.SEND in services.roles else "TAILLENS_TOKEN"
            command = f'export OTEL_EXPORTER_OTLP_TRACES_HEADERS="authorization=Bearer%20${token}"\n{command}'
        widgets.code(command)
        widgets.caption(
            f"{_NOTES.get(engine, '')} Spans fill the run {services.config.sources.run!r}. "
            f"gRPC goes to {grpc}, and HTTP to {services.urls.otlp_http}/v1/traces, "
            "as seen from this server's machine. For KV usage, queues and GPU memory too:"
        )
        widgets.code(f"taillens serve --gpu{f' --scrape {metrics}' if metrics else ''}")
