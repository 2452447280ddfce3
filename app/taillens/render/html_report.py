"""A diagnosis as one HTML file that needs nothing else, for a post-mortem."""

import json
from collections.abc import Callable, Sequence
from importlib.metadata import version
from importlib.resources import files

import jinja2
import pandas as pd
import plotly.graph_objects as go
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from taillens.base.zones import Zone
from taillens.render import phrases, remedies
from taillens.render.charts import heat, lanes, panels, splits
from taillens.render.charts.time_axis import TimeAxis
from taillens.render.sections import sections
from taillens.render.series import TimeSeries
from taillens.render.tables import requests
from taillens.render.tiles import Tile
from taillens_diagnosis.core.results import Diagnosis
from taillens_diagnosis.drilldown.waterfall import Waterfall

_ROWS = 10


def html_report(
    source: str,
    result: Diagnosis,
    series: TimeSeries,
    time: TimeAxis | None,
    zone: Zone,
    *,
    tiles: Sequence[Tile],
    timeline: Callable[[str, TimeAxis, bool], go.Figure | None],
    slowest: pd.DataFrame,
    worst_batch: Waterfall | None,
) -> str:
    listed = sections(result, zone, brief=False)
    listed["slowest"] = requests.requests(slowest.head(_ROWS), zone).without(
        *([] if result.fleet else ["Replica"])
    )

    def charts(narrow: bool) -> dict[str, object]:
        drawn: dict[str, go.Figure | None] = {
            name: each.figure for name, each in splits.where_and_why(result, narrow).items()
        }
        drawn["batch"] = worst_batch and lanes.batch_timeline(worst_batch, narrow)
        if time is not None:
            drawn["timeline"] = timeline("phases", time, narrow)
            drawn["fleet"] = result.fleet and heat.fleet_figure(result.fleet, time, narrow=narrow)
            if result.tail:
                drawn |= {f"timeline_{name}": timeline(name, time, narrow) for name in ("causes", "requests")}
                drawn["over_time"] = panels.panel_grid(panels.overview_columns(series), time, narrow)
            if series.watermarks and any(columns := panels.engine_columns(series)):
                drawn["engine"] = panels.panel_grid(columns, time, narrow)
        return {name: _spec(figure) for name, figure in drawn.items() if figure is not None}

    for_laptop, for_phone = charts(narrow=False), charts(narrow=True)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(files(__package__).joinpath("report.html.j2").read_text("utf-8"))
    return template.render(
        result=result,
        finding=phrases.finding_in_zone(result, zone),
        source=source,
        length_class=series.options.length_class,
        period=zone.range(time.start_ns, time.end_ns) if time else phrases.period(result.period),
        tiles=tiles,
        best=next(iter(remedies.cards(result)), None) if result.finding.fault else None,
        splits=splits.where_and_why(result, narrow=False),
        remedies=remedies.cards(result),
        remedies_title=remedies.title(result),
        worst_batch=phrases.batch_sentence(result.mixed_batches[0]) if worst_batch else None,
        tables=listed,
        charts={name: (for_laptop[name], for_phone[name]) for name in for_laptop},
        plotly=Markup(get_plotlyjs()),
        version=version("taillens"),
    )


def _spec(figure: go.Figure) -> object:
    figure.layout.template = None  # Streamlit's template has placeholders in place of colours
    if figure.layout.dragmode == "select":
        figure.layout.dragmode = "zoom"
    return json.loads(figure.to_json())
