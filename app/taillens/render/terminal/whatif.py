"""The reports that `taillens whatif`, `tune` and `capacity` print."""

from collections.abc import Iterator, Mapping
from itertools import groupby

from taillens.render.phrases import assignments, rate, share
from taillens.render.predictions import predicted_p99s, replay_errors
from taillens.render.table import Table
from taillens.render.tables import whatif as tables
from taillens.render.terminal.layout import Report, heading, labelled, plain, table, warnings
from taillens_diagnosis.core.words import count
from taillens_diagnosis.whatif.changes import KEYS
from taillens_diagnosis.whatif.results import Capacity, Prediction, Rate, Rates, Tuning

_BEST = 5


def prediction_report(result: Prediction, source: str) -> Report:
    yield plain(f"{source}: what if {assignments(result.changes) or 'nothing changes'}")
    yield from _latencies(result)
    yield from _load(result)
    yield from _fidelity(result)
    if not result.changes:
        yield heading("Keys for --set")
        yield labelled((name, key.about) for name, key in KEYS.items())
    yield from warnings(result.warnings)


def tuning_report(result: Tuning, source: str) -> Report:
    yield plain(f"{source}: tuning for {result.slo.replace(',', ', ')}")
    yield heading(result.text)
    if result.flags:
        yield plain(f"Flags: {' '.join(result.flags)}")
    if result.meets_slo and result.replicas_needed and result.replicas_needed < result.replicas:
        yield plain(f"{count(result.replicas_needed, 'replica')} of the {result.replicas:,} would be enough.")
    shown = list(result.trials[:_BEST])
    for named in (result.best, result.current):
        if named not in shown:
            shown.append(named)
    yield from table(tables.trials(shown, f"The best of {count(len(result.trials), 'outcome')}"))
    title = "Throughput against latency" + (", with the best settings" if result.best.changes else "")
    yield from table(tables.curves({"best": result.best_curve}, title).without("Settings"))
    if result.best.changes:
        yield from _latencies(result.prediction)
    yield from _fidelity(result.prediction)
    yield from warnings(result.warnings)


def capacity_report(result: Capacity, source: str) -> Report:
    yield plain(f"{source}: capacity" + (f" for {result.slo.replace(',', ', ')}" if result.slo else ""))
    yield heading(result.text)
    yield from map(plain, result.details)
    yield from table(tables.levels(result))
    yield from warnings(result.warnings)


def _latencies(result: Prediction) -> Report:
    for group, members in groupby(predicted_p99s(result), lambda each: each.group):
        figures = list(members)
        title = f"{group.capitalize()} requests ({(figures[-1].observed or figures[-1].replayed).count:,})"
        yield from table(tables.p99s(figures, title).without("Requests", "Count"))


def _load(result: Prediction) -> Report:
    groups = {"": result.rates} | {
        f", {each.name}": each.rates for each in result.classes if len(result.classes) > 1
    }
    before = "estimated" if result.estimated else "observed"
    yield from table(Table("Load", ["", before, "predicted", "likely"], list(_rate_rows(groups)), left=1))


def _rate_rows(groups: Mapping[str, Rates]) -> Iterator[list[str]]:
    def row(name: str, figures: Rate, percent: bool = False) -> list[str]:
        real, predicted, low, high = map(share if percent else rate, vars(figures).values())
        return [name, real, predicted, "" if low == high else f"{low} to {high}"]

    yield row("requests/s", groups[""].requests_per_s)
    yield row("output tokens/s", groups[""].output_tokens_per_s)
    for suffix, rates in groups.items():
        if rates.goodput_per_s and rates.attainment:
            yield row(f"goodput/s{suffix}", rates.goodput_per_s)
            yield row(f"met the SLO{suffix}", rates.attainment, percent=True)


def _fidelity(result: Prediction) -> Report:
    whose = "estimated" if result.estimated else "real"
    lines = [
        ("Check", f"with nothing changed, the replay misses the {whose} P99 by: {replay_errors(result)}")
    ]
    for source in ("stated", "inferred", "assumed"):
        named = {each.name: each.value for each in result.current if each.source == source}
        if unreached := [name for name in named if source == "assumed" and named[name] == "0"]:
            listed = ", ".join(unreached)
            lines.append(("No limit", f"{listed}: this run never reached one. State any with --current."))
        if named := {name: value for name, value in named.items() if name not in unreached}:
            lines.append((source.capitalize(), assignments(named)))
    yield heading("The model")
    yield labelled(lines)
