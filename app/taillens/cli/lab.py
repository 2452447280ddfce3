"""`taillens lab`: our own engine under a seeded load."""

import json
import shlex
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

import typer

from taillens.cli import loads
from taillens.cli.loads import option
from taillens.cli.options import with_groups
from taillens_data.errors import InputError, NoDataError

if TYPE_CHECKING:
    from taillens_probe.engine.core import Engine
    from taillens_probe.engine.settings import Settings
    from taillens_probe.engine.weights import Model
    from taillens_probe.lab.driver import Run
    from taillens_probe.lab.load import Planned

RECORDING = "probe.jsonl.gz"
# Below this share of a core, other programs have had a visible part in the figures.
UNDISTURBED = 0.9


@with_groups
def lab(
    asked: loads.LoadOptions,
    listen: Annotated[
        int | None,
        option(
            "Load", "Serve /v1/completions on this loopback port instead.", metavar="PORT", min=0, max=65535
        ),
    ] = None,
    assignments: Annotated[
        list[str] | None,
        option("Engine", "A setting, such as policy=static. Repeats.", "--set", metavar="KEY=VALUE"),
    ] = None,
    model: Annotated[
        str,
        option("Engine", "micro, tiny, 135m, 1b or 8b (random weights), a folder, or a Hugging Face name."),
    ] = "tiny",
    device: Annotated[str, option("Engine", "auto, cpu, cuda or cuda:N.")] = "auto",
    precision: Annotated[str, option("Engine", "auto, float32, bfloat16 or float16.")] = "auto",
    threads: Annotated[int, option("Engine", "CPU threads for torch.", min=1)] = 1,
    out: Annotated[
        Path | None, option("Output", "A folder for `taillens diagnose`.", metavar="FOLDER")
    ] = None,
    send: Annotated[
        str | None,
        option("Output", "Push to `taillens serve`, such as http://localhost:4317.", metavar="URL"),
    ] = None,
    probe_port: Annotated[
        int | None,
        option("Output", "Let `taillens serve --scrape` pull from here.", metavar="PORT", min=1, max=65535),
    ] = None,
) -> None:
    """Run a small, real inference engine under a seeded load, and record every step.

    Example: taillens lab --scenario mixed --set policy=static --out runs/static
    """
    from taillens_probe.engine.settings import Settings, SetupError

    if sum(choice is not None for choice in (asked.scenario, asked.workload, listen)) > 1:
        raise InputError("Give only one of --scenario, --workload and --listen.")
    if asked.length_scale != 1 and asked.workload is None:
        raise InputError("--length-scale applies only to a --workload file: leave it out.")
    if out is not None and (out / RECORDING).exists():
        raise InputError(f"{out} already holds a run: give another --out, or delete that one.")
    if out is None and send is None and probe_port is None:
        raise InputError("Say where the recording should go: --out FOLDER, --send URL or --probe-port PORT.")

    try:
        load = loads.plan(asked) if listen is None else loads.Load([], {})
        settings = (load.settings or Settings()).changed(assignments or [])
        if send is not None:
            _check_receiver(send)
        loaded = _load_model(model, device, precision, threads)
        with _engine(loaded, settings, load.conditions, out, send, probe_port) as engine:
            if listen is not None:
                return _serve(engine, loaded, listen)
            run = _drive(engine, load.planned, asked.seed)
    except SetupError as error:
        raise InputError(str(error)) from None
    if out is not None:
        setup = {
            "model": loaded.name,
            **load.conditions,
            "duration_s": asked.duration or (load.planned[-1].at_s if asked.workload else loads.DURATION_S),
            "settings": settings.conditions(),
        }
        (out / "truth").mkdir(exist_ok=True)
        (out / "truth" / "setup.json").write_text(
            json.dumps(setup | {"core_share": round(run.core_share, 3)}, indent=2)
        )
    _report(run, out, on_cpu=loaded.device.type == "cpu")
    return None


def _check_receiver(url: str) -> None:
    """Otherwise a wrong address would show only after the whole run."""
    try:
        address = urlsplit(url if "://" in url else f"http://{url}")
        port = address.port or (443 if address.scheme == "https" else 80)
        if not address.hostname:
            raise ValueError(url)
        socket.create_connection((address.hostname, port), timeout=10).close()
    except (OSError, ValueError):
        raise InputError(
            f"Nothing answers at {url}: start `taillens serve`, and give --send its OTLP address."
        ) from None


def _load_model(name: str, device: str, precision: str, threads: int) -> "Model":
    if find_spec("torch") is None:
        raise InputError('taillens lab needs torch: run pip install ".[engine]" in the taillens folder.')
    import torch

    from taillens_probe.engine.weights import load_model

    torch.set_num_threads(threads)
    return load_model(name, device, precision)


@contextmanager
def _engine(
    model: "Model",
    settings: "Settings",
    load: dict[str, str],
    out: Path | None,
    send: str | None,
    port: int | None,
) -> Iterator["Engine"]:
    from taillens_probe.engine.core import Engine
    from taillens_probe.engine.runner import ModelRunner, open_probe

    runner = ModelRunner(model, settings)
    try:
        if out is not None:
            out.mkdir(parents=True, exist_ok=True)
        probe = open_probe(model, settings, load, file=out and out / RECORDING, endpoint=send, port=port)
    except OSError as error:
        place, flag = (error.filename, "--out") if error.filename else (f"Port {port}", "--probe-port")
        raise InputError(f"{place} cannot be used ({error.strerror}): give another {flag}.") from None
    with probe:
        yield Engine(runner, settings, probe)
    if probe.dropped:
        check = (
            f"is {send} an OTLP address, and does it need a token in OTEL_EXPORTER_OTLP_HEADERS?"
            if send
            else "is the disk full, or nobody scraping?"
        )
        typer.echo(f"Warning: {probe.dropped:,} requests and steps were not delivered; {check}", err=True)


def _drive(engine: "Engine", planned: list["Planned"], seed: int) -> "Run":
    from taillens_probe.lab.driver import drive

    with loads.progress(planned) as advance:
        return drive(engine, planned, seed, advance)


def _serve(engine: "Engine", model: "Model", port: int) -> None:
    import uvicorn

    from taillens_probe.engine.completions import Codec
    from taillens_probe.engine.server import make_app

    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise InputError(f"Port {port} cannot be used ({error.strerror}): give another --listen.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or tokens would leave in clumps
    app = make_app(engine, model.name, Codec(model.tokenizer_file, model.stop_tokens))
    typer.echo(f"Serving http://127.0.0.1:{listener.getsockname()[1]}/v1/completions. Ctrl+C stops.")
    # uvicorn raises the signal again on its way out, and SIGTERM would then skip the probe's last flush.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5)).run([listener])


def _report(run: "Run", out: Path | None, *, on_cpu: bool) -> None:
    refusals = [answer.refusal for answer in run.answers if answer.refusal]
    if len(refusals) == len(run.answers):
        raise NoDataError(f"The engine refused every request. {refusals[0]} Raise kv_cache_tokens.")
    loads.print_latencies(run.answers)
    if refusals:
        typer.echo(f"Refused: {len(refusals):,}. The first: {refusals[0]}")
    if on_cpu and run.core_share < UNDISTURBED:
        typer.echo(
            f"Warning: the engine had only {run.core_share:.0%} of a core, so other programs slowed it down. "
            "Run it again on a quiet machine before comparing.",
            err=True,
        )
    if out is not None:
        typer.echo(f"Next: taillens diagnose {shlex.quote(str(out))}")
