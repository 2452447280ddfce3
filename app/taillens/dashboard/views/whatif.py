"""The view's own traffic, replayed with something changed."""

from collections.abc import Mapping
from functools import partial

import streamlit as st

from taillens.api import predicting
from taillens.api.view import DiagnosisView
from taillens.base.escaping import for_markdown
from taillens.dashboard import browser, url, whatif_controls, widgets
from taillens.dashboard.context import Context
from taillens.render import phrases, predictions
from taillens.render.charts.predictions import p99_changes, trade_off
from taillens.render.table import InMs
from taillens.render.tables import whatif as tables
from taillens_diagnosis import diagnose
from taillens_diagnosis.core.words import count
from taillens_diagnosis.ledger.explanation import Changes
from taillens_diagnosis.whatif.baseline import Baseline
from taillens_diagnosis.whatif.capacity import CapacitySearch, far_capacity
from taillens_diagnosis.whatif.changes import parse_changes
from taillens_diagnosis.whatif.engines import settings_of
from taillens_diagnosis.whatif.predict import predict
from taillens_diagnosis.whatif.results import Prediction
from taillens_diagnosis.whatif.tune import tune

_RANGES = "Lines show the likely range. The grey band is 10% either way."
_CURVES = (
    "The same requests, replayed at other loads. Capacity is the highest rate at which the SLO's "
    "target holds. The farther from the recorded load, the less certain."
)


def show(context: Context, data: DiagnosisView) -> None:
    stated, typed = map(whatif_controls.from_url, (whatif_controls.CURRENT, whatif_controls.SET))
    if stated:  # first, so that a mistake in them can be put right
        whatif_controls.statements(stated)
    baseline = data.cached(("baseline", str(stated)), partial(_baseline, data, stated))
    _starting_points(data, typed)
    whatif_controls.panel(typed, settings_of(baseline.engine), baseline)
    changes = parse_changes(typed)
    if url.get("tune"):
        with widgets.showing_errors():
            _tuning(data, baseline, stated, changes)
    with st.spinner("Replaying…"):
        result = data.cached(
            ("predict", str(stated), str(typed)), partial(predict, baseline, changes, data.options.slo)
        )
    with st.container(gap="xxsmall"):
        widgets.sentence(said := predictions.sentence(result, data.metric))
        widgets.caption(predictions.fidelity(result, baseline))
    widgets.warnings(each for each in result.warnings if each not in said)
    widgets.tiles(predictions.tiles(result))
    *effects, curve = st.columns(2 if changes else 1, gap="medium")
    if changes:
        with effects[0], widgets.section("P99, predicted against observed", _RANGES, gap=None):
            figure = p99_changes(result, browser.is_narrow())
            widgets.chart(figure, "predicted", "Each P99 as predicted, against observed")
    _tables(result, stated)  # before the curves, which take longest
    with (
        curve,
        widgets.section("Throughput against P99", _CURVES, gap=None),
        st.spinner("Replaying at other rates…"),
    ):
        _curves(data, baseline, stated, changes, result.rates.requests_per_s.observed)


def _baseline(data: DiagnosisView, stated: Mapping[str, str]) -> Baseline:
    if stated or data.why_no_diagnosis:
        return predicting.fit_baseline(data.trace, data.options, stated)
    return diagnose.baseline(data.trace.dataset, data.options, data.analysis)


def _starting_points(data: DiagnosisView, typed: Mapping[str, str]) -> None:
    with widgets.row(gap="xsmall"):
        for number, remedy in enumerate(data.diagnosis.remedies):
            if remedy.gain:
                url.button(
                    for_markdown(remedy.action),
                    whatif_controls.only(remedy.gain.changes),
                    key=f"remedy-{number}",
                    help=for_markdown(phrases.assignments(remedy.gain.changes)),
                    type="primary" if remedy.gain.changes == typed else "secondary",
                    size="small",
                )
        url.button("Search for the best settings", {"tune": 1}, icon=":material/search:", size="small")
        if typed or url.get("tune"):
            url.button("Clear", {**whatif_controls.only({}), "tune": None}, type="tertiary")


def _tuning(data: DiagnosisView, baseline: Baseline, stated: Mapping[str, str], held: Changes) -> None:
    if (slo := data.options.slo) is None:
        widgets.info("The search needs an SLO; set one in the sidebar.")
        return
    with st.container(border=True, gap="xsmall"):
        with st.spinner("Searching…", show_time=True):
            found = data.cached(("tune", str(stated), str(held)), partial(tune, baseline, slo, held))
        st.markdown(f"**{for_markdown(found.text)}**")
        if held:
            widgets.caption(f"All of these figures are with {phrases.changes(found.current.changes)}.")
        if found.flags:
            widgets.code(" ".join(found.flags))
        for warning in far_capacity(baseline, found.best):
            widgets.caption(warning)
        if found.best.changes != found.current.changes:
            url.button("Try these settings", {**whatif_controls.only(found.best.changes), "tune": None})
        with st.expander(f"All {count(len(found.trials), 'setting')} tried", type="compact"):
            # The search estimates latencies more roughly than the tiles below, and would contradict them.
            tried = tables.trials(found.trials)
            latencies = (str(name) for name in tried.header if isinstance(name, InMs))
            widgets.table(tried.without(*latencies), "trials")


def _curves(
    data: DiagnosisView, baseline: Baseline, stated: Mapping[str, str], changes: Changes, per_s: float
) -> None:
    slo = data.options.slo
    search = data.cached(("search", str(stated)), partial(CapacitySearch, baseline, slo))
    changed = {key: value for key, value in changes.items() if key not in ("rate_scale", "concurrency")}
    variants = {"as now": {}, "changed": changed} if changed else {"as now": {}}
    trials = {
        name: data.cached(("trial", str(stated), str(each)), partial(search.trial, each))
        for name, each in variants.items()
    }
    reach = max(trial.capacity_per_s for trial in trials.values())
    curves = {
        name: data.cached(
            ("curve", str(stated), str(each), reach), partial(search.curve, each, *trials.values())
        )
        for name, each in variants.items()
    }
    figure = trade_off(curves, slo, data.metric, per_s, "as recorded")
    widgets.chart(figure, "trade-off", "P99 against throughput, with the SLO")
    if slo:
        capacities = ", ".join(
            f"{phrases.rate(trial.capacity_per_s)} requests/s {name}" for name, trial in trials.items()
        )
        warnings = far_capacity(baseline, max(trials.values(), key=lambda trial: trial.capacity_per_s))
        widgets.caption(
            " ".join([f"Capacity, with {phrases.share(slo.target)} in the SLO: {capacities}.", *warnings])
        )
    with st.expander("The curves as a table", type="compact"):
        widgets.table(tables.curves(curves), "curves")


def _tables(result: Prediction, stated: Mapping[str, str]) -> None:
    def engine() -> None:
        widgets.table(tables.settings(result), "settings")
        if not stated:
            whatif_controls.statements(stated)

    figures = tables.p99s(list(predictions.predicted_p99s(result)))
    widgets.tabs(
        {
            "All predicted figures": lambda: widgets.table(figures, "prediction", rows=12),
            "The engine as modelled": engine,
        }
    )
