"""The tables of a fleet's replicas and of its incidents."""

from collections.abc import Sequence

from taillens.base.zones import Zone
from taillens.render import phrases
from taillens.render.table import Cell, InMs, Table, rounded
from taillens.render.tables.requests import notable
from taillens_diagnosis.core.results import CulpritGroup, Fleet, Incident
from taillens_diagnosis.ledger.causes import NAMES

_MOST_NAMES = 2
_REPLICAS = (
    "Lost: the share of its requests' time that went to faults. Load: its share among its peers. "
    "Usual step: its time for the same work, where its peers take 1."
)


def replicas(fleet: Fleet | None, most: int | None = None) -> Table:
    every = fleet.rows if fleet else ()
    several_groups = len({row.peer_group for row in every}) > 1
    rows: list[list[Cell]] = [
        [
            row.replica,
            row.peer_group if several_groups else None,
            NAMES[row.fault] if row.fault else "none found",
            round(row.fault_share * 100, 1),
            None if row.slower is None else round(row.slower, 2),
            None if row.load_share is None else round(row.load_share * 100, 1),
            row.requests,
            *map(rounded, (row.ttft_p99_ms, row.tpot_p99_ms, row.e2e_p99_ms)),
            *map(rounded, (row.mean_ttft_ms, row.mean_itl_ms) if row.e2e_p99_ms is None else (None, None)),
            None if row.attainment is None else phrases.percent(row.attainment),
        ]
        for row in every[:most]
    ]
    header: list[str | InMs] = [
        "Replica",
        "Peers",
        "Fault",
        "Lost, %",
        "Usual step, ×",
        "Load, %",
        "Requests",
    ]
    header += [*map(InMs, ("P99 TTFT", "P99 TPOT", "P99 E2E", "Mean TTFT", "Mean ITL")), "In SLO, %"]
    return Table(_title("Replicas", len(rows), len(every)), header, rows, note=_REPLICAS).known()


def incidents(found: Sequence[Incident], zone: Zone, most: int | None = None) -> Table:
    rows: list[list[Cell]] = []
    for rank, each in enumerate(found[:most], start=1):
        start, end = (zone.exact(time_ns)[5:19] for time_ns in (each.start_ns, each.end_ns))
        more = len(each.replicas) - _MOST_NAMES
        rows.append(
            [
                rank,
                NAMES[each.cause],
                start,
                end.removeprefix(start[:6]),
                ", ".join(each.replicas[:_MOST_NAMES]) + f" and {more:,} more" * (more > 0) or None,
                each.requests,
                rounded(each.lost_ms / 1000),
                f"{group.attribute}={group.value} ({group.share_of_delay:.0%})"
                if (group := culprit(each))
                else None,
            ]
        )
    header = ["#", "Cause", f"Start ({zone.label})", "End", "Replicas", "Hurt", "Lost, s", "Caused by"]
    note = "Hurt: the requests that it delayed noticeably. Lost: their delay, summed."
    return Table(_title("Incidents", len(rows), len(found)), header, rows, note=note).known()


def culprit(incident: Incident) -> CulpritGroup | None:
    return next(iter(notable(incident.culprits)), None)


def fleet_sentence(fleet: Fleet) -> str:
    total, faulty = len(fleet.rows), [row for row in fleet.rows if row.fault]
    if not faulty or not (worst := faulty[0]).fault:
        return f"No fault was found on any of the {total:,} replicas."
    lost = f"Its requests lost {worst.fault_share:.0%} of their time to faults, led by {NAMES[worst.fault]}."
    if len(faulty) == 1:
        return f"Of {total:,} replicas, only {worst.replica} has a fault. {lost}"
    some = "Every replica has" if len(faulty) == total else f"{len(faulty):,} of {total:,} replicas have"
    return f"{some} a fault, and {worst.replica} is worst. {lost}"


def _title(name: str, shown: int, total: int) -> str:
    return f"{name}, worst first" if shown == total else f"{name}, the worst {shown} of {total:,}"
