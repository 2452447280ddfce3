"""What any kind of evidence gives: losses by replica, interval and cause.

Spans (`span_losses.py`), scrapes (`scrapes/losses.py`) and a sample (`scrapes/other_evidence.py`) each
fill in a `Losses`. The headline, the incidents and the fleet table read nothing else of them.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.partial_results import Bounds
from taillens_diagnosis.core.results import Counts, Day, Finding, FleetRow, Incident
from taillens_diagnosis.findings.incidents import FindCulprits, Loss, incidents

_UNEXPLAINED_WEIGHT = 0.5  # a named cause is of more use than unexplained time


class Lead(NamedTuple):
    """A cause that the finding could lead with."""

    # Its text has no full stop yet, and its replicas are those that the text names.
    found: Finding
    # About the log of the ratio by which it raised a latency. None if it matters only through an incident.
    weight: float | None


class Columns(NamedTuple):
    """Of a fleet's heat map."""

    start_ns: int
    width_ns: int
    number: int


class Misses(NamedTuple):
    """Of the SLO."""

    judged: int
    by_cause: Counter[str]  # with "failed"


# By replica and column: the requests, the share of their time lost to faults, and P95 TTFT, TPOT and E2E.
Cells = Mapping[tuple[str, int], Sequence[float | None]]


@dataclass(frozen=True, kw_only=True)
class Losses:
    by_interval: Sequence[Loss]
    leads: Sequence[Lead]  # of equal weights the first leads; each cause in `by_interval` needs one
    # What it says if nothing leads. The argument says whether other figures show trouble, such as failures.
    otherwise: Callable[[bool], Finding]
    requests: Counts
    attainment: Bounds | None  # of the SLO
    replicas: int
    rows: Sequence[FleetRow]  # without the figures that `fleet` adds; none for a single replica
    cells: Callable[[Columns], Cells]
    days: Callable[[Columns], Iterable[Day]]  # those with requests
    misses: Callable[[], Misses]  # asked only if there is an attainment
    doubt: str | None = None  # a sentence for the finding if nothing leads, and else a warning
    estimated: bool = False
    culprits: FindCulprits | None = None
    # Sentences on what the engines' logs report during an incident, or else at any time.
    quoted: Callable[[Cause, Incident | None], Sequence[str]] = lambda *_: ()

    @cached_property
    def incidents(self) -> tuple[Incident, ...]:
        found = incidents(self.by_interval, self.replicas, self.estimated, self.culprits)
        return tuple(
            replace(each, text=" ".join([each.text, *self.quoted(each.cause, each)])) for each in found
        )

    @cached_property
    def lead(self) -> Lead | None:
        """The cause that raised a latency most; failing that, the worst incident's."""

        def weight(lead: Lead) -> float:
            return (lead.weight or 0) * (_UNEXPLAINED_WEIGHT if lead.found.cause is Cause.UNEXPLAINED else 1)

        if material := [each for each in self.leads if each.weight is not None]:
            return max(material, key=weight)
        worst = self.incidents[0].cause if self.incidents else None
        return next((each for each in self.leads if each.found.cause is worst), None)
