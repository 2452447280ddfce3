"""`taillens compare`."""

import sys
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Annotated

import typer

from taillens.base.arguments import check_sides, pairs, parse_min_effect
from taillens.base.config import data_folder
from taillens.base.times import parse_duration_s
from taillens.cli import options
from taillens.cli.options import FileOptions, Json, SourceOptions, analysis_flag, source_flag
from taillens.cli.output import Format, print_json

if TYPE_CHECKING:
    from taillens.query.loading import Trace

_STATUS = {"regression": 1, "trade_off": 3, "inconclusive": 3}


@dataclass(frozen=True)
class Sides:
    data_dir: options.DataDir = None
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
    run: Annotated[
        str | None,
        source_flag(metavar="NAME", help="The run for a marker or windows. Default: the one written last."),
    ] = None
    model: options.Model = None
    replica: options.Replica = None
    where: options.Where = None
    cluster: options.Cluster = None
    prometheus: options.Prometheus = None
    selector: options.Selector = None

    def load(self, base: str | None, candidate: str | None, files: FileOptions) -> tuple["Trace", "Trace"]:
        windows = ((self.base_since, self.base_until), (self.candidate_since, self.candidate_until))
        check_sides(base, candidate, windows, self.marker, self.span)
        if self.marker is not None:
            return self._around(self.marker)
        shared = {each.name: getattr(self, each.name, None) for each in fields(SourceOptions)}
        before, after = (
            replace(SourceOptions(**shared), since=since, until=until).load(
                None if path is None else [path], FileOptions() if _stored(path) else files
            )
            for path, (since, until) in zip((base, candidate), windows, strict=True)
        )
        return before, after

    def _around(self, marker: str) -> tuple["Trace", "Trace"]:
        from taillens.api import comparing
        from taillens.query.access import open_store
        from taillens.query.loading import default_run, with_scrapes
        from taillens.query.prometheus import prometheus_source

        span_s = comparing.SPAN_S if self.span is None else parse_duration_s(self.span)
        source = prometheus_source(self.prometheus, self.selector)
        with open_store(data_folder(self.data_dir)) as store:
            run = self.run or default_run(store.runs()).name
            before, after = comparing.around_marker(
                store, run, marker, span_s, self.model, self.replica, self.cluster, self.where
            )
        return with_scrapes(before, source), with_scrapes(after, source)


@dataclass(frozen=True)
class CompareFlags:
    min_effect: Annotated[str, analysis_flag(metavar="PERCENT", help="A smaller change does not count.")] = (
        "20%"
    )
    slo: options.Slo = None
    warmup: options.Warmup = None
    long_prompt: options.LongPrompt = None
    long_output: options.LongOutput = None
    base_condition: Annotated[
        list[str] | None,
        analysis_flag(metavar="KEY=VALUE", help="What the base does not record: precision=fp8. Repeats."),
    ] = None
    candidate_condition: Annotated[
        list[str] | None, analysis_flag(metavar="KEY=VALUE", help="The same for the candidate. Repeats.")
    ] = None


def compare(
    base: Annotated[str | None, typer.Argument(metavar="BASE", help="A PATH or run:NAME.")] = None,
    candidate: Annotated[str | None, typer.Argument(metavar="CANDIDATE", help="A PATH or run:NAME.")] = None,
    *,
    sides: Sides,
    asked: CompareFlags,
    files: FileOptions,
    form: Annotated[Format, typer.Option("--format", help="Markdown suits a pull request.")] = Format.TEXT,
    as_json: Json = False,
) -> None:
    """Say whether the candidate is worse than the base, and why.

    Exits 1 if so, and 3 on a trade-off or if it cannot tell. With --slo, its attainment decides first.

    Example: taillens compare run:v1 candidate/ --warmup 10s --format markdown
    """
    min_effect = parse_min_effect(asked.min_effect)
    stated = pairs("--base-condition", asked.base_condition or ())
    stated_too = pairs("--candidate-condition", asked.candidate_condition or ())

    from taillens.api import comparing
    from taillens.render.markdown import markdown
    from taillens.render.terminal.comparison import comparison_report
    from taillens.render.terminal.layout import show

    result = comparing.compare(
        *sides.load(base, candidate, files),
        min_effect=min_effect,
        slo=asked.slo,
        warmup=asked.warmup,
        long_prompt=asked.long_prompt,
        long_output=asked.long_output,
        base_conditions=stated,
        candidate_conditions=stated_too,
    )
    if as_json or form is Format.JSON:
        print_json(result)
    elif form is Format.MARKDOWN:
        sys.stdout.buffer.write(markdown(result).encode())
    else:
        show(comparison_report(result))
    raise typer.Exit(_STATUS.get(result.verdict, 0))


def _stored(path: str | None) -> bool:
    return path is not None and path.startswith("run:")
