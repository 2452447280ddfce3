"""A remedy as a card: what to do, what it would gain, and what it would cost."""

from collections.abc import Mapping
from dataclasses import dataclass

from taillens.render import phrases
from taillens.render.phrases import milliseconds
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.results import Diagnosis, Gain, Remedy


@dataclass(frozen=True)
class Card:
    action: str
    flag: str | None
    gain: str | None
    helps: bool
    notes: Mapping[str, str]
    changes: Mapping[str, str]  # that the prediction was made with

    @property
    def instruction(self) -> str:
        return f"{self.action} ({self.flag})" if self.flag else self.action


def title(result: Diagnosis) -> str:
    return "What to try" if result.finding.fault else "To make the slowest requests faster anyway"


def cards(result: Diagnosis) -> list[Card]:
    return [_card(remedy, result) for remedy in result.remedies]


def _attainment(gain: Gain) -> str:
    if gain.attainment_before is None or gain.attainment_after is None:
        return ""
    return f"{phrases.share(gain.attainment_before)} → {phrases.share(gain.attainment_after)} of requests"


def _cuts(gain: Gain) -> str:
    shares = {"answers": gain.answers_cut, "prompts": gain.prompts_cut}
    return ", ".join(f"{phrases.share(share)} of {noun}" for noun, share in shares.items() if share)


def _card(remedy: Remedy, result: Diagnosis) -> Card:
    gain, percentile = remedy.gain, (result.tail or AnalysisOptions).percentile
    if gain is None:
        return Card(remedy.action, remedy.flag, None, False, {"Cost": remedy.cost}, {})
    change = f" ({gain.after_ms / gain.before_ms - 1:+.0%})" if gain.before_ms else ""
    shift = f"{milliseconds(gain.before_ms)} → {milliseconds(gain.after_ms)} ms"
    where = ", roughly" if result.scraped or gain.requests < 0.9 * (result.requests.completed or 0) else ""
    notes = {
        "Meets the SLO": _attainment(gain),
        "Cuts short": _cuts(gain),
        "Replayed with": f"{phrases.changes(gain.changes)}, on {gain.requests:,} requests",
        "Also better": phrases.effects(gain.better, 2),
        "Worse": phrases.effects(gain.worse, 2),
        "Cost": remedy.cost,
    }
    return Card(
        remedy.action,
        remedy.flag,
        f"P{percentile:g} {gain.metric.upper()} {shift}{change}{where}",
        gain.after_ms < gain.before_ms,
        {name: text for name, text in notes.items() if text},
        gain.changes,
    )
