"""Importing files from the page: how to read them, the readers' questions, and what they gave."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
import streamlit as st
from streamlit.runtime.uploaded_file_manager import UploadedFile

from taillens.base.escaping import for_markdown
from taillens.base.zones import Zone
from taillens.dashboard import widgets
from taillens.dashboard.context import READ_ONLY, Context
from taillens.dashboard.wording import ON_IMPORT
from taillens.query.importing import suggest_name
from taillens.render import phrases
from taillens.render.table import Table
from taillens_collectors.core import options as reading
from taillens_collectors.core.options import NS_PER_UNIT, AmbiguityError, ReadOptions
from taillens_collectors.files import FileAccount, Reading, column_names, read_uploads
from taillens_data.errors import TaillensError

_OUTCOME, _UNSEEN = "import outcome", "import outcome unseen"
# Names that tools give to every file, so that they tell no run from another.
_STOCK_NAMES = {"spans", "traces", "trace", "otlp", "probe", "client", "requests", "results", "export"}
_QUESTIONS, _ASK_AGAIN, _ASKED_OF = "import questions", "import questions outdated", "import options asked"
_FIELDS = {
    "a duration": reading.DURATION_FIELDS,
    "a moment": reading.TIME_FIELDS,
    "a count": reading.COUNT_FIELDS,
    "a name": reading.TEXT_FIELDS,
}
_CHOICES = {"unit": list(NS_PER_UNIT), "date-order": ["dmy", "mdy"], "decimal": [".", ","]}
_MOST_COLUMNS = 300  # offered in one menu
_MOST_QUESTIONS = 20  # asked about one upload
_MOST_REMEMBERED = 100  # uploads whose answers are kept


@st.cache_resource(max_entries=_MOST_REMEMBERED, show_spinner=False)
def _last_choices(store_folder: str, columns: tuple[str, ...]) -> dict[str, str]:
    """Of the last import of tables with just these columns. They last as long as the server."""
    return {}


def forget_questions() -> None:
    st.session_state.pop(_QUESTIONS, None)


class Form:
    def __init__(self, uploads: Sequence[UploadedFile], store_folder: str) -> None:
        self.files = [(upload.name, upload.getvalue()) for upload in uploads]
        self._columns = self._column_names(None, None)
        self._last = _last_choices(store_folder, self._columns) if self._columns else {}
        self._chosen: dict[str, str] = {}
        # A control keeps its value under its key, so other columns need other keys.
        self._prefix = f"{hash((self._columns, *self._last.items()))}-" if self._last else ""
        self._given = ReadOptions()

    def show(self) -> ReadOptions | None:
        """None while a question is open. Nothing is chosen for the user but what they chose before."""
        with st.expander("Column mapping, units, time zone and encoding", expanded=bool(self._last)):
            options = self._given = self._controls()
        if self._last:
            st.caption("Filled in as for the last import with these columns.")
        # The controls above can answer a question too.
        changed = st.session_state.get(_QUESTIONS) and st.session_state.get(_ASKED_OF) != options
        is_first = self._last and _QUESTIONS not in st.session_state
        if st.session_state.pop(_ASK_AGAIN, False) or changed or is_first:
            self.find_questions()
        answered = True
        for question in st.session_state.get(_QUESTIONS, ()):
            choice = self._choice(
                question.question,
                _name(question),
                question.choices,
                # Another column or sheet may raise other questions.
                on_change=st.session_state.update if question.option in ("columns", "sheet") else None,
                args=({_ASK_AGAIN: True},),
            )
            answered &= choice is not None
            options = options if choice is None else question.answer(options, choice)
        return options if answered else None

    def find_questions(self) -> bool:
        """A reader stops at its first question, so the files are read with trial answers until none is left.

        Returns whether any of the questions is new.
        """
        options, before = self._given, {_name(each) for each in st.session_state.get(_QUESTIONS, ())}
        found: dict[str, AmbiguityError] = {}
        with suppress(TaillensError):  # a trial answer may be wrong; a real fault shows on import
            for _ in range(_MOST_QUESTIONS):
                try:
                    read_uploads(self.files, options)
                    break
                except AmbiguityError as question:
                    if (name := _name(question)) in found:
                        break
                    found[name] = question.with_traceback(None)
                    chosen = st.session_state.get(self._prefix + name) or self._last.get(name)
                    options = question.answer(
                        options, chosen if chosen in question.choices else question.choices[0]
                    )
        st.session_state.update({_QUESTIONS: list(found.values()), _ASKED_OF: self._given})
        return not found.keys() <= before

    def remember(self) -> None:
        self._last.clear()
        self._last.update(self._chosen)

    def _controls(self) -> ReadOptions:
        with st.grid(4, min_column_width=140):
            replica_from = self._text("replica-from", help="The attribute or column that names a replica.")
            time_zone = self._text("time-zone", placeholder="UTC", help="For times that carry none.")
            unit, date_order, decimal = (
                self._choice(ON_IMPORT[flag], flag, choices, placeholder="From the file")
                for flag, choices in _CHOICES.items()
            )
            encoding = self._text("encoding", placeholder="From the file", help="Such as gbk or cp1251.")
            success = self._text("success", help="The statuses that mean success, separated by commas.")
            sheet = self._text("sheet", placeholder="From the file", help="Of a workbook.")
            label = self._text("label", help="The keys or columns whose text is kept, separated by commas.")
        return ReadOptions(
            replica_from=replica_from,
            labels=tuple(key.strip() for key in label.split(",")) if label else (),
            columns=self._mapping(
                self._column_names(encoding, sheet) if encoding or sheet else self._columns
            ),
            units={"*": unit} if unit else {},
            date_order=date_order,
            time_zone=time_zone,
            decimal=decimal,
            encoding=encoding,
            success=tuple(status.strip() for status in success.split(",")) if success else (),
            sheet=sheet,
        )

    def _column_names(self, encoding: str | None, sheet: str | None) -> tuple[str, ...]:
        options = ReadOptions(encoding=encoding, sheet=sheet)
        return tuple(dict.fromkeys(name for file in self.files for name in column_names(*file, options)))

    def _mapping(self, columns: Sequence[str]) -> dict[str, str]:
        if not columns:
            st.caption("Add a table of requests, and its columns can be mapped here.")
            return {}
        st.caption("Usual column names are recognised. Choose a column only where yours is not.")
        chosen = {}
        for kind, fields in _FIELDS.items():
            with st.grid(6, min_column_width=140):
                for field in fields:
                    chosen[field] = self._choice(
                        field, f"column-{field}", columns[:_MOST_COLUMNS], placeholder=kind
                    )
        return {field: column for field, column in chosen.items() if column}

    def _choice(self, label: str, name: str, choices: Sequence[str], **look: Any) -> str | None:
        # Through the session's state, since a box with a default cannot be cleared.
        if self._last.get(name) in choices:
            st.session_state.setdefault(self._prefix + name, self._last[name])
        return self._noted(
            name, st.selectbox(for_markdown(label), choices, None, key=self._prefix + name, **look)
        )

    def _text(self, flag: str, **look: Any) -> str | None:
        typed = st.text_input(ON_IMPORT[flag], self._last.get(flag, ""), key=self._prefix + flag, **look)
        return self._noted(flag, typed.strip() or None)

    def _noted(self, name: str, value: str | None) -> str | None:
        if value is not None:
            self._chosen[name] = value
        return value


def show_form(context: Context) -> None:
    if context.read_only:
        st.caption(READ_ONLY)
        return
    uploads = st.file_uploader(
        "Drop a load tester's folder or an engine's log here. Traces, request tables, saved scrapes, "
        "nvidia-smi logs, and a zip or tar.gz of any of them work too. They are read as one run.",
        accept_multiple_files=True,
        on_change=forget_questions,
    )
    form = Form(uploads, str(context.services.store.folder))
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
    if outcome is None or not (run is None or (outcome.run == run and st.session_state.pop(_UNSEEN, False))):
        return
    notes = [f"{account.name}: {note}" for account in accounts for note in account.notes]
    icon = ":material/warning:" if notes else ":material/check_circle:"
    with st.expander(for_markdown(phrases.imported(outcome)), bool(notes) or run is None, icon=icon):
        widgets.table(_accounts_table(accounts), "files")
        for note in notes[:20]:
            widgets.caption(note)


def _import(context: Context, form: Form, name: str | None, options: ReadOptions) -> None:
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
    forget_questions()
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


def _name(question: AmbiguityError) -> str:
    """The same in any file, unlike its text."""
    return f"answer-{question.option}-{question.key}"
