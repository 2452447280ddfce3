"""Options as they are written, on the command line or in a URL. Each group is declared once, for both."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Annotated, Any

import typer

from taillens_data.errors import InputError

source_flag = functools.partial(typer.Option, rich_help_panel="What to read")
analysis_flag = functools.partial(typer.Option, rich_help_panel="What to ask")

Slo = Annotated[str | None, analysis_flag(metavar="BOUNDS", help="For goodput: ttft=200ms,tpot=50ms.")]
Changes = Annotated[
    list[str] | None, analysis_flag("--set", metavar="KEY=VALUE", help="A change to predict. Repeats.")
]


@dataclass(frozen=True)
class Filters:
    run: Annotated[
        str | None, source_flag(metavar="NAME", help="A stored run. Default: the one written last.")
    ] = None
    model: Annotated[str | None, source_flag(metavar="NAME", help="Only this model's requests.")] = None
    replica: Annotated[str | None, source_flag(metavar="NAME", help="Only this replica's requests.")] = None
    where: Annotated[
        list[str] | None, source_flag(metavar="KEY=VALUE", help="Only requests with this attribute. Repeats.")
    ] = None


@dataclass(frozen=True)
class OneWindow(Filters):
    since: Annotated[
        str | None,
        source_flag(
            metavar="TIME", help="Arrivals from then: 2026-03-01T14:30 (UTC), or 15m for 15 minutes ago."
        ),
    ] = None
    until: Annotated[str | None, source_flag(metavar="TIME", help="Arrivals before then.")] = None


@dataclass(frozen=True)
class TwoWindows(Filters):
    base_since: Annotated[
        str | None,
        source_flag(metavar="TIME", help="The base's arrivals from then: 2026-03-01T14:30, or 2h."),
    ] = None
    base_until: Annotated[str | None, source_flag(metavar="TIME", help="And before then.")] = None
    candidate_since: Annotated[
        str | None, source_flag(metavar="TIME", help="The same for the candidate.")
    ] = None
    candidate_until: Annotated[str | None, source_flag(metavar="TIME", help="And before then.")] = None
    marker: Annotated[
        str | None, source_flag(metavar="LABEL", help="Compare before this deploy marker with after it.")
    ] = None
    span: Annotated[
        str | None, source_flag(metavar="DURATION", help="How much on each side of the marker. Default: 10m.")
    ] = None

    def bounds(self, base: str | None, candidate: str | None) -> list[tuple[str | None, str | None]]:
        """Each side's since and until. Sides are chosen by a marker, by their names, or by a window each."""
        found = [(self.base_since, self.base_until), (self.candidate_since, self.candidate_until)]
        has_window = [any(each) for each in found]
        if self.marker is not None:
            if base is not None or candidate is not None or any(has_window):
                raise InputError(
                    "--marker picks both sides; give it no BASE, CANDIDATE or window, only --run."
                )
        elif self.span is not None:
            raise InputError("--span is the time on each side of a marker; give --marker too.")
        elif (base is None) != (candidate is None) or (base is None and not all(has_window)):
            raise InputError(
                "Name both sides: BASE and CANDIDATE (each a PATH or run:NAME), --marker LABEL, "
                "or windows such as --base-since 2h --base-until 1h --candidate-since 1h."
            )
        return found


@dataclass(frozen=True)
class _Question:
    """What every analysis takes. A subclass's `arguments` are the keywords of its Python function."""

    warmup: Annotated[
        str | None, analysis_flag(metavar="DURATION", help="Leave out the start, such as 30s.")
    ] = None
    long_prompt: Annotated[
        int | None,
        analysis_flag(metavar="TOKENS", help="Longer prompts are long. Default: from the traffic."),
    ] = None
    long_output: Annotated[
        int | None,
        analysis_flag(metavar="TOKENS", help="Longer answers are long. Default: from the traffic."),
    ] = None


@dataclass(frozen=True)
class DiagnoseFlags(_Question):
    metric: Annotated[
        str | None,
        analysis_flag(
            metavar="e2e|ttft|tpot",
            help="Only this latency. Default: weigh all three, and show the finding's.",
        ),
    ] = None
    percentile: Annotated[float, analysis_flag(metavar="P", help="Where the tail begins.")] = 99
    slo: Slo = None
    length_class: Annotated[
        str | None,
        analysis_flag(metavar="CLASS", help="Only these requests: short, long-prompt or long-output."),
    ] = None
    group_by: Annotated[
        str | None,
        analysis_flag(metavar="KEY", help="A row for each of its values. Default: the tenant."),
    ] = None
    sample_rate: Annotated[
        float | None,
        analysis_flag(
            metavar="SHARE", help="Of the requests that have a span, such as 0.1. Default: detected."
        ),
    ] = None

    def arguments(self) -> dict[str, Any]:
        return values_of(self, DiagnoseFlags)


@dataclass(frozen=True)
class PredictFlags(_Question):
    current: Annotated[
        list[str] | None, analysis_flag(metavar="KEY=VALUE", help="A setting of the run as it was. Repeats.")
    ] = None

    def arguments(self) -> dict[str, Any]:
        return values_of(self, _Question) | {"current": pairs("--current", self.current)}


@dataclass(frozen=True)
class CompareFlags(_Question):
    min_effect: Annotated[str, analysis_flag(metavar="PERCENT", help="A smaller change does not count.")] = (
        "20%"
    )
    slo: Slo = None
    base_condition: Annotated[
        list[str] | None,
        analysis_flag(metavar="KEY=VALUE", help="What the base does not record: precision=fp8. Repeats."),
    ] = None
    candidate_condition: Annotated[
        list[str] | None, analysis_flag(metavar="KEY=VALUE", help="The same for the candidate. Repeats.")
    ] = None

    def arguments(self) -> dict[str, Any]:
        return values_of(self, _Question) | {
            "min_effect": _min_effect(self.min_effect),
            "slo": self.slo,
            "base_conditions": pairs("--base-condition", self.base_condition),
            "candidate_conditions": pairs("--candidate-condition", self.candidate_condition),
        }


def values_of(options: object, group: type) -> dict[str, Any]:
    return {each.name: getattr(options, each.name) for each in fields(group)}


def pairs(flag: str, items: Iterable[str] | None) -> dict[str, str]:
    found = {}
    for item in items or ():
        key, _, value = item.partition("=")
        if not key or not value:
            raise InputError(f"{flag} {item!r} needs a name and a value; write {flag} NAME=VALUE.")
        found[key] = value
    return found


def _min_effect(text: str) -> float:
    try:
        number = float(text.strip().removesuffix("%"))
    except ValueError as error:
        raise InputError(f"--min-effect {text!r} is not a share; write it like 20%.") from error
    if text.strip().endswith("%"):
        return number / 100
    if number >= 1:
        raise InputError(
            f"--min-effect {text} could be {number:g}% or {number:.0%}; write it with its % sign."
        )
    return number
