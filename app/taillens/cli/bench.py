"""`taillens bench`: any OpenAI-style server under the lab's loads, or under a recorded window."""

import shlex
from collections import Counter
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from taillens.base.escaping import for_terminal
from taillens.cli import loads
from taillens.cli.loads import option
from taillens.cli.options import FileOptions
from taillens.cli.output import print_warnings, reading_progress
from taillens_data.errors import InputError, NoDataError

if TYPE_CHECKING:
    from taillens.bench.discovery import Server
    from taillens.bench.driver import Run
    from taillens.bench.levels import Level

KEY_VARIABLE = "OPENAI_API_KEY"
INTERRUPTED = 130  # as a shell reports Ctrl+C
_MOST_CLIENTS = 20_000  # each holds a port, and Linux has 28,000 for one server
_REPLAY = "What to replay"


@dataclass(frozen=True)
class ReplayOptions:
    since: Annotated[str | None, option(_REPLAY, "Arrivals from then (UTC), or 15m.", metavar="TIME")] = None
    until: Annotated[str | None, option(_REPLAY, "Arrivals before then.", metavar="TIME")] = None
    replica: Annotated[str | None, option(_REPLAY, "Only this replica's requests.", metavar="NAME")] = None
    where: Annotated[
        list[str] | None, option(_REPLAY, "Only requests with this attribute. Repeats.", metavar="KEY=VALUE")
    ] = None
    data_dir: Annotated[Path | None, option(_REPLAY, "The store that has run:NAME.", metavar="FOLDER")] = None


def bench(
    url: Annotated[
        str, typer.Argument(metavar="URL", help="Such as http://localhost:8000, or …/v1/chat/completions.")
    ],
    *,
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="A new folder for `taillens diagnose`.")],
    asked: loads.LoadOptions,
    replay: Annotated[
        list[str] | None,
        option("Load", "A recording to replay instead. Repeats.", metavar="PATH|run:NAME"),
    ] = None,
    concurrency: Annotated[
        str | None,
        option(
            "Load", "Clients that each send when their last answer ends. Several sweep.", metavar="N[,N…]"
        ),
    ] = None,
    rate: Annotated[
        str | None, option("Load", "Requests a second, at random times. Several sweep.", metavar="R[,R…]")
    ] = None,
    model: Annotated[str | None, option("Server", "Default: the one that it lists.", metavar="NAME")] = None,
    api_key_env: Annotated[
        str, option("Server", "The variable that holds the API key.", metavar="VARIABLE")
    ] = KEY_VARIABLE,
    timeout: Annotated[float, option("Server", "Seconds after which a request counts as failed.")] = 120.0,
    window: ReplayOptions,
    files: FileOptions,
) -> None:
    """Send a load to an OpenAI-style server, and record it for diagnose, compare and capacity.

    Example: taillens bench http://staging:8000 --concurrency 1,4,16,64 --out runs/sweep

    Example: taillens bench http://staging:8000 --replay run:prod --since 30m --until 20m --out runs/staging
    """
    import asyncio
    import os

    from taillens.bench.discovery import discover
    from taillens.bench.endpoint import Endpoint
    from taillens.bench.folder import check_unused

    if sum(choice is not None for choice in (asked.scenario, asked.workload, replay)) > 1:
        raise InputError("Give only one of --scenario, --workload and --replay.")
    if (concurrency is not None) + (rate is not None) + (asked.speed != 1) > 1:
        raise InputError("Give only one of --concurrency, --rate and --speed.")
    clients, rates = _numbers("concurrency", concurrency), _numbers("rate", rate)
    if not all(each.is_integer() and each <= _MOST_CLIENTS for each in clients):
        raise InputError(f"--concurrency takes whole numbers of clients, up to {_MOST_CLIENTS:,}.")
    given = [each.name for group in (window, files) for each in fields(group) if getattr(group, each.name)]
    if given and not replay:
        raise InputError(f"--{given[0].replace('_', '-')} applies only to --replay: leave it out.")
    loads.check_positive(timeout=timeout)
    if api_key_env != KEY_VARIABLE and not os.environ.get(api_key_env):
        # Not repeated, since it may be the key itself.
        raise InputError("The variable that --api-key-env names is not set: give its name, not the key.")
    endpoint = Endpoint(url, api_key_env)
    check_unused(out)

    if replay:
        load, doubts = _replay(replay, window, files, asked)
    else:
        load = loads.plan(asked)
        doubts = _unapplied(load)
    levels = _levels(load, asked, clients, rates)
    stated = {"max_concurrency": clients, "request_rate": rates}  # as `vllm bench serve` names them
    load.conditions.update({key: "/".join(f"{n:g}" for n in each) for key, each in stated.items() if each})
    print_warnings(doubts)
    server = asyncio.run(discover(endpoint, model, timeout))
    run = _record(server, load, levels, doubts, out, timeout)
    _report(run, levels, out)


def _numbers(flag: str, text: str | None) -> list[float]:
    try:
        numbers = [] if text is None else [float(each) for each in text.split(",")]
    except ValueError:
        raise InputError(f"--{flag} {text!r} is not a number, or a list like 1,4,16.") from None
    for number in numbers:
        loads.check_positive(**{flag: number})
    if len(set(numbers)) < len(numbers):
        raise InputError(f"--{flag} {text} has a level twice: give each once.")
    return numbers


def _levels(
    load: loads.Load, asked: loads.LoadOptions, clients: list[float], rates: list[float]
) -> list["Level"]:
    from taillens.bench.levels import Level

    duration_s = asked.duration or (loads.DURATION_S if "scenario" in load.conditions else None)
    loads.check_count(sum(rates) * (duration_s or 0))
    loads.check_length(len(load.planned) / min(rates) if rates and not duration_s else 0)
    level = Level(load.planned, duration_s=duration_s, in_sweep=len(clients + rates) > 1, seed=asked.seed)
    closed = [replace(level, clients=int(each)) for each in clients]
    return closed or [replace(level, rate=each) for each in rates] or [level]


def _replay(
    paths: list[str], window: ReplayOptions, files: FileOptions, asked: loads.LoadOptions
) -> tuple[loads.Load, list[str]]:
    from taillens.bench.replay import plan_replay
    from taillens.query.loading import load

    with reading_progress() as progress:
        trace = load(*paths, **vars(window), options=files.parsed(), progress=progress)
    found = plan_replay(trace)
    whole = loads.Load(found.planned, {"replay": f"{len(found.planned):,} requests"})
    return loads.paced(whole, asked), found.doubts


def _unapplied(load: loads.Load) -> list[str]:
    from taillens_probe.engine.settings import Settings

    if load.settings in (None, Settings()):
        return []
    return ["Only this scenario's load is sent: its fault is a setting of the lab's engine."]


def _record(
    server: "Server", load: loads.Load, levels: list["Level"], earlier: list[str], out: Path, timeout_s: float
) -> "Run":
    from contextlib import closing

    from taillens.bench.driver import Driver, doubts
    from taillens.bench.folder import Folder
    from taillens.bench.replay import warm_up
    from taillens_collectors.formats.bench import VERSION, Footer, Header

    endpoint, api = server.endpoint, server.api
    key = f", with the key in {endpoint.key_variable}" if endpoint.has_key else ""
    typer.echo(for_terminal(f"Using {api.model or 'the model'} at {endpoint.name}{api.path}{key}."), err=True)
    told = f"Each request has {timeout_s:g} s to finish. Ctrl+C stops, and keeps what there is."
    if stepped := bool(levels[0].labels):
        length = f"{seconds:g} s" if (seconds := levels[0].duration_s) else f"{len(load.planned):,} requests"
        told = f"Sending {length} at {', then '.join(each.name for each in levels)}. {told}"
    with closing(Folder(out)) as folder:
        folder.add(
            Header(VERSION, endpoint.name, api.model, server.engine, load.conditions | server.conditions)
        )
        with loads.progress(() if stepped else load.planned, told) as advance:
            run = Driver(server, folder, timeout_s, advance).drive(levels, warm_up(load.planned))
        found = list(doubts(run, server))
        folder.add(Footer([*earlier, *found]))
    print_warnings(found)
    return run


def _report(run: "Run", levels: list["Level"], out: Path) -> None:
    from taillens_data.tables import Outcome

    failures = Counter(line.reason for line in run.lines if line.outcome is not Outcome.COMPLETED)
    completed = len(run.lines) - failures.total()
    for level in levels:
        own = [each for each in run.answers if level.labels.items() <= set(each.planned.attributes)]
        if any(each.end_ns for each in own):
            loads.print_latencies(own, level.name)
    for reason, times in failures.most_common():
        message = run.messages[reason]
        typer.echo(
            for_terminal(f"Not completed: {times:,} × {reason}" + (f" ({message})." if message else "."))
        )
    typer.echo(f"Scraped /metrics {run.scrapes:,} times." if run.scrapes else "Found no engine's /metrics.")
    if completed:
        typer.echo(f"Next: taillens {'capacity' if len(levels) > 1 else 'diagnose'} {shlex.quote(str(out))}")
    if run.interrupted:
        raise typer.Exit(INTERRUPTED)
    if not completed:
        raise NoDataError(f"No request completed. The failures are in {out}.")
