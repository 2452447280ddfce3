"""What every page is given."""

import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn, TypeVar

import streamlit as st
from streamlit.navigation.page import StreamlitPage

from taillens.api import diagnosing
from taillens.api.view import DiagnosisView
from taillens.base.config import ROLE_HEADER, Role
from taillens.base.zones import Zone
from taillens.dashboard import browser, url
from taillens.dashboard.cache import PAGE_COOLDOWN, REFRESH_COOLDOWN, REFRESH_S, Cache
from taillens.dashboard.url import Changes, View
from taillens.query.loading import Trace, load_stored, make_window
from taillens.render.charts.time_axis import TimeAxis
from taillens.server.services import Services
from taillens_data.errors import InputError, TaillensError
from taillens_data.runs import Run, RunKind, Traffic, run_named
from taillens_data.window import MARGIN_NS, Window
from taillens_diagnosis.findings.trend import DAY_NS

T = TypeVar("T")

PAUSE_NOW = "1"  # as the value of `paused`
MOST_BEHIND_S = 30  # with a longer backlog, a large live view diagnoses its newest requests itself
READ_ONLY = "You are signed in to read only; this needs the token with full access."


@dataclass(frozen=True)
class Context:
    services: Services
    cache: Cache
    view: View
    runs: list[Run]
    cooldown: float = PAGE_COOLDOWN
    pages: dict[str, StreamlitPage] = field(default_factory=dict)  # by their path in the URL

    @property
    def read_only(self) -> bool:
        """For disabling controls. Asked of the connection each time, since a session can outlive it."""
        return self.services.needs_token and st.context.headers.get(ROLE_HEADER) != Role.FULL

    def require_full_access(self) -> None:
        """Call it just before a page changes or sends anything. A disabled button is no protection."""
        if self.read_only:
            raise InputError(READ_ONLY)

    def action(self, label: str, widget: Callable[..., bool] = st.button, **look: Any) -> bool:
        """A button that changes or sends something. Only a visitor with full access can press it."""
        if pressed := widget(label, disabled=self.read_only, **look):
            self.require_full_access()
        return pressed

    @property
    def run(self) -> Run:
        return run_named(self.runs, self.view.run or "")

    @property
    def slo(self) -> str | None:
        """`none` in the URL turns off the server's own."""
        return None if self.view.slo == "none" else self.view.slo or self.services.slo

    @property
    def zone(self) -> Zone:
        chosen = [run.last_ns for run in self.runs if run.name == self.view.run]
        return Zone.named(self.view.tz or browser.zone(), next(filter(None, chosen), time.time_ns()))

    @property
    def is_live(self) -> bool:
        return any(run.name == self.view.run and run.kind is RunKind.LIVE for run in self.runs)

    @property
    def as_of_ns(self) -> int | None:
        """The time at which a live view was paused."""
        return url.moment_ns("paused") if self.is_live and self.view.paused != PAUSE_NOW else None

    def diagnose(self, **changes: str | None) -> DiagnosisView:
        """For the view, or for the view with these parameters changed."""
        view = replace(self.view, slo=self.slo, tz=None, **changes)
        view = replace(view, metric=view.metric and view.metric.lower(), percentile=view.percentile or "99")
        run = run_named(self.runs, view.run or "")
        window = make_window(view.since, view.until, view.model, view.replica, url.filters(view.where))
        percentile = url.to_percent("percentile", view.percentile or "99")
        # Only days depend on the zone, so a short run is not diagnosed again for another.
        zone = self.zone if (run.last_ns or 0) - (run.first_ns or 0) > DAY_NS or not run.requests else Zone()

        def make() -> DiagnosisView:
            trace = self.load(run.name, window)
            options = diagnosing.options_for(
                trace,
                metric=view.metric,
                percentile=percentile,
                slo=view.slo,
                length_class=view.length,
                group_by=view.group_by,
                time_zone=zone.label if zone.offset else None,
            )
            return DiagnosisView(trace, options, options.metric if view.metric else None)

        return self.cached(("diagnosis", view, zone), [run], make, window)

    def load(self, run: str, window: Window) -> Trace:
        as_of_ns = self.as_of_ns if run == self.view.run else None
        config, monitor = self.services.config, self.services.monitor
        trace = load_stored(self.services.store, run, window, config.fleet.cluster, as_of_ns)
        recent = run == config.sources.run and not as_of_ns and monitor.backlog_s() < MOST_BEHIND_S
        covered = (trace.origin.window.since_ns or 0) + MARGIN_NS < (monitor.diagnosed_ns or 0)
        if recent and covered and trace.dataset.is_large:
            # The background diagnosis has made every partition of that snapshot.
            return load_stored(self.services.store, run, window, config.fleet.cluster, monitor.diagnosed_ns)
        return trace

    def cached(self, key: Hashable, runs: list[Run], make: Callable[[], T], moving: Hashable = None) -> T:
        """Until one of the runs is written to, or `moving` (a window counted from now) has moved."""
        identity = tuple((run.run_id, run.created_ns, run.name, str(run.stated)) for run in runs)
        revisions = tuple(run.revision for run in runs if not (self.as_of_ns and run.name == self.view.run))
        if any(run.kind is RunKind.LIVE for run in runs):
            moving = moving, None if self.as_of_ns else self.services.monitor.diagnosed_ns
            return self.cache.get((key, identity, self.as_of_ns), (revisions, moving), make, self.cooldown)
        return self.cache.get((key, identity, revisions), moving, make, self.cooldown)

    def traffic(self, run: Run) -> list[Traffic]:
        return self.cached("traffic", [run], partial(self.services.store.traffic, run.name))

    def time_axis(self, data: DiagnosisView) -> TimeAxis | None:
        return TimeAxis.of(data.period, self.zone, self.services.store.markers(self.run.name), data.result)

    def go(self, page: str, changes: Changes | None = None) -> NoReturn:
        st.switch_page(self.pages[page], query_params=self.view.link(changes))

    def open_run(self, name: str) -> NoReturn:
        self.go("overview", url.to_run(name))

    def link(self, page: str, label: str, changes: Changes | None = None, icon: str | None = None) -> None:
        st.page_link(self.pages[page], label=label, icon=icon, query_params=self.view.link(changes))

    def follow(self, data: DiagnosisView, **changes: str | None) -> None:
        """Redraws the page when a live run has more to say. The selection is in the URL, so it stays."""
        if self.run.kind is not RunKind.LIVE or self.view.paused:
            return

        def look(timer_fired: bool) -> None:
            if not timer_fired:
                return
            now = replace(self, runs=self.services.store.runs(), cooldown=REFRESH_COOLDOWN)
            with suppress(TaillensError):  # the page will say it
                if now.diagnose(**changes) is data:
                    return
            st.rerun()

        browser.every(REFRESH_S, "follow", look)
