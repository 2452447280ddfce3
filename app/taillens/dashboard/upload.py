"""Importing files from the page, and the account of what they gave."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow.compute as pc
import streamlit as st

from taillens.base.escaping import for_markdown
from taillens.base.zones import Zone
from taillens.dashboard import read_options, widgets
from taillens.dashboard.context import READ_ONLY, Context
from taillens.query.importing import suggest_name
from taillens.render import phrases
from taillens.render.table import Table
from taillens_collectors.core.options import AmbiguityError, ReadOptions
from taillens_collectors.files import FileAccount, Reading, read_uploads
from taillens_data.errors import TaillensError

_OUTCOME, _UNSEEN = "import outcome", "import outcome unseen"
# Names that tools give to every file, so that they tell no run from another.
_STOCK_NAMES = {"spans", "traces", "trace", "otlp", "probe", "client", "requests", "results", "export"}


def show_form(context: Context) -> None:
    if context.read_only:
        st.caption(READ_ONLY)
        return
    uploads = st.file_uploader(
        "Traces, benchmark results, request tables (xlsx too), saved scrapes, nvidia-smi logs, "
        "or a zip or tar.gz of them. They are read as one run.",
        accept_multiple_files=True,
        on_change=read_options.forget_questions,
    )
    form = read_options.Form(uploads, str(context.services.store.folder))
    try:
        options = form.show()
        with st.container(horizontal=True, vertical_alignment="bottom"):
            name = st.text_input("Run name", placeholder="A new run, named after the file", width=360).strip()
            clicked = st.button("Import", type="primary", disabled=not uploads or options is None)
        if _may_write_to(context, name) and clicked and options:
            _import(context, form, name or None, options)
    except AmbiguityError as question:
        if form.find_questions():
            st.rerun()
        widgets.error(question)
    except TaillensError as error:
        widgets.error(error)


def _may_write_to(context: Context, name: str) -> bool:
    """Rows that were added to a run cannot be taken out again."""
    run = next((run for run in context.runs if run.name == name), None)
    if run is None:
        return True
    if run.pinned:
        widgets.error(f"Run {name!r} is pinned as a baseline, so it takes no more data; choose another name.")
        return False
    st.warning(for_markdown(f"A run named {name!r} exists. Choose another name, or confirm and import."))
    return st.checkbox("Add these files to that run. This cannot be undone.", key=f"add-to-{run.run_id}")


def show_outcome(run: str | None = None) -> None:
    """Of this visitor's last import: once on its run's page, and on the Data page until the next."""
    outcome, accounts = st.session_state.get(_OUTCOME, (None, ()))
    if outcome is None or (
        run is not None and not (outcome.run == run and st.session_state.pop(_UNSEEN, False))
    ):
        return
    notes = [f"{account.name}: {note}" for account in accounts for note in account.notes]
    icon = ":material/warning:" if notes else ":material/check_circle:"
    with st.expander(for_markdown(phrases.imported(outcome)), bool(notes) or run is None, icon=icon):
        widgets.table(_accounts_table(accounts), "files")
        for note in notes[:20]:
            widgets.caption(note)


def _import(context: Context, form: read_options.Form, name: str | None, options: ReadOptions) -> None:
    context.require_full_access()
    bar = st.empty()

    def advance(file: str, done: int, total: int) -> None:
        bar.progress(done / max(total, 1), f"Reading {for_markdown(file)}")

    try:
        read = read_uploads(form.files, options, advance)
        bar.progress(1.0, "Storing")
        suggestion = _run_name([name for name, _ in form.files], read, context.zone)
        outcome = context.services.store.import_rows(read.rows, name, suggestion)
    finally:
        bar.empty()
    st.session_state.update({_OUTCOME: (outcome, read.files), _UNSEEN: True})
    form.remember()
    read_options.forget_questions()
    context.open_run(outcome.run)


def _run_name(uploaded: Sequence[str], read: Reading, zone: Zone) -> str:
    """The file's or the archive's name. If that says nothing, the model and the time of the first request."""
    main_file = uploaded[0] if len(uploaded) == 1 else max(read.files, key=lambda each: each.requests).name
    name, requests = suggest_name([Path(Path(main_file).name)]), read.rows.requests
    first_ns = pc.min(requests["arrival_ns"]).as_py()
    if name.lower() not in _STOCK_NAMES or first_ns is None:
        return name
    model = (pc.min(requests["model"]).as_py() or "").rstrip("/").rpartition("/")[2][:40]
    return f"{zone.wall(first_ns):%m-%d-%H%M}-{model or name}"


def _accounts_table(accounts: Sequence[FileAccount]) -> Table:
    rows = []
    for each in accounts:
        counts = (each.requests, each.steps, each.samples, each.skipped)
        rows.append((each.name, each.format or "left out", *counts, widgets.reworded(" ".join(each.notes))))
    return Table("Files", ["File", "Read as", "Requests", "Steps", "Samples", "Skipped", "Why"], rows)
