"""The tables of a comparison."""

from collections.abc import Callable, Iterator

from taillens.render import phrases
from taillens.render.phrases import milliseconds
from taillens.render.table import Table
from taillens_diagnosis.compare.latencies import CLASS_NAMES
from taillens_diagnosis.compare.results import Comparison, Figures, Outcome, Percentile, Proportion, Verdict
from taillens_diagnosis.compare.verdict import share_between
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import Remedy
from taillens_diagnosis.core.words import duration
from taillens_diagnosis.ledger.causes import NAMES

VERDICTS = {
    Verdict.REGRESSION: "Regression",
    Verdict.IMPROVEMENT: "Improvement",
    Verdict.TRADE_OFF: "Trade-off",
    Verdict.NO_CHANGE: "No change",
    Verdict.INCONCLUSIVE: "Inconclusive",
}
_OUTCOMES = {Outcome.WORSE: "worse", Outcome.BETTER: "better", Outcome.UNPROVEN: "may be chance"}
_SIDES = ["base", "candidate", "change", "95% interval", ""]
_UNKNOWN = "unknown"
_MOST_CHANGES = 4  # in the headline; the table of conditions has them all


def headline(result: Comparison) -> list[tuple[str, str]]:
    """What follows the verdict and its summary."""
    first = [each.signal for each in result.onsets if each.after_s == result.onsets[0].after_s]
    lines = {
        "Figures of": result.cell,
        "Changed": _changed(result),
        "SLO": _slo(result),
        "P99": _p99s(result),
        "Throughput": _closed_throughput(result),
        "Cause": result.cause and NAMES[result.cause],
        "Origin": result.origin and f"{result.origin}. {result.origin_reason}",
        "Moved first": f"{', '.join(first)} ({_when(result.onsets[0].after_s)})" if first else None,
        "Next step": result.next_step,
    }
    return [(label, text) for label, text in lines.items() if text]


def _changed(result: Comparison) -> str:
    """A limit is inferred only from a run that reached it."""
    changed = []
    for each in result.conditions:
        sides, inferred = [each.base, each.candidate], " (inferred)" if each.inferred else ""
        if each.differs and each.change is not None:
            changed.append(f"{each.name.replace('_', ' ')} {_change(each.change)}")
        elif each.differs or (inferred and None in sides):
            old, new = (side or "not reached" for side in sides)
            changed.append(f"{each.name} {old} → {new}{inferred}")
    more = f"; and {len(changed) - _MOST_CHANGES} more" if len(changed) > _MOST_CHANGES else ""
    return "; ".join(changed[:_MOST_CHANGES]) + more or "no setting or load that the runs record"


def _slo(result: Comparison) -> str:
    if not (slo := result.slo):
        return "none given; with --slo, its attainment decides first"
    if slo.base is None and slo.candidate is None:
        return "neither side shows how many requests met it"
    return phrases.met(f"{share_between(slo.base)} → {share_between(slo.candidate)}", slo.text)


def _p99s(result: Comparison) -> str:
    return "; ".join(
        f"{each.metric.upper()} {duration(each.base_ms)} → {duration(each.candidate_ms)}"
        for each in result.percentiles
        if each.percentile == 99
    )


def _closed_throughput(result: Comparison) -> str | None:
    old, new = (_rate(side, "requests_per_s") for side in (result.base, result.candidate))
    if not (old and new and result.base.clients and result.candidate.clients):
        return None
    clients = " → ".join(dict.fromkeys(f"{side.clients:,}" for side in (result.base, result.candidate)))
    return (
        f"{phrases.rate(old)} → {phrases.rate(new)} requests/s ({_change(new / old - 1)}); clients: {clients}"
    )


def tables(result: Comparison) -> list[Table]:
    makers = (
        _like_with_like,
        _latencies,
        _histograms,
        _load,
        _classes,
        _tails,
        _onsets,
        _remedies,
        _conditions,
    )
    return [table for make in makers if (table := make(result)).rows]


def _like_with_like(result: Comparison) -> Table:
    rows = [
        [
            each.name,
            ", ".join(f"{side.requests.completed or 0:,}" for side in (each.base, each.candidate) if side),
            VERDICTS[each.verdict] if each.verdict else "",
            "" if each.verdict is Verdict.NO_CHANGE else each.summary,
        ]
        for each in result.cells
    ]
    return Table("Like with like", ["", "requests", "verdict", ""], rows, 4)


def _latencies(result: Comparison) -> Table:
    rows = [[each.name, *_cells(each)] for each in result.percentiles]
    note = None
    if paired := result.paired_requests:
        note = f"Both runs hold {paired:,} of the same requests, and each is compared with itself."
    elif first := result.opening_burst:
        note = f"Without each side's first {first:,} requests: the clients' start is the test's own shape."
    return Table("Latency, in ms", ["", *_SIDES], rows, 1, note)


def _histograms(result: Comparison) -> Table:
    rows, note = [], None
    for each in result.histograms:
        sides = (each.base_ms, each.candidate_ms)
        if all(side.low == side.high for side in sides):
            cells = [*(milliseconds(side.low) for side in sides), _change(each.change)]
        else:
            cells = [*(phrases.bounds(side) or "" for side in sides), ""]
            note = "A percentile is known only to its bucket, so a change within one does not show."
        rows.append([each.name, *cells, _OUTCOMES.get(each.outcome, "")])
    return Table("Latency, in ms", ["", *_SIDES[:3], ""], rows, 1, note)


def _classes(result: Comparison) -> Table:
    rows = []
    for each in result.classes:
        name = CLASS_NAMES[each.length_class]
        rows.append([name, "requests", f"{each.base_count:,}", f"{each.candidate_count:,}", "", "", ""])
        # Its median and the highest percentile that it has enough requests for, and whatever else moved.
        top = max((figure.percentile for figure in each.percentiles), default=0)
        rows += [
            ["", figure.name, *_cells(figure)]
            for figure in each.percentiles
            if figure.percentile in (50, top) or figure.outcome in (Outcome.WORSE, Outcome.BETTER)
        ]
    limits = {"prompt": result.long_prompt_tokens, "answer": result.long_output_tokens}
    note = ", ".join(f"a long {what} has over {n:,} tokens" for what, n in limits.items() if n is not None)
    return Table("By length class, in ms", ["", "", *_SIDES], rows, 2, f"On both sides, {note}.")


def _cells(figure: Percentile) -> list[str]:
    low, high = figure.change_low, figure.change_high
    if low is not None and high is not None:
        interval = f"{_change(low)} to {_change(high)}"
    elif low is not None or high is not None:
        interval = f"{_change(low)} or more" if low is not None else f"{_change(high or 0)} or less"
    else:
        interval = "unbounded"
    outcome = _OUTCOMES.get(figure.outcome, "")
    if figure.fault:
        outcome += f": {NAMES[figure.fault]} ({'new' if figure.outcome is Outcome.WORSE else 'gone'})"
    return [
        milliseconds(figure.base_ms),
        milliseconds(figure.candidate_ms),
        _change(figure.change),
        interval,
        outcome,
    ]


def _load(result: Comparison) -> Table:
    def row(
        name: str, read: Callable[[Figures], float | None], show: Callable[[float], str]
    ) -> Iterator[list[str]]:
        old, new = read(result.base), read(result.candidate)
        if old is not None or new is not None:
            change = _change(new / old - 1) if old and new is not None else ""
            yield [name, *(_UNKNOWN if each is None else show(each) for each in (old, new)), change, "", ""]

    rate, whole = phrases.rate, "{:,.0f}".format
    rows = [
        *row("Completed requests", lambda side: side.requests.completed, whole),
        _proportion("Failed", result.failures, "not visible"),
        *row("Requests/s", lambda side: _rate(side, "requests_per_s"), rate),
        *row("Output tokens/s", lambda side: _rate(side, "output_tokens_per_s"), rate),
        *row("Goodput, requests/s", lambda side: side.goodput.requests_per_s if side.goodput else None, rate),
    ]
    optional = {"Met the SLO": result.attainment, "Cut off at a length limit": result.truncated}
    rows += [_proportion(name, each, _UNKNOWN) for name, each in optional.items() if each.base is not None]
    rows += row("Prompt tokens a request", lambda side: side.prompt_tokens_per_request, whole)
    rows += row("Output tokens a request", lambda side: side.output_tokens_per_request, whole)
    for signal, name in phrases.WATERMARKS.items():
        marks = [side.watermarks.get(signal) for side in (result.base, result.candidate)]
        if any(marks):
            peaks = [phrases.watermark(signal, mark) if mark else _UNKNOWN for mark in marks]
            rows.append([f"{name}, peak", *peaks, "", "", ""])
    note = "Throughput follows the offered load, so it decides nothing."
    if result.base.clients and result.candidate.clients:
        note = "In a closed loop the load is the number of clients, and throughput is a result."
    return Table(
        "Load", ["", *_SIDES], rows, 1, note if result.base.goodput else f"{note} --slo adds goodput."
    )


def _rate(side: Figures, key: str) -> float | None:
    return getattr(side.throughput, key) if side.throughput else None


def _proportion(name: str, shares: Proportion, missing: str) -> list[str]:
    sides = [missing if each is None else f"{each:.2%}" for each in (shares.base, shares.candidate)]
    if shares.base is None or shares.candidate is None or shares.outcome is None:
        return [name, *sides, "", "", ""]
    low, high = (f"{(each or 0) * 100:+.2f}" for each in (shares.difference_low, shares.difference_high))
    points = f"{(shares.candidate - shares.base) * 100:+.2f} points"
    return [name, *sides, points, f"{low} to {high}", _OUTCOMES.get(shares.outcome, "")]


def _tails(result: Comparison) -> Table:
    tails = result.tails
    shown = [
        c for c in Cause if any(abs(t.causes_ms[c]) > max(t.base_ms, t.candidate_ms) / 200 for t in tails)
    ]
    shown.sort(key=lambda c: -sum(abs(t.causes_ms[c]) / max(t.base_ms, t.candidate_ms, 1e-9) for t in tails))
    rows = [
        ["base", *(milliseconds(tail.base_ms) for tail in tails)],
        *([f"  {NAMES[cause]}", *(_signed(tail.causes_ms[cause]) for tail in tails)] for cause in shown),
        ["candidate", *(milliseconds(tail.candidate_ms) for tail in tails)],
    ]
    if result.origin and all(tail.traffic_ms is not None for tail in tails):
        rows.append(
            ["change that the base's engine would show", *(_signed(t.traffic_ms or 0) for t in tails)]
        )
        rows.append(["change that it would not", *(_signed(tail.engine_ms or 0) for tail in tails)])
    header = ["", *(tail.metric.upper() for tail in tails)]
    return Table("The change in the slowest 1% by cause, in mean ms", header, rows if tails else [], 1)


def _onsets(result: Comparison) -> Table:
    rows = [
        [
            each.signal,
            _when(each.after_s),
            *(f"{_level(n)} {each.unit}".strip() for n in (each.base, each.value)),
        ]
        for each in result.onsets
    ]
    return Table("What moved, in order", ["", "", "base's highest", "then"], rows, 2)


def advice(remedy: Remedy) -> str:
    text, gain = remedy.action + (f" ({remedy.flag})" if remedy.flag else ""), remedy.gain
    if gain:
        before, after = duration(gain.before_ms), duration(gain.after_ms)
        change = f"stays at {before}" if before == after else f"from {before} to {after}"
        text += f" Predicted with {phrases.changes(gain.changes)}: P99 {gain.metric.upper()} {change}."
    return text


def _remedies(result: Comparison) -> Table:
    rows = [[advice(each), each.cost] for each in result.remedies]
    return Table("Remedies", ["", "cost"], rows, 2)


def _conditions(result: Comparison) -> Table:
    known = [each for each in result.conditions if each.base is not None or each.candidate is not None]
    rows = [
        [
            f"{each.name} (inferred)" if each.inferred else each.name,
            *(side or _UNKNOWN for side in (each.base, each.candidate)),
            "differs" if each.differs else "",
        ]
        for each in known
    ]
    missing = ", ".join(each.name for each in result.conditions if each not in known)
    note = f"Unknown on both sides: {missing}. State them with --base-condition and --candidate-condition."
    return Table("Conditions", ["", "base", "candidate", ""], rows, 4, note if missing else None)


def _change(change: float) -> str:
    return f"{change:+,.0%}" if round(change * 100) else "0%"


def _signed(ms: float) -> str:
    return "0" if abs(ms) < 0.005 else f"{'+' if ms > 0 else '-'}{milliseconds(abs(ms))}"


def _level(value: float) -> str:
    return phrases.rate(value) if value else "0"


def _when(after_s: float) -> str:
    return f"{duration(after_s * 1000)} in" if after_s else "from the start"
