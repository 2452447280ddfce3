"""The top of the overview: the finding in a sentence, then each figure with its count."""

import streamlit as st

from taillens.dashboard import widgets
from taillens.report import phrases
from taillens.report.phrases import milliseconds, rate
from taillens.text import for_markdown
from taillens_diagnosis.results import Diagnosis, Distribution, Metrics, Summary

_ALWAYS_SHOWN = ("ttft_ms", "tpot_ms", "e2e_ms")
_THROUGHPUT = "Of completed requests, for the whole system, over the period."
_GOODPUT = "Requests per second that met every bound of the SLO. A failed request meets none."
_FAILURES = (
    "Failed, cancelled and refused requests, which are left out of the latencies. Stock vLLM sends no span "
    "for them: scrape its /metrics, add a client's file, or use the plug-in."
)


def finding(result: Summary) -> None:
    if not isinstance(result, Diagnosis):
        return
    st.markdown(f"#### {for_markdown(result.finding.text)}", anchors=False)
    widgets.caption(f"Evidence: {result.finding.evidence}. {result.finding.record_next or ''}")


def figures(result: Summary) -> None:
    _latencies(result.metrics, result.boundary)
    if result.client is not None:
        _latencies(result.client.metrics, "client")
    tiles = (_throughput(result), _goodput(result), _failures(result))
    for column, (label, value, detail, meaning) in zip(st.columns(3, border=True), tiles, strict=True):
        column.metric(label, value, help=meaning)
        column.caption(for_markdown(detail))


def _latencies(metrics: Metrics, boundary: str) -> None:
    known = phrases.known_metrics(metrics)
    keys = list(dict.fromkeys([*_ALWAYS_SHOWN, *known]))
    for start in range(0, len(keys), 3):
        shown = keys[start : start + 3]
        for column, key in zip(st.columns(len(shown), border=True), shown, strict=True):
            name, meaning = phrases.METRICS[key]
            value, detail = _latency(known.get(key))
            column.metric(f"P99 {name} ({boundary})", value, help=meaning)
            column.caption(detail)


def _latency(figures: Distribution | None) -> tuple[str, str]:
    if figures is None:
        return "unknown", "The source does not record it."
    others = f"P50 {milliseconds(figures.p50)} ms · P95 {milliseconds(figures.p95)} ms"
    return f"{milliseconds(figures.p99)} ms", f"{others} · n = {figures.count:,}"


def _throughput(result: Summary) -> tuple[str, str, str, str]:
    if result.throughput is None:
        return "Throughput", "unknown", "The source has no start times.", _THROUGHPUT
    requests, *tokens = phrases.rates(result.throughput)
    return "Throughput", requests, " · ".join(tokens) or "Token counts are not recorded.", _THROUGHPUT


def _goodput(result: Summary) -> tuple[str, str, str, str]:
    goodput = result.goodput
    if goodput is None:
        return "Goodput", "no SLO", "Set one in the sidebar, on a latency that is recorded.", _GOODPUT
    value = "unknown" if goodput.requests_per_s is None else f"{rate(goodput.requests_per_s)} requests/s"
    return "Goodput", value, phrases.attainment(goodput), _GOODPUT


def _failures(result: Summary) -> tuple[str, str, str, str]:
    failed = result.requests.failed
    return (
        "Errors",
        "not visible" if failed is None else f"{failed:,}",
        phrases.outcomes(result.requests),
        _FAILURES,
    )
