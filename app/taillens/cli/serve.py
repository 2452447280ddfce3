"""`taillens serve` and `taillens demo`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from taillens.base.config import load_config
from taillens.cli.options import HEADER_HELP, LABEL_HELP, SELECTOR_HELP, Cluster, DataDir
from taillens.server.compiling import compiling_replay


@dataclass(frozen=True)
class ServerOptions:
    """The names are the keys of the configuration's [server] section."""

    host: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Default: 127.0.0.1.")] = None
    port: Annotated[int | None, typer.Option(help="The dashboard. Default: 8501.")] = None
    otlp_http_port: Annotated[int | None, typer.Option(help="OTLP over HTTP. Default: 4318.")] = None
    otlp_grpc_port: Annotated[int | None, typer.Option(help="OTLP over gRPC. Default: 4317.")] = None
    token_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Require this file's token. Default: TAILLENS_TOKEN.")
    ] = None
    allow_unauthenticated: Annotated[
        bool | None, typer.Option("--allow-unauthenticated", help="Listen beyond loopback without a token.")
    ] = None


@dataclass(frozen=True)
class LiveOptions:
    """The names are the keys of the configuration's [sources] section."""

    run: Annotated[str | None, typer.Option(metavar="NAME", help="The run for live data. Default: live.")] = (
        None
    )
    scrape: Annotated[
        list[str] | None,
        typer.Option(metavar="[REPLICA=]URL", help="Poll an engine's /metrics, DCGM or a probe. Repeats."),
    ] = None
    prometheus: Annotated[
        str | None, typer.Option(metavar="URL", help="Follow the engines' metrics in this Prometheus.")
    ] = None
    selector: Annotated[str | None, typer.Option(metavar="LABELS", help=SELECTOR_HELP)] = None
    prometheus_headers: Annotated[
        list[str] | None, typer.Option("--prometheus-header", metavar="HEADER", help=HEADER_HELP)
    ] = None
    gpu: Annotated[bool | None, typer.Option("--gpu", help="Sample this machine's GPUs through NVML.")] = None
    replica_from: Annotated[
        str | None, typer.Option(metavar="ATTRIBUTE", help="The attribute that tells replicas apart.")
    ] = None
    labels: Annotated[list[str] | None, typer.Option("--label", metavar="KEY", help=LABEL_HELP)] = None


def serve(
    *,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="All settings, in TOML. A flag wins over the file.")
    ] = None,
    data_dir: DataDir = None,
    slo: Annotated[
        str | None, typer.Option(metavar="BOUNDS", help="For goodput: ttft=200ms,tpot=50ms.")
    ] = None,
    cluster: Cluster = None,
    server: ServerOptions,
    sources: LiveOptions,
) -> None:
    """Run the dashboard, the OTLP receiver and the store.

    Example: taillens serve --scrape http://127.0.0.1:8000/metrics --slo ttft=200ms,tpot=50ms
    """
    flags: dict[str, object] = {"data_dir": data_dir, "slo": slo, "fleet.cluster": cluster}
    flags |= _section("server", server) | _section("sources", sources)
    settings = load_config(config, flags)

    from taillens.serve import run_server

    with compiling_replay(after_s=5):  # after a restart, the engines' backlog of spans comes first
        run_server(settings)


def demo(
    *,
    browser: Annotated[bool, typer.Option(help="Open the dashboard in a browser.")] = True,
    data_dir: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Keep the store here. Default: a temporary folder.")
    ] = None,
    server: ServerOptions,
) -> None:
    """Open the dashboard on real vLLM recordings. A default port that is taken gives way to a free one."""
    with compiling_replay() as compiler:  # beside the imports and the loading, which take about as long
        from taillens.demo import run_demo

        run_demo(data_dir, _section("server", server), browser, compiler.wait)


def _section(name: str, options: object) -> dict[str, object]:
    return {f"{name}.{key}": value for key, value in vars(options).items()}
