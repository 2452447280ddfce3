"""Importing files from the page, and the account of what they gave."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import pandas as pd
import streamlit as st
from streamlit.runtime.uploaded_file_manager import UploadedFile

from taillens.api import suggest_name
from taillens.dashboard import widgets
from taillens.dashboard.context import Context
from taillens.report import phrases
from taillens.text import for_markdown
from taillens_collectors.files import FileAccount, read_uploads
from taillens_collectors.options import FIELDS, NS_PER_UNIT, AmbiguityError, ReadOptions
from taillens_data.errors import TaillensError

_OUTCOME, _QUESTIONS = "import outcome", "import questions"


def show_form(context: Context) -> None:
    uploads = st.file_uploader(
        "Traces, benchmark results, request logs, saved scrapes or nvidia-smi logs, read as one run",
        accept_multiple_files=True,
        on_change=lambda: st.session_state.pop(_QUESTIONS, None),
    )
    name = st.text_input("Run name", placeholder="Optional: a new run, named after the file", width=420)
    try:
        options, answered = _answers(_options())
        if st.button("Import", type="primary", disabled=not uploads or not answered):
            _import(context, uploads, name.strip() or None, options)
    except AmbiguityError as question:
        asked = st.session_state.setdefault(_QUESTIONS, {})
        if question.question in asked:
            widgets.error(question)
        else:
            asked[question.question] = question.with_traceback(None)
            st.rerun()
    except TaillensError as error:
        widgets.error(error)


def show_outcome(run: str) -> None:
    """Once, on the page that an import leads to."""
    outcome, accounts = st.session_state.pop(_OUTCOME, (None, ()))
    if outcome is not None and outcome.run == run:
        with st.expander(for_markdown(phrases.imported(outcome)), icon=":material/check_circle:"):
            widgets.table(_accounts_frame(accounts), "files")


def _import(
    context: Context, uploads: Sequence[UploadedFile], name: str | None, options: ReadOptions
) -> None:
    bar = st.empty()

    def advance(file: str, done: int, total: int) -> None:
        bar.progress(done / max(total, 1), f"Reading {for_markdown(file)}")

    try:
        reading = read_uploads([(upload.name, upload.getvalue()) for upload in uploads], options, advance)
    finally:
        bar.empty()
    main_file = max(reading.files, key=lambda account: account.requests)
    outcome = context.services.store.import_rows(
        reading.rows, name, suggest_name([Path(Path(main_file.name).name)])
    )
    st.session_state[_OUTCOME] = (outcome, reading.files)
    st.session_state.pop(_QUESTIONS, None)
    st.switch_page(context.pages["overview"], query_params={"run": outcome.run})


def _options() -> ReadOptions:
    with st.expander("How to read them"):
        first, second, third, fourth, fifth = st.columns(5)
        replica_from = first.text_input(
            "Replica attribute", help="The attribute or column that names a replica."
        )
        time_zone = second.text_input(
            "Time zone", placeholder="UTC", help="Of times that carry none: Europe/Paris."
        )
        unit = third.selectbox("Unit of durations", list(NS_PER_UNIT), None, placeholder="From the file")
        date_order = fourth.selectbox("Date order", ["dmy", "mdy"], None, placeholder="From the file")
        decimal = fifth.selectbox("Decimal mark", [".", ","], None, placeholder="From the file")
        st.caption(
            "For a table whose column names are not recognised, type the column that holds each field."
        )
        cells = st.columns(5)
        columns = {
            field: cells[place % 5].text_input(for_markdown(field)).strip()
            for place, field in enumerate(FIELDS)
        }
    return ReadOptions(
        replica_from=replica_from.strip() or None,
        columns={field: column for field, column in columns.items() if column},
        units={"*": unit} if unit else {},
        date_order=date_order,
        time_zone=time_zone.strip() or None,
        decimal=decimal,
    )


def _answers(options: ReadOptions) -> tuple[ReadOptions, bool]:
    """Asks what the readers could not tell from the files. Nothing is chosen for the user."""
    answered = True
    for text, question in st.session_state.get(_QUESTIONS, {}).items():
        choice = st.selectbox(for_markdown(text), question.choices, None)
        if choice is None:
            answered = False
        else:
            options = question.answer(options, choice)
    return options, answered


def _accounts_frame(accounts: Sequence[FileAccount]) -> pd.DataFrame:
    return pd.DataFrame([asdict(account) | {"notes": " ".join(account.notes)} for account in accounts])
