"""A comparison or a diagnosis as Markdown, for a pull request or a post-mortem."""

import re
from collections.abc import Iterable, Iterator, Sequence

from taillens.base.escaping import for_terminal
from taillens.base.zones import UTC, Zone
from taillens.render import phrases, remedies
from taillens.render.sections import sections
from taillens.render.table import Table
from taillens.render.tables.comparison import VERDICTS, headline, tables
from taillens_diagnosis.compare.gate import Gate, Status
from taillens_diagnosis.compare.results import Comparison
from taillens_diagnosis.core.results import Diagnosis
from taillens_diagnosis.core.words import count

_MOST_REMEDIES = 3
_MARKUP = re.compile(r"[\\`*_\[\]<>|~&$!]")
# A forge makes mentions, links and emoji of these even when they are escaped.
_AUTOMATIC = re.compile(r"(?<=[@#])|(?<=:)(?=[^\s\d])|(?<=www)(?=\.)|(?<=gh)(?=-\d)", re.IGNORECASE)


def markdown(result: Comparison) -> str:
    sides = {"Base": result.base, "Candidate": result.candidate}
    sources = [f"{role}: {side.label}, {phrases.period(side.period)}" for role, side in sides.items()]
    opening = _opening(VERDICTS[result.verdict].lower(), result.summary, headline(result))
    return opening + _folded(sources, result.warnings, tables(result))


def diagnosis_markdown(result: Diagnosis, source: str, gate: Gate | None = None, zone: Zone = UTC) -> str:
    """What a post-mortem needs is in the open, and the other figures are folded."""
    finding = result.finding
    is_undecided = gate and gate.status is Status.UNDECIDED and gate.reason != finding.text
    facts = {
        "Gate": gate.reason if gate and is_undecided else None,
        "SLO": phrases.slo_met(result),
        "Requests": phrases.outcomes(result.requests),
        "Evidence": f"{finding.evidence}. {finding.record_next or ''}",
    }
    shown = sections(result, zone, brief=True, by_time=True)
    first = [shown.pop(name) for name in ("incidents", "days", "error-budget") if name in shown]
    title = f"gate {gate.status}" if gate else "diagnosis"
    opening = _opening(title, phrases.finding_in_zone(result, zone), [(k, v) for k, v in facts.items() if v])
    story = "".join(f"{line}\n" for line in (*_titled(first), *_remedies(result)))
    source = f"Source: {source}, {phrases.period(result.period, zone)}"
    return opening + story + _folded([source], result.warnings, shown.values())


def _remedies(result: Diagnosis) -> Iterator[str]:
    if result.remedies and (result.finding.fault or (result.trend and result.trend.drift)):
        yield from ("", "### What to try", "")
        for number, card in enumerate(remedies.cards(result)[:_MOST_REMEDIES], start=1):
            gain = f" Predicted: {card.gain}." if card.gain else ""
            yield f"{number}. " + _text(f"{card.instruction}{gain} Cost: {card.notes.get('Cost', '')}")


def _opening(title: str, summary: str, facts: Iterable[tuple[str, str]]) -> str:
    lines = [f"## taillens: {title}", "", f"**{_text(summary)}**", ""]
    return "\n".join([*lines, *(f"- **{label}:** {_text(text)}" for label, text in facts), ""])


def _folded(sources: Sequence[str], warnings: Sequence[str], shown: Iterable[Table]) -> str:
    title = f"Figures, and {count(len(warnings), 'warning')}" if warnings else "Figures"
    lines = ["", f"<details><summary>{title}</summary>", "", *(f"- {_text(text)}" for text in sources)]
    if warnings:
        lines += ["", "### Warnings", "", *(f"- {_text(text)}" for text in warnings)]
    return "\n".join([*lines, *_titled(shown), "", "</details>", ""])


def _titled(shown: Iterable[Table]) -> Iterator[str]:
    for table in shown:
        if table.rows:
            yield from ("", f"### {_text(table.title)}", "", *_table(table))


def _table(table: Table) -> Iterator[str]:
    align = ["--:" if right else ":--" for right in table.right_aligned()]
    for cells in (map(_text, map(str, table.header)), align, *(map(_text, row) for row in table.texts())):
        yield f"| {' | '.join(cells)} |"
    if table.note:
        yield from ("", _text(table.note))


def _text(text: str) -> str:
    """Lighter than `for_markdown`, so that the source stays readable: no text here ever starts a line."""
    return _MARKUP.sub(r"\\\g<0>", _AUTOMATIC.sub("\u2060", for_terminal(text.strip())))
