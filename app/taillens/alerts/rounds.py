"""Makes a round, for a server or for the replay of a recording."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from taillens.api.comparing import scraped_side
from taillens.base.times import SECOND
from taillens.query.loading import Trace
from taillens_data.errors import NoDataError
from taillens_data.window import Window
from taillens_diagnosis.alerts.round_check import RoundCheck
from taillens_diagnosis.alerts.rounds import Round
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.diagnose import analyze, scrapes_alone

LONGEST_NS = 1800 * SECOND  # of a round's window
SHORTEST_NS = 480 * SECOND  # the five minutes of the gauges on /metrics, and time for slow requests to report


def diagnose_round(
    read: Callable[[Window], Trace], options: AnalysisOptions, now_ns: int, check: RoundCheck | None
) -> Round:
    """Of `options.window`. `check` says what the alert rules need beyond that."""
    window = options.window
    options = replace(options, any_metric=True, predicts=bool(check and check.is_about_to_fire()))
    found, scrapes_since = Round(now_ns, window.since_ns or 0), check and check.scrapes_since(now_ns)
    dataset = read(window).dataset
    try:
        if scrapes_alone(dataset, options):
            scrapes_since = scrapes_since or found.since_ns
        else:
            analysis = analyze(dataset, options)
            found = replace(found, analysis=analysis, traffic=analysis.selection.traffic, joins=dataset.joins)
    except NoDataError as error:
        found = replace(found, problem=str(error))
        with suppress(NoDataError):  # if every request failed, that still shows in the attainment
            found = replace(found, traffic=dataset.select(options).traffic)
    if scrapes_since:
        options = replace(options, window=replace(window, since_ns=scrapes_since))
        with suppress(NoDataError):
            found = replace(found, scrapes=scraped_side(read(options.window), options, "window"))
    return found
