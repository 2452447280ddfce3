"""How to read uploaded files: the controls, the readers' questions, and what was chosen the last time."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import streamlit as st
from streamlit.runtime.uploaded_file_manager import UploadedFile

from taillens.base.escaping import for_markdown
from taillens.dashboard.wording import ON_IMPORT
from taillens_collectors.core import options as reading
from taillens_collectors.core.options import NS_PER_UNIT, AmbiguityError, ReadOptions
from taillens_collectors.files import column_names, read_uploads
from taillens_data.errors import TaillensError

_QUESTIONS, _ASK_AGAIN = "import questions", "import questions outdated"
_FIELDS = {
    "a duration": reading.DURATION_FIELDS,
    "a moment": reading.TIME_FIELDS,
    "a count": reading.COUNT_FIELDS,
    "a name": reading.TEXT_FIELDS,
}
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
        if st.session_state.pop(_ASK_AGAIN, False) or (self._last and _QUESTIONS not in st.session_state):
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
        st.session_state[_QUESTIONS] = list(found.values())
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
                for flag, choices in (
                    ("unit", list(NS_PER_UNIT)),
                    ("date-order", ["dmy", "mdy"]),
                    ("decimal", [".", ","]),
                )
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


def _name(question: AmbiguityError) -> str:
    """The same in any file, unlike its text."""
    return f"answer-{question.option}-{question.key}"
