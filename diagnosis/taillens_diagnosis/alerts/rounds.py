"""A round is one diagnosis of the latest traffic. The server's pages, /metrics and alert rules share it."""

from dataclasses import dataclass, field

from taillens_data.joins.stats import JoinStats
from taillens_diagnosis.alerts.states import CALM, Reading
from taillens_diagnosis.compare.scraped import ScrapedSide
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import Diagnosis, Disruption, Incident
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.findings.analysis import Analysis

# A breach counts once it shows again in the next minute. The ends of two rounds' windows vary by seconds.
CONFIRMED_S = 50


@dataclass(frozen=True)
class Round:
    now_ns: int
    since_ns: int
    analysis: Analysis | None = None
    traffic: Traffic | None = None  # also if every request failed, and there is no analysis
    joins: JoinStats = field(default_factory=JoinStats)
    scrapes: ScrapedSide | None = None  # only where spans are missing or a sample
    problem: str | None = None  # why its requests have no analysis

    @property
    def incidents(self) -> tuple[Incident, ...]:
        found = self.analysis or self.scrapes
        return found.diagnosis.incidents if found else ()


@dataclass(frozen=True)
class Fault:
    """What a diagnosis says of one replica."""

    cause: Cause
    text: str
    diagnosis: Diagnosis
    figures: tuple[str, ...] = ()  # of the rule's window, which is shorter than the diagnosis's


@dataclass(frozen=True)
class Judgement:
    """What one rule makes of one scope in one round."""

    strength: float = 0  # 1 at the rule's threshold
    reading: Reading = CALM
    fault: Fault | None = None
    confirmed_s: float = CONFIRMED_S  # how long it must stay above the threshold
    breached_ns: int | None = None  # since when it has
    began_ns: int = 0  # of scrapes: where the baseline ends, for as long as the trouble lasts
    stalls: tuple[Disruption, ...] = ()  # those in the rule's long window
