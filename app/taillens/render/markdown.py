"""A comparison or a diagnosis as a comment for a pull request."""

import re
from collections.abc import Iterable, Iterator, Sequence

from taillens.base.escaping import for_terminal
from taillens.base.zones import Zone
from taillens.render import phrases, remedies
from taillens.render.sections import sections
from taillens.render.table import Table
from taillens.render.tables.comparison import VERDICTS, headline, tables
from taillens_diagnosis.compare.gate import Gate, Status
from taillens_diagnosis.compare.results import Comparison
from taillens_diagnosis.core.results import Diagnosis
from taillens_diagnosis.core.words import count

_MARKUP = re.compile(r"[\\`*_\[\]<>|~&$!]")
# A forge makes mentions, links and emoji of these even when they are escaped.
_AUTOMATIC = re.compile(r"(?<=[@#])|(?<=:)(?=[^\s\d])|(?<=www)(?=\.)|(?<=gh)(?=-\d)", re.IGNORECASE)


def markdown(result: Comparison) -> str:
    sides = {"Base": result.base, "Candidate": result.candidate}
    sources = [f"{role}: {side.label}, {phrases.period(side.period)}" for role, side in sides.items()]
    opening = _opening(VERDICTS[result.verdict].lower(), result.summary, headline(result))
    return opening + _folded(sources, result.warnings, tables(result))


def diagnosis_markdown(result: Diagnosis, source: str, gate: Gate | None = None) -> str:
    finding, cards = result.finding, remedies.cards(result)
    is_undecided = gate and gate.status is Status.UNDECIDED and gate.reason != finding.text
    facts = {
        "Gate": gate.reason if gate and is_undecided else None,
        "SLO": phrases.slo_met(result),
        "Requests": phrases.outcomes(result.requests),
        "Evidence": f"{finding.evidence}. {finding.record_next or ''}",
    }
    if cards and finding.fault:
        gain = f" Predicted: {cards[0].gain}." if cards[0].gain else ""
        facts["What to try"] = f"{cards[0].instruction}{gain} Cost: {result.remedies[0].cost}"
    shown = sections(result, Zone(), brief=True).values()
    title = f"gate {gate.status}" if gate else "diagnosis"
    opening = _opening(title, finding.text, [(label, text) for label, text in facts.items() if text])
    return opening + _folded([f"Source: {source}, {phrases.period(result.period)}"], result.warnings, shown)


def _opening(title: str, summary: str, facts: Iterable[tuple[str, str]]) -> str:
    lines = [f"## taillens: {title}", "", f"**{_text(summary)}**", ""]
    return "\n".join([*lines, *(f"- **{label}:** {_text(text)}" for label, text in facts), ""])


def _folded(sources: Sequence[str], warnings: Sequence[str], shown: Iterable[Table]) -> str:
    title = f"Figures, and {count(len(warnings), 'warning')}" if warnings else "Figures"
    lines = ["", f"<details><summary>{title}</summary>", "", *(f"- {_text(text)}" for text in sources)]
    if warnings:
        lines += ["", "### Warnings", "", *(f"- {_text(text)}" for text in warnings)]
    for table in shown:
        if table.rows:
            lines += ["", f"### {_text(table.title)}", "", *_table(table)]
    return "\n".join([*lines, "", "</details>", ""])


def _table(table: Table) -> Iterator[str]:
    align = ["--:" if right else ":--" for right in table.right_aligned()]
    for cells in (map(_text, map(str, table.header)), align, *(map(_text, row) for row in table.texts())):
        yield f"| {' | '.join(cells)} |"
    if table.note:
        yield from ("", _text(table.note))


def _text(text: str) -> str:
    """Lighter than `for_markdown`, so that the source stays readable: no text here ever starts a line."""
    return _MARKUP.sub(r"\\\g<0>", _AUTOMATIC.sub("\u2060", for_terminal(text.strip())))
