"""The URL is the only record of what a page shows. Controls write to it, and pages read from it."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import streamlit as st

from taillens.base.escaping import csv_line
from taillens_data.errors import InputError

Changes = Mapping[str, object]  # None or "" takes a parameter out

# The parameters that point into a time range, that choose requests, and that mean nothing in another run.
OF_A_RANGE = ("band", "batch", "at", "on", "incident", "cause")
_FILTERS = ("since", "until", "model", "replica", "where")
OF_A_RUN = ("run", *_FILTERS, *OF_A_RANGE, "group_by", "request", "marker", "paused")

_PERCENT = re.compile(r"[pP]?(\d+(?:[.,]\d+)?)\s*%?")


@dataclass(frozen=True)
class View:
    """The parameters that follow the user from page to page, as typed: `15m` moves on with the clock."""

    run: str | None = None
    since: str | None = None
    until: str | None = None
    model: str | None = None
    replica: str | None = None
    where: str | None = None
    group_by: str | None = None
    length: str | None = None
    metric: str | None = None
    percentile: str | None = None
    slo: str | None = None
    tz: str | None = None
    paused: str | None = None  # a live run's last write that is shown, in epoch nanoseconds

    @classmethod
    def current(cls) -> "View":
        return cls(**{each.name: get(each.name) for each in fields(cls)})

    def link(self, changes: Changes | None = None) -> dict[str, str]:
        return _applied(vars(self), changes or {})


def to_run(name: str | None) -> Changes:
    return dict.fromkeys(OF_A_RUN) | {"run": name}


def filters(where: str | None) -> list[str]:
    """The parameter `where` is a line of CSV, since a value may hold a comma."""
    lines = csv.reader(io.StringIO(where or "", newline=""), skipinitialspace=True)
    return [each for line in lines for each in line if each]


def with_filter(where: str | None, attribute: str, value: str) -> Changes:
    """Adds a filter, in place of any other on that attribute."""
    others = [each for each in filters(where) if each.partition("=")[0].strip() != attribute]
    return {"where": csv_line([*others, f"{attribute}={value}"])}


def get(name: str) -> str | None:
    return st.query_params.get(name) or None


def number(name: str) -> float | None:
    return None if (text := get(name)) is None else to_number(name, text)


def to_percent(name: str, text: str) -> float:
    """As people type one: 15, 15%, 99,9 or P99."""
    bare = _PERCENT.fullmatch(text.strip())
    return to_number(name, bare[1].replace(",", ".") if bare else text)


def to_number(name: str, text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise InputError(
            f"The link's {name} is {text[:40]!r}, which is not a number; correct it or take it out."
        )
    return value


def moment_ns(name: str) -> int | None:
    """Whole nanoseconds, which a float would round."""
    text = get(name)
    if text is not None and not (text.isdecimal() and len(text) <= 19 and int(text) < 9 * 10**18):
        raise InputError(
            f"The link's {name} is {text[:40]!r}, which is not a time in nanoseconds; take it out."
        )
    return None if text is None else int(text)


def update(changes: Changes) -> None:
    """All at once, so that the browser's Back undoes it in one step."""
    if (parameters := _applied(st.query_params.to_dict(), changes)) != st.query_params.to_dict():
        st.query_params.from_dict(parameters)


def bound(name: str, shown: object, to_changes: Callable[[Any], Changes] | None = None) -> dict[str, Any]:
    """Arguments that make a widget show `shown` and write its changes to the URL.

    Streamlit's own binding drops a value that it does not know, and would open a link to a deleted run on
    another run without a word.
    """
    key = f"url-{name}"
    st.session_state[key] = shown

    def write() -> None:
        value = st.session_state[key]
        update(to_changes(value) if to_changes else {name: value})

    return {"key": key, "on_change": write}


def button(label: str, changes: Changes, **look: Any) -> None:
    st.button(label, on_click=update, args=(changes,), **look)


def choice(label: str, name: str, titles: Mapping[str, str], **look: Any) -> str:
    """Buttons for one of a few values. The first is the default."""
    chosen = value if (value := get(name) or "") in titles else next(iter(titles))
    st.segmented_control(
        label, list(titles), required=True, format_func=titles.__getitem__, **bound(name, chosen), **look
    )
    return chosen


def open_choice(label: str, name: str, usual: Iterable[str | None], default: str, **look: Any) -> str:
    """A menu that also takes a typed value."""
    chosen = get(name) or default
    options = list(dict.fromkeys(filter(None, [*usual, chosen])))
    st.selectbox(label, options, accept_new_options=True, **bound(name, chosen), **look)
    return chosen


def _applied(parameters: Mapping[str, object], changes: Changes) -> dict[str, str]:
    return {key: str(value) for key, value in {**parameters, **changes}.items() if value not in (None, "")}
