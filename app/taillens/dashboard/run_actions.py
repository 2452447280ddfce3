"""Pinning, renaming, marking and deleting the view's run. Each asks first, and says what it did."""

from collections.abc import Callable

import streamlit as st

from taillens.base.escaping import for_markdown
from taillens.dashboard import url, widgets
from taillens.dashboard.context import Context
from taillens.render.table import Table
from taillens_data.errors import InputError
from taillens_data.runs import Run, RunKind
from taillens_data.window import Window
from taillens_diagnosis.core.words import count

_DONE = "run action done"


def show(context: Context) -> None:
    runs = {run.name: run for run in sorted(context.runs, key=lambda run: -run.run_id)}
    run = runs.get(context.view.run or "")
    actions = {
        "Unpin" if run and run.pinned else "Pin": ("keep", _pin),
        "Rename": ("edit", _rename),
        "Mark a deploy": ("flag", _mark),
        "Delete": ("delete", _delete),
    }
    with widgets.row(gap="xsmall"):
        st.selectbox(
            "Run to change",
            list(runs),
            0 if run else None,
            placeholder="Choose a run",
            label_visibility="collapsed",
            width=260,
            **url.bound("run", run and run.name, url.to_run),
        )
        for label, (icon, ask) in actions.items():
            if st.button(label, icon=f":material/{icon}:", disabled=run is None or context.read_only) and run:
                st.dialog(for_markdown(f"{label}: {run.name}"))(ask)(context, run)
    if done := st.session_state.pop(_DONE, None):
        st.success(for_markdown(done), icon=":material/check_circle:")
    if run:
        _markers(context, run)


def _markers(context: Context, run: Run) -> None:
    markers, zone = context.services.store.markers(run.name)[::-1], context.zone
    if markers:
        widgets.caption(f"The deploy markers of {run.name!r}")
        rows = [(marker.label, zone.exact(marker.time_ns)[:19]) for marker in markers]
        widgets.table(
            Table("Deploy markers", ["Label", f"Time ({zone.label})"], rows),
            "markers",
            on_open=lambda row: st.dialog("Remove a marker")(_unmark)(context, run, markers[row].label),
            openable=[not context.read_only] * len(rows),
            action="Remove",
            rows=5,
        )


def _pin(context: Context, run: Run) -> None:
    store, zone = context.services.store, context.zone
    if run.kind is not RunKind.LIVE:
        st.write(
            "It may then expire, be deleted, or take more data."
            if run.pinned
            else "Keeps it as a baseline for comparisons and alerts. It will not expire or change."
        )
        action = "Unpin" if run.pinned else "Pin"

        def toggle() -> str:
            store.pin_run(run.name, not run.pinned)
            return f"{action}ned {run.name!r}."

        _confirm(context, run, f"{action} it", toggle)
        return
    st.write("A live run keeps growing, so a time range of it is copied and kept as a baseline.")
    name = st.text_input("Name of the baseline").strip()
    since = st.text_input(f"Since ({zone.label})", context.view.since or "1h")
    until = st.text_input(f"Until ({zone.label})", context.view.until or "", placeholder="now")

    def copy() -> str:
        ends = (zone.parse_ns(text) if text.strip() else None for text in (since, until))
        pinned = store.pin_window(run.name, Window(next(ends), next(ends)), name)
        held = count(pinned.requests, "request") if pinned.requests else count(pinned.samples, "sample")
        return f"Pinned {held} of {run.name!r} as {name!r}."

    _confirm(context, run, "Pin it", copy)


def _rename(context: Context, run: Run) -> None:
    name = st.text_input("New name", run.name).strip()
    more = " New spans will start a new run under the old name." if run.kind is RunKind.LIVE else ""
    st.caption(f"Links and alert rules that use the old name will stop working.{more}")

    def rename() -> str:
        context.services.store.rename_run(run.name, name)
        url.update({"run": name})
        return f"Renamed {run.name!r} to {name!r}."

    _confirm(context, run, "Rename it", rename)


def _mark(context: Context, run: Run) -> None:
    zone = context.zone
    st.write("Charts show the marker, and Compare gives its before and after.")
    label = st.text_input("Label", placeholder="v1.42").strip()
    moment = st.text_input(f"Time ({zone.label})", placeholder="now").strip()
    if run.first_ns is not None and run.last_ns is not None:
        widgets.caption(f"Its requests arrived from {zone.range(run.first_ns, run.last_ns)}.")

    def mark() -> str:
        marker = context.services.store.mark(run.name, label, zone.parse_ns(moment) if moment else None)
        return f"Marked {label!r} on {run.name!r} at {zone.exact(marker.time_ns)[:19]} {zone.label}."

    _confirm(context, run, "Mark it", mark)


def _unmark(context: Context, run: Run, label: str) -> None:
    st.write(for_markdown(f"Remove every marker labelled {label!r} from {run.name!r}?"))

    def unmark() -> str:
        context.services.store.unmark(run.name, label)
        return f"Removed {label!r} from {run.name!r}."

    _confirm(context, run, "Remove it", unmark)


def _delete(context: Context, run: Run) -> None:
    if run.pinned:
        st.write(for_markdown(f"{run.name!r} is pinned as a baseline. Unpin it first."))
        return
    held = f"{count(run.requests, 'request')} and {count(run.samples, 'sample')}"
    st.write(for_markdown(f"Delete {run.name!r}, with its {held}? This cannot be undone."))

    def delete() -> str:
        context.services.store.delete_run(run.name)
        url.update(dict.fromkeys(url.OF_A_RUN))
        return f"Deleted {run.name!r}."

    _confirm(context, run, "Delete it", delete)


def _confirm(context: Context, run: Run, label: str, act: Callable[[], str]) -> None:
    with st.container(horizontal=True, horizontal_alignment="right"):
        cancelled, confirmed = st.button("Cancel"), st.button(label, type="primary")
    with widgets.showing_errors():
        if confirmed:
            context.require_full_access()
            # A dialog can stay open for long, and meanwhile its name may pass to another run.
            if not any(
                (now.run_id, now.name) == (run.run_id, run.name) for now in context.services.store.runs()
            ):
                raise InputError(f"{run.name!r} has been renamed or deleted meanwhile, so nothing was done.")
            st.session_state[_DONE] = act()
        if confirmed or cancelled:
            st.rerun()
