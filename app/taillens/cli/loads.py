"""What `taillens lab` and `taillens bench` share: choosing a load, its progress, and its latencies."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from taillens_data.errors import InputError

if TYPE_CHECKING:
    from taillens_probe.engine.settings import Settings
    from taillens_probe.lab.driver import Answer
    from taillens_probe.lab.load import Planned

DURATION_S = 36.0  # of a scenario
_LONGEST_S = 3600  # of a file or a replay, unless --duration asks for more
MOST_REQUESTS = 1_000_000  # all are planned before the first is sent, at about 1 kB each


def option(panel: str, text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **more)


@dataclass(frozen=True)
class LoadOptions:
    scenario: Annotated[
        str | None,
        option(
            "Load",
            "mixed (the default), healthy, long-outputs, batch-window, slot-limit, kv-roomy, kv-pressure, "
            "prefix-hit or prefix-miss.",
            metavar="NAME",
        ),
    ] = None
    workload: Annotated[
        Path | None, option("Load", "An Azure or Mooncake trace to replay instead.", metavar="FILE")
    ] = None
    duration: Annotated[
        float | None,
        option(
            "Load", f"Seconds of arrivals, at each level. Default: {DURATION_S:g} of a scenario, else all."
        ),
    ] = None
    speed: Annotated[float, option("Load", "Multiplies the arrival rate.")] = 1.0
    length_scale: Annotated[
        float, option("Load", "Multiplies every length. The lab scales only a workload file.")
    ] = 1.0
    seed: Annotated[int, option("Load", "The same seed gives the same lengths at the same times.")] = 0

    def __post_init__(self) -> None:
        check_positive(duration=self.duration, speed=self.speed, length_scale=self.length_scale)


@dataclass(frozen=True)
class Load:
    planned: list["Planned"]
    conditions: dict[str, str]  # what a run records of it
    settings: "Settings | None" = None  # of the lab's engine, under a scenario


def check_positive(**flags: float | None) -> None:
    for name, value in flags.items():
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"--{name.replace('_', '-')} is {value:g}, but must be a number above 0.")


def plan(asked: LoadOptions) -> Load:
    from taillens.bench.workloads import read_workload
    from taillens_probe.engine.settings import SetupError
    from taillens_probe.lab.scenarios import find_scenario

    workload, duration, speed = asked.workload, asked.duration, asked.speed
    try:
        if workload is not None:
            load = Load(
                read_workload(workload, (duration or _LONGEST_S) * speed), {"workload": workload.name}
            )
            load.conditions["length_scale"] = f"{asked.length_scale:g}"
        else:
            duration = duration or DURATION_S
            chosen = find_scenario(name := asked.scenario or "mixed")
            check_count(sum(stream.rate for stream in chosen.streams) * duration * speed)
            load = Load(chosen.plan(asked.seed, duration * speed), {"scenario": name}, chosen.settings)
    except SetupError as error:
        raise InputError(str(error)) from None
    load.conditions.update(seed=str(asked.seed), speed=f"{speed:g}")
    return paced(load, replace(asked, duration=duration))


def paced(load: Load, asked: LoadOptions) -> Load:
    """At that speed, with those lengths, and cut to that duration if there is one."""
    from taillens.bench.workloads import MAX_LENGTH

    duration, speed, length_scale = asked.duration, asked.speed, asked.length_scale
    kept = [request for request in load.planned if request.at_s / speed < (duration or _LONGEST_S)]
    check_length(0 if duration else max((request.at_s for request in load.planned), default=0) / speed)
    if not kept:
        raise InputError(f"No request arrives within {duration:g} s: raise --duration or --speed.")
    check_count(len(kept))
    if max(max(each.prompt_tokens, each.output_tokens) for each in kept) * length_scale > MAX_LENGTH:
        raise InputError(f"A request would have over {MAX_LENGTH:,} tokens: lower --length-scale.")
    planned = [replace(request.scaled(length_scale), at_s=request.at_s / speed) for request in kept]
    factors = {name: f"{by:g}" for name, by in (("speed", speed), ("length_scale", length_scale)) if by != 1}
    return replace(load, planned=planned, conditions=load.conditions | factors)


def check_length(seconds: float) -> None:
    if seconds >= _LONGEST_S:
        raise InputError("That load would take over an hour: choose less of it, or give --duration.")


def check_count(requests: float) -> None:
    if requests > MOST_REQUESTS:
        raise InputError(f"That is over {MOST_REQUESTS:,} requests: lower --duration, --speed or --rate.")


@contextmanager
def progress(planned: Sequence["Planned"], more: str = "") -> Iterator[Callable[[], None]]:
    """Yields the function to call for each answer. `planned` is empty if their number is not known."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    sending = f"Sending {len(planned):,} requests over {planned[-1].at_s:,.0f} s." if planned else ""
    typer.echo(f"{sending} {more}".strip(), err=True)
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    # Drawing takes the GIL from the load, so it is kept rare.
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=1, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Answered", total=len(planned) or None)
        yield lambda: bar.advance(task)


def print_latencies(answers: list["Answer"], title: str = "") -> None:
    from taillens.render.table import Cell, Table
    from taillens.render.terminal.layout import show, table
    from taillens_probe.lab.driver import output_tokens_per_s, percentile, stats_by_route

    levels = 50, 95, 99
    headers = ["Completed", *(f"{metric} P{level}" for metric in ("TTFT", "E2E") for level in levels)]
    rows: list[list[Cell]] = []
    for route, figures in stats_by_route(answers).items():
        cells = [
            f"{percentile(ms, level):,.0f}" if ms else "-"
            for ms in (figures.ttft_ms, figures.e2e_ms)
            for level in levels
        ]
        rows.append([route, f"{figures.completed:,}", *cells])
    show(table(Table(title, ["Route", *headers], rows, left=1)))
    rate = output_tokens_per_s(answers)
    typer.echo("Times are in ms." + (f" Throughput: {rate:,.0f} output tokens/s." if rate else ""))
