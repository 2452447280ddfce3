"""Starts the server's parts in order, and stops them in reverse."""

import logging
import os
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from taillens.alerts.evaluator import Evaluator
from taillens.base.config import Config, Role, data_folder, read_tokens
from taillens.dashboard.app import PAGES, dashboard_app
from taillens.query.access import while_busy
from taillens.query.rpc import Address
from taillens.server import listeners
from taillens.server.api import api_routes
from taillens.server.auth import AccessPolicy, AuthMiddleware
from taillens.server.ingest import Ingest
from taillens.server.monitoring import Monitor
from taillens.server.permissions import Permissions
from taillens.server.routes import command_routes, probe_route
from taillens.server.schedule import alert_service, background_tasks
from taillens.server.services import Services, Urls
from taillens.server.tasks import Task, repeating
from taillens_collectors.receivers.exports import MIB, Intake
from taillens_collectors.receivers.otlp_grpc import grpc_server
from taillens_collectors.receivers.otlp_http import otlp_routes
from taillens_data.runs import check_name, require_unpinned
from taillens_data.store import Store

_GRACE_S = 5
_ADDRESS_S = 5


def run_server(config: Config, on_ready: Callable[[Services], None] | None = None) -> None:
    """Blocks until SIGINT or SIGTERM. Every setting is checked before anything is served."""
    settings, limits, folder = config.server, config.limits, data_folder(config.data_dir)
    tokens = read_tokens(settings)
    _check(config, tokens.get(Role.FULL))
    _configure_logging()
    os.umask(0o077)  # for the files that DuckDB makes by itself, such as those it spills to
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        page = stack.enter_context(listeners.listen(settings.host, settings.port, "--port"))
        otlp = stack.enter_context(
            listeners.listen(settings.host, settings.otlp_http_port, "--otlp-http-port")
        )
        store = stack.enter_context(while_busy(3)(Store, folder))
        store.live_names.add(config.sources.run)
        for run in store.runs():
            if run.name == config.sources.run:
                require_unpinned(run, "take live spans")
        monitor, policy = Monitor(), AccessPolicy(settings, tokens)
        ingest = Ingest(store, config, monitor)
        intake = Intake(
            ingest.receive,
            on_refused=monitor.refused,
            max_export_bytes=limits.max_export_mib * MIB,
            max_buffered_bytes=limits.max_buffered_mib * MIB,
        )
        grpc = grpc_server(intake, policy.authorize_export)
        ports = (_port(page), _port(otlp), listeners.listen_grpc(grpc, settings))
        urls = Urls(*(listeners.local_url(settings, port) for port in ports))
        url, alerts = settings.public_url or urls.dashboard, None
        if config.alerts.enabled:
            alerts = Evaluator(store, config, url, own_problems=monitor.own_problems)
        service = alert_service(store, config, monitor, alerts)
        services = Services(config, store, monitor, urls, frozenset(tokens), service)
        tasks = background_tasks(services, ingest, stack, alerts)
        permissions = Permissions(path for path, *_ in PAGES)
        app = AuthMiddleware(_by_port(services, intake, _port(otlp)), policy, permissions, monitor.refused)

        certificate = settings.tls_cert and str(Path(settings.tls_cert).resolve())
        leave_address = partial(_leave, Address(urls.dashboard, policy.local_key, certificate), folder)
        stack.callback(Address.forget, folder)
        leave_address()
        stack.enter_context(ingest.running())
        stack.enter_context(repeating([*tasks, Task("Leaving the address", _ADDRESS_S, leave_address)]))
        grpc.start()
        stack.callback(lambda: grpc.stop(_GRACE_S).wait())
        _announce(services)
        if on_ready is not None:
            on_ready(services)
        _http_server(app, config).run([page, otlp])


def _leave(address: Address, folder: Path) -> None:
    """Lets commands find this server. A full disk must not keep it from starting, so this is repeated."""
    with suppress(OSError):
        if Address.find(folder) != address:
            address.save(folder)


def _check(config: Config, token: str | None) -> None:
    listeners.check_exposure(config.server, token)
    listeners.check_certificate(config.server)
    check_name(config.sources.run)
    config.alerts.resolve(config.slo)
    if config.alerts.enabled and config.fleet.evaluates_alerts:
        for receiver in config.alerts.receivers:
            receiver.address()
            receiver.token()


def http_routes(services: Services, intake: Intake) -> tuple[list[Route], list[Route]]:
    """Those of both ports, and the dashboard's own. `server/permissions.py` says who may use them."""
    shared = [*otlp_routes(intake), *services.monitor.routes(), probe_route()]
    return shared, [*command_routes(services), *api_routes(services)]


def _by_port(services: Services, intake: Intake, otlp_port: int) -> ASGIApp:
    """The OTLP port can be opened to engines without opening the dashboard or the store to them."""
    shared, own = http_routes(services, intake)
    receiver, dashboard = Starlette(routes=shared), dashboard_app(services, [*shared, *own])

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        is_otlp = scope["type"] != "lifespan" and scope["server"][1] == otlp_port
        await (receiver if is_otlp else dashboard)(scope, receive, send)

    return dispatch


def _http_server(app: ASGIApp, config: Config) -> uvicorn.Server:
    return uvicorn.Server(
        uvicorn.Config(
            app,
            lifespan="on",
            log_level="warning",
            access_log=False,
            server_header=False,
            timeout_keep_alive=75,  # longer than an SDK's 5 s between exports, which would race the close
            timeout_graceful_shutdown=_GRACE_S,
            ssl_certfile=config.server.tls_cert,
            ssl_keyfile=config.server.tls_key,
        )
    )


def _announce(services: Services) -> None:
    urls = services.urls
    lines = {
        "Dashboard": services.config.server.public_url or urls.dashboard,
        "OTLP gRPC": urls.otlp_grpc,
        "OTLP HTTP": f"{urls.otlp_http}/v1/traces",
        "Store": services.store.path,
    }
    listing = "".join(f"  {name:<10} {value}\n" for name, value in lines.items())
    token = "a token is required" if services.needs_token else "no token is set"
    print(
        f"taillens listens on {services.config.server.host}; {token}. Ctrl+C stops it.\n{listing}", flush=True
    )


def _configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    for name in ("taillens", "taillens_collectors", "taillens_data"):
        logging.getLogger(name).addHandler(handler)


def _port(listener: socket.socket) -> int:
    return int(listener.getsockname()[1])
