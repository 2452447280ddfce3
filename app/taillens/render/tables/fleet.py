"""The tables of a fleet's replicas and of its incidents."""

from collections.abc import Sequence

from taillens.base.zones import Zone
from taillens.render import phrases
from taillens.render.phrases import LATENCIES
from taillens.render.table import Cell, InMs, Table, in_percent, rounded
from taillens.render.tables.requests import notable
from taillens_data.errors import listed
from taillens_diagnosis.core.results import Fleet, Incident
from taillens_diagnosis.ledger.causes import NAMES

_MOST_NAMES = 2
_REPLICAS = (
    "Lost: the share of its requests' time that went to faults. Load: its share among its peers. "
    "Usual step vs peers: outside incidents, 2 means twice as long for the same work."
)


def replicas(fleet: Fleet | None, most: int | None = None) -> Table:
    every = fleet.rows if fleet else ()
    several_groups = len({row.peer_group for row in every}) > 1
    rows = [
        {
            "Replica": row.replica,
            "Peers": row.peer_group if several_groups else None,
            "Fault": NAMES[row.fault] if row.fault else "none found",
            "Lost, %": in_percent(row.fault_share),
            "Usual step vs peers": row.slower and round(row.slower, 2),
            "Load, %": in_percent(row.load_share),
            "Requests": row.requests,
            **{InMs(f"P99 {name.upper()}"): rounded(getattr(row, f"{name}_p99_ms")) for name in LATENCIES},
            InMs("Mean TTFT"): rounded(row.mean_ttft_ms) if row.e2e_p99_ms is None else None,
            InMs("Mean ITL"): rounded(row.mean_itl_ms) if row.e2e_p99_ms is None else None,
            "In SLO, %": None if row.attainment is None else phrases.percent(row.attainment),
        }
        for row in every[:most]
    ]
    return Table.of(_title("Replicas", len(rows), len(every)), rows, note=_REPLICAS)


def incidents(found: Sequence[Incident], zone: Zone, most: int | None = None, by_time: bool = False) -> Table:
    def row(rank: int, each: Incident) -> dict[str, Cell]:
        start, end = (zone.exact(time_ns)[5:19] for time_ns in (each.start_ns, each.end_ns))
        group = next(iter(notable(each.culprits)), None)
        return {
            "#": rank,
            "Cause": NAMES[each.cause],
            f"Start ({zone.label})": start,
            "End": end.removeprefix(start[:6]),
            "Replicas": listed(each.replicas, _MOST_NAMES) or None,
            "Delayed": each.requests,
            "Lost, s": rounded(each.lost_ms / 1000),
            "Caused by": f"{group.attribute}={group.value} ({group.share_of_delay:.0%})" if group else None,
        }

    ranked = list(enumerate(found[:most], start=1))
    rows = [row(*each) for each in (sorted(ranked, key=lambda each: each[1].start_ns) if by_time else ranked)]
    note = "Lost: the requests' delay, summed."
    if any(each.requests for each in found):
        note = f"Delayed: the requests that it slowed noticeably. {note}"
    title = _title("Incidents", len(rows), len(found), "in time order" if by_time else "worst first")
    return Table.of(title, rows, note=note)


def fleet_sentence(fleet: Fleet) -> str:
    total, faulty = len(fleet.rows), [row for row in fleet.rows if row.fault]
    if not faulty or not (worst := faulty[0]).fault:
        return f"No fault was found on any of the {total:,} replicas."
    lost = f"Its requests lost {worst.fault_share:.0%} of their time to faults, led by {NAMES[worst.fault]}."
    if len(faulty) == 1:
        return f"Of {total:,} replicas, only {worst.replica} has a fault. {lost}"
    some = "Every replica has" if len(faulty) == total else f"{len(faulty):,} of {total:,} replicas have"
    return f"{some} a fault, and {worst.replica} is worst. {lost}"


def _title(name: str, shown: int, total: int, order: str = "worst first") -> str:
    return f"{name}, {order}" if shown == total else f"{name}, the worst {shown} of {total:,}"
