"""The tables of a review: the days, and the error budget."""

from collections import Counter

from taillens.base.zones import Zone
from taillens.render import phrases
from taillens.render.phrases import LATENCIES
from taillens.render.table import Cell, InMs, Table, in_percent, rounded
from taillens_diagnosis.core.results import Day, Diagnosis
from taillens_diagnosis.ledger.causes import NAMES

_MOST_TENANTS = 3


def days(result: Diagnosis, zone: Zone) -> Table:
    def p99(day: Day, key: str) -> Cell:
        return phrases.bounds(day.bounds[key]) if key in day.bounds else rounded(getattr(day, key))

    def met(day: Day) -> Cell:
        if bounds := day.bounds.get("attainment"):
            return phrases.shares(bounds)
        return None if day.attainment is None else phrases.share(day.attainment)

    rows = [
        {
            f"Day ({zone.label})": f"{zone.wall(day.start_ns):%a %m-%d}",
            "Requests": day.requests,
            "In SLO": met(day),
            InMs("Mean E2E"): rounded(day.e2e_mean_ms),
            **{InMs(f"P99 {name.upper()}"): p99(day, f"{name}_p99_ms") for name in LATENCIES},
        }
        for day in result.days
    ]
    trend = result.trend.text if result.trend and result.trend.text not in result.finding.text else None
    return Table.of("By day", rows, left=1, note=trend)


def error_budget(result: Diagnosis) -> Table:
    """By cause, and then by the tenants that suffered and that caused most."""
    if not (budget := result.error_budget):
        return Table.of("", [])
    names = {str(cause): name for cause, name in NAMES.items()}
    parts = [("Spent on", names.get(key, "failed requests"), n) for key, n in budget.spent_by_cause.items()]
    parts += [("Unknown", "within a bucket", budget.spent_at_most - budget.spent), ("Left", "", budget.left)]
    for part, field in (("Suffered by", "budget_spent"), ("Caused by", "budget_caused")):
        own = Counter({each.value: getattr(each, field) or 0 for each in result.tenants if each.value})
        parts += [(part, f"{result.group_by}={name}", n) for name, n in own.most_common(_MOST_TENANTS)]
    rows = [[part, name, in_percent(n), round(n * budget.allowed)] for part, name, n in parts if n > 0]
    spent = " to ".join(dict.fromkeys(f"{each:,.0%}" for each in (budget.spent, budget.spent_at_most)))
    note = f"The target lets {budget.allowed:,.0f} of these requests miss the SLO."
    return Table(
        f"Error budget: {spent} spent", ["Part", "", "Of the budget, %", "Requests"], rows, note=note
    )
