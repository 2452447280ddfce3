"""The report that `taillens diagnose` prints."""

from taillens.base.zones import UTC, Zone
from taillens.render import phrases, remedies
from taillens.render.sections import sections
from taillens.render.terminal.layout import Report, heading, labelled, plain, table, warnings
from taillens_diagnosis.core.results import Diagnosis


def diagnosis_report(result: Diagnosis, source: str, zone: Zone = UTC) -> Report:
    errors = [each.fit_error for each in result.replicas if each.fit_error is not None]
    fit = f". The replay matches a typical request's time to within {max(errors):.1%}" if errors else ""
    yield plain(f"{source}: {phrases.period(result.period, zone)}")
    yield heading(phrases.finding_in_zone(result, zone))
    yield plain(f"Evidence: {result.finding.evidence}{fit}. {result.finding.record_next or ''}", "dim")
    for section in sections(result, zone, brief=True).values():
        yield from table(section)
    yield from _remedies(result)
    yield from warnings(result.warnings)


def _remedies(result: Diagnosis) -> Report:
    lines = []
    for number, card in enumerate(remedies.cards(result), start=1):
        lines.append((f"{number}.", card.instruction))
        notes = {"Predicted": card.gain, **card.notes}
        lines += [("", f"{name}: {text}") for name, text in notes.items() if text]
    if lines:
        yield heading(remedies.title(result))
        yield labelled(lines)
