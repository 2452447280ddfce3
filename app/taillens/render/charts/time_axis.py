"""What all charts over time have in common: the range, the zone, deploys and incidents."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from taillens.base.zones import Zone
from taillens.render.charts.style import GREEN, Spec, axis, label, note, vertical_line
from taillens_data.markers import Marker
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import Diagnosis, Incident, Period

_MOST_MARKERS = 12
_FLAG = "#0B7866"


@dataclass(frozen=True)
class TimeAxis:
    start_ns: int
    end_ns: int
    zone: Zone
    markers: Sequence[Marker] = ()
    incidents: Sequence[Incident] = ()  # worst first

    @classmethod
    def of(
        cls, period: Period, zone: Zone, markers: Sequence[Marker], diagnosis: Diagnosis | None
    ) -> "TimeAxis | None":
        """None for requests without start times."""
        if period.start_ns is None or period.end_ns is None:
            return None
        inside = [marker for marker in markers if period.start_ns <= marker.time_ns <= period.end_ns]
        incidents = diagnosis.incidents if diagnosis else ()
        return cls(period.start_ns, period.end_ns, zone, inside[-_MOST_MARKERS:], incidents)

    @property
    def causes(self) -> list[Cause]:
        return list(dict.fromkeys(each.cause for each in self.incidents))

    def spec(self, **settings: object) -> Spec:
        formats = [
            {"dtickrange": [None, 999], "value": "%H:%M:%S.%L"},
            {"dtickrange": [999, 59_999], "value": "%H:%M:%S"},
            {"dtickrange": [59_999, 3 * 3600_000], "value": "%H:%M"},
            {"dtickrange": [3 * 3600_000, None], "value": "%b %d %H:%M"},
        ]
        return axis(
            type="date",
            range=self.positions([self.start_ns, max(self.end_ns, self.start_ns + 10**6)]),
            tickformatstops=formats,
            hoverformat=f"%Y-%m-%d %H:%M:%S.%1f {self.zone.label}",
            tickangle=0,
            showgrid=False,
            **settings,
        )

    def positions(self, times: ArrayLike) -> list[str]:
        """Epoch nanoseconds, or an index of times, as x values. Every time on an axis goes through here.

        They are text without a zone, which Plotly takes as written. It shifts a number to the browser's zone.
        """
        in_zone = np.asarray(times, "datetime64[ns]") + np.timedelta64(self.zone.offset)
        return list(map(str, np.datetime_as_string(in_zone, "ms")))

    def incident_bars(self) -> tuple[list[str], list[float]]:
        """Their starts, and lengths in ms. These have a minimum, since a second is invisible in an hour."""
        least_ns = (self.end_ns - self.start_ns) / 400
        spans = [(max(each.start_ns, self.start_ns), each.end_ns) for each in self.incidents]
        return self.positions([start for start, _ in spans]), [max(b - a, least_ns) / 1e6 for a, b in spans]

    def deploy_lines(self, x: str, y: str) -> list[Spec]:
        times = self.positions([marker.time_ns for marker in self.markers])
        return [vertical_line(at, GREEN, 1.5, xref=x, yref=f"{y} domain") for at in times]

    def deploy_labels(self, x: str, y: str) -> list[Spec]:
        late = self.end_ns - (self.end_ns - self.start_ns) // 5
        times = self.positions([marker.time_ns for marker in self.markers])
        return [
            note(f"⚑ {label(marker.label, 20)}", times[place], 1, xref=x, yref=f"{y} domain")
            | {"yanchor": "top", "yshift": -17 * (place % 3), "font": {"size": 11, "color": "white"}}
            | {"bgcolor": _FLAG}
            | {"xanchor": "right" if marker.time_ns > late else "left"}
            for place, marker in enumerate(self.markers)
        ]
