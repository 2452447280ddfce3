"""One incident of the Overview's range: its sentence, cost, culprits and fix."""

from dataclasses import replace

import streamlit as st

from taillens.base.times import SECOND, timestamp_s
from taillens.dashboard import links, story, url, widgets
from taillens.dashboard.context import Context
from taillens.render import phrases, remedies
from taillens.render.tables import requests
from taillens.render.tiles import incident_tiles
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import Diagnosis, Incident
from taillens_diagnosis.findings.remedies import unpredicted

_LEAST_AROUND_NS = 15 * SECOND  # on each side, so that even a brief stall has usual steps beside it


def show(context: Context, result: Diagnosis) -> bool:
    """False if the range has no such incident. Its figures are the range's, as in the table."""
    if (incident := _named(result)) is None:
        widgets.info("The link's incident is not in this range, so this is the whole range.")
        return False
    narrowed = _around(incident, result)
    with st.spinner("Diagnosing…"):
        data = context.diagnose(**narrowed)
    near = replace(context, view=replace(context.view, **narrowed))
    found = data.result or result
    own = [each for each in found.remedies if each.cause is incident.cause]
    advice = tuple(own) or unpredicted(incident.cause, found.conditions, bool(result.fleet))
    cards = remedies.cards(replace(found, remedies=advice))
    with st.container(gap="xsmall"):
        widgets.sentence(phrases.in_zone(incident.text, context.zone, [incident]))
        if cards:
            story.best_fix(near, cards[0])
        with widgets.row(gap="xxsmall"):
            widgets.evidence(result.finding.evidence)
            rank = result.incidents.index(incident) + 1
            st.badge(f"Incident {rank} of {len(result.incidents)}", color="gray")
            context.link("overview", "Back to the whole range", icon=":material/arrow_back:")
            near.link("overview", "Diagnose all of this time", icon=":material/troubleshoot:")
            if incident.cause is Cause.MIXED_BATCH and found.mixed_batches:
                near.link("batches", "See its batches", icon=":material/view_timeline:")
        widgets.tiles(incident_tiles(incident))
        time = near.time_axis(data)
        story.time_chart(data, time and replace(time, incidents=[incident]), "causes")
        if culprits := requests.notable(incident.culprits):
            with widgets.section("Who caused it", gap="xxsmall"):
                widgets.table(requests.culprits(culprits), "culprits")
        if cards:
            with widgets.section("What to try", "A gain is predicted for the time in the chart."):
                story.fixes(near, cards)
        with widgets.section("All incidents", gap="xxsmall"):
            links.incident_table(context, result)
    return True


def _named(result: Diagnosis) -> Incident | None:
    """A live incident's edges move, so the link gives its cause, its replica and a moment inside it."""
    moment_ns, cause, replica = url.moment_ns("incident") or 0, url.get("cause"), url.get("on")
    found = [
        each for each in result.incidents if each.cause == cause and each.start_ns <= moment_ns <= each.end_ns
    ]
    return next((each for each in found if replica is None or replica in each.replicas), None)


def _around(incident: Incident, result: Diagnosis) -> dict[str, str]:
    """Widens the incident by its length on each side. Without normal steps, slow ones look like overload."""
    length = max(incident.end_ns - incident.start_ns, _LEAST_AROUND_NS)
    since, until = incident.start_ns - length, incident.end_ns + length
    changes = {}
    if since > (result.period.start_ns or 0):
        changes["since"] = timestamp_s(since)
    if until < (result.period.end_ns or 0):
        changes["until"] = timestamp_s(until + SECOND)
    # Uneven routing shows only beside the other replicas.
    if result.fleet and len(incident.replicas) == 1 and incident.cause is not Cause.IMBALANCE:
        changes["replica"] = incident.replicas[0]
    return changes
