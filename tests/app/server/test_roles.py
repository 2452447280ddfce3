"""Every route and every action of the pages, with each role and with none, on a real server."""

import functools
import hmac
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import grpc
import httpx
import msgspec
import pytest
from starlette.routing import Mount, WebSocketRoute
from streamlit.web.server.starlette.starlette_app import create_streamlit_routes

from taillens.alerts import settings
from taillens.alerts.service import open_alerts
from taillens.base.config import ROLE_HEADER
from taillens.dashboard.app import UNEXPECTED
from taillens.dashboard.context import READ_ONLY
from taillens.query.access import open_store
from taillens.query.prometheus import Prometheus
from taillens.serve import http_routes
from taillens.server.following import CONNECTION_FILE
from taillens_collectors.receivers.exports import Telemetry
from tests.app.alerts.receivers import listening
from tests.app.alerts.test_alertmanager import spans
from tests.app.browser import chromium, drawn, page_of
from tests.app.dashboard.pages import EVERY_PAGE, Site
from tests.app.server.test_serve import opens_websocket
from tests.app.servers import PROTOBUF, TRACE_SERVICE, Server, wait_for
from tests.app.spans import export
from tests.app.websocket_page import Page
from tests.data.rows import request, rows

pytestmark = pytest.mark.slow

TOKENS = {role: f"the-{role}-token-of-these-tests" for role in ("full", "read", "send")}
ROLES = [*TOKENS, None]
SETTINGS = """
server = {{read_token_file = "read", send_token_file = "send"}}
[alerts]
interval_s = 0.2
defaults = false
rules = [{{name = "regression", for_s = 0, by = ["replica"]}}]
receivers = [{{kind = "webhook", url = "{url}"}}]
"""

# What docs/server.md promises. Any route of the app that is not here must need full access.
ANYONE = {"GET /livez"}
ALLOWED = {
    None: ANYONE,
    "send": ANYONE | {"POST /v1/traces", "POST /v1/metrics", "POST /markers"},
    "read": ANYONE
    | {
        f"GET /{path}"
        for path in ("", *EVERY_PAGE, "healthz", "metrics", "favicon.png", "static/x", "media/x")
    }
    | {f"GET /api/v1/{name}" for name in ("diagnose", "compare", "whatif", "runs")}
    | {"GET /_stcore/health", "GET /_stcore/host-config", "WEBSOCKET /_stcore/stream"},
}

# The page, its run, and the steps: a button's label, or a method of `Page` with its arguments.
ACTIONS = {
    "import": ("data", "kept", [("upload", "log.csv", b"request_id,e2e_ms\na,20\n"), "Import"]),
    "mark": ("data", "kept", ["Mark a deploy", ("type", "Label", "v3"), "Mark it"]),
    "unmark": ("data", "kept", ["markers", "Remove it"]),
    "pin": ("data", "kept", ["Pin", "Pin it"]),
    "unpin": ("data", "pinned", ["Unpin", "Unpin it"]),
    "pin an interval": ("data", "live", ["Pin", ("type", "Name of the baseline", "copy"), "Pin it"]),
    "rename": ("data", "renamed", ["Rename", ("type", "New name", "other"), "Rename it"]),
    "delete": ("data", "deleted", ["Delete", "Delete it"]),
    "send a trial": ("alerts", "live", ["Send a trial notification"]),
    "set the SLO": ("alerts", "live", [("type", "SLO to alert on", "e2e=1000s"), "Save"]),
    "end a silence": ("alerts", "live", ["End"]),
    "silence an incident": ("alerts", "live", ["Silence for 1 h"]),
    "add a silence": ("alerts", "live", ["Add silence"]),
    "accept": ("alerts", "live", ["Accept as normal"]),
}


@pytest.fixture(scope="module")
def inbox():
    with listening() as opened:
        yield opened


@pytest.fixture(scope="module")
def server(tmp_path_factory, inbox):
    """With something for each action to change."""
    folder = tmp_path_factory.mktemp("roles")
    (folder / "taillens.toml").write_text(SETTINGS.format(url=inbox.url))
    for role in ("read", "send"):
        (folder / role).write_text(TOKENS[role])
    with Server(folder / "data", "--config", folder / "taillens.toml", token=TOKENS["full"]) as running:
        start_ns = time.time_ns() - 720 * 10**9
        running.post(spans(start_ns, 0, 480, times_slower=1))
        running.post(spans(start_ns, 480, 570, times_slower=3))
        with open_store(running.data_dir, write=True) as store:
            for run in ("kept", "pinned", "renamed", "deleted"):
                store.import_rows(rows(map(request, range(30))), run, run)
            store.pin_run("pinned", True)
            store.mark("kept", "v2", None)
        with open_alerts(running.data_dir, write=True) as alerts:
            alerts.silence({"replica": "another"}, 3600, "")
        wait_for(lambda: inbox.bodies)
        yield running
    assert "Traceback" not in running.log()


@pytest.fixture(scope="module")
def client():
    with httpx.Client(trust_env=False, timeout=60) as opened:
        yield opened


def bearer(role):
    """It also claims full access, in the header by which the server tells its pages the role."""
    return {ROLE_HEADER: "full"} | ({"authorization": f"Bearer {TOKENS[role]}"} if role else {})


@functools.cache
def sign_in(server, role):
    return httpx.post(f"{server.url}/login", data={"token": TOKENS.get(role, "")}, trust_env=False)


def cookie(server, role):
    return {
        ROLE_HEADER: "full",
        "cookie": sign_in(server, role).headers.get("set-cookie", "").split(";")[0] or "a=b",
    }


def listed(routes):
    for route in routes:
        if isinstance(route, Mount):  # Streamlit's files, and its page for any other path
            yield from (f"GET /{path}" for path in ("", *EVERY_PAGE, "favicon.png", "static/x", "unlisted"))
            yield "POST /"
        else:
            methods = ["WEBSOCKET"] if isinstance(route, WebSocketRoute) else route.methods
            yield from (f"{method} {re.sub('{.*?}', 'x', route.path)}" for method in methods)


def is_let_in(client, server, base, route, headers):
    method, path = route.split()
    if method == "WEBSOCKET":
        assert path == "/_stcore/stream"
        return opens_websocket(server, headers)
    client.cookies.clear()
    # With no body and a wrong parameter, a route that lets it in has nothing to do.
    answer = client.request(method, f"{base}{path}?nothing=1", headers=headers)
    # Streamlit's own 403s, as of an upload without its XSRF token, come from behind the check.
    return answer.status_code not in (401, 403) or "www-authenticate" not in answer.headers


@pytest.mark.parametrize("role", ROLES)
def test_every_route_of_the_app_lets_in_only_its_roles(server, client, store, role):
    shared, own = http_routes(Site(store).services, Mock())
    on_the_dashboard = [*shared, *own, *create_streamlit_routes(Mock())]
    assert set().union(*ALLOWED.values()) < set(listed(on_the_dashboard))
    otlp = server.traces_url.removesuffix("/v1/traces")
    by_cookie = None if role == "send" else role  # that token gets no cookie
    for base, routes in ((server.url, on_the_dashboard), (otlp, shared)):
        every = set(listed(routes))
        for headers, has in ((bearer(role), role), (cookie(server, role), by_cookie)):
            let_in = {route for route in every if is_let_in(client, server, base, route, headers)}
            assert let_in == {
                route for route in every if has == "full" or route.replace("HEAD", "GET") in ALLOWED[has]
            }


@pytest.mark.parametrize("telemetry", list(Telemetry))
def test_only_senders_can_export_over_grpc(server, telemetry):
    name = {"traces": "trace"}.get(telemetry, telemetry)
    method = f"/opentelemetry.proto.collector.{name}.v1.{name.title()}Service/Export"

    def code(role):
        with server.channel() as channel:
            return channel.unary_unary(method).future(b"", metadata=list(bearer(role).items())).code()

    ok, refused = grpc.StatusCode.OK, grpc.StatusCode.UNAUTHENTICATED
    assert {role: code(role) for role in ROLES} == {"full": ok, "send": ok, "read": refused, None: refused}


def test_a_sender_stores_spans_and_marks_the_live_run_but_no_other(server, client):
    def mark(role, **parameters):
        return client.post(f"{server.url}/markers", params=parameters, content="v1", headers=bearer(role))

    before = server.metric("taillens_server_accepted_spans_total")
    for role in ("send", "read"):
        answer = client.post(
            server.traces_url, content=export([10**6], "other"), headers=PROTOBUF | bearer(role)
        )
    assert b"This token can only read" in answer.content
    assert server.metric("taillens_server_accepted_spans_total") == before + 1
    assert [mark("send").json()["run"], mark("send", run="live").json()["run"]] == ["live", "live"]
    for run in ("pinned", "missing"):
        assert ((answer := mark("send", run=run)).status_code, "kept" in answer.text) == (403, False)
    assert mark("full", run="pinned").status_code == 200


def test_signing_in(server, client):
    statuses = {role: sign_in(server, role).status_code for role in ROLES}
    assert statuses == {"full": 303, "read": 303, "send": 403, None: 401}
    assert 'name="token"' in client.get(f"{server.url}/login", headers=cookie(server, "read")).text
    released = hmac.new(TOKENS["full"].encode(), b"dashboard session", "sha256").hexdigest()
    assert cookie(server, "full")["cookie"] == f"taillens_session={released}"


def test_signing_out(server, client):
    answer = client.post(f"{server.url}/logout", headers=cookie(server, "read"))
    assert (answer.headers["location"], "Max-Age=0" in answer.headers["set-cookie"]) == ("/login", True)


def test_the_data_page_says_what_was_refused_and_does_not_blame_the_token_for_a_path(server, client):
    def said():
        with Page(server, cookie(server, "read"), "data", "") as page:
            return page.text().replace("\\", "").replace("\u2060", "")

    body, otlp = export([10**6], "other"), server.traces_url.removesuffix("/v1/traces")
    for path in ("/", "/v1/trace", "/v1/traces/v1/traces"):
        answer = client.post(otlp + path, content=body, headers=PROTOBUF | bearer("send"))
        assert (answer.status_code, "send spans to /v1/traces" in answer.text) == (404, True)
    assert "Nothing takes exports at that path" in said()
    client.post(server.traces_url, content=body, headers=PROTOBUF)
    assert "This server needs its token" in said()
    with grpc.insecure_channel(otlp.partition("//")[2], [("grpc.enable_http_proxy", 0)]) as channel:
        assert channel.unary_unary(TRACE_SERVICE).future(body).exception()
    wait_for(lambda: "gRPC came to an HTTP port" in said(), 30)


def test_the_probe_answers_a_kubelet_and_says_nothing(server, client):
    for host in ("10.1.2.3:4318", "[fd00::3]:4318"):  # only the header: the request goes to loopback
        answer = client.get(server.traces_url.replace("/v1/traces", "/livez"), headers={"host": host})
        assert (answer.status_code, answer.text, "server" in answer.headers) == (200, "ok\n", False)


def state(server, inbox):
    """All that a page can change, once the alerts have been evaluated on it."""
    with open_store(server.data_dir) as store, open_alerts(server.data_dir) as alerts:
        now_ns = time.time_ns()
        wait_for(lambda: alerts.status().evaluated_ns > now_ns)
        runs = {
            run.name: (run.pinned, run.requests, run.stated, store.markers(run.name)) for run in store.runs()
        }
        status = alerts.status()
    saved = settings.read(server.data_dir)
    return runs, status.silences, [each.state for each in status.alerts], len(inbox.bodies), saved


def follow(page, steps):
    for step in steps:
        method, *arguments = ("click", step) if isinstance(step, str) else step
        getattr(page, method)(*arguments)


def test_no_button_of_any_page_changes_anything_for_a_reader(server, inbox):
    before, reader, clicked = state(server, inbox), cookie(server, "read"), set()
    for name in EVERY_PAGE:
        with Page(server, reader, name, "run=kept") as page:
            shown = page.buttons()
            assert ("Read only" in page.text(), UNEXPECTED in page.text()) == (True, False)
        for label in shown:
            with Page(server, reader, name, "run=kept") as page:
                page.click(label)
                for opened in page.buttons().keys() - shown.keys() - {"Cancel"}:
                    if opened in page.buttons():
                        page.click(opened)
                clicked |= {label, *page.buttons()}
    assert {"Delete", "Remove it", "Add silence", "Accept as normal"} < clicked
    assert state(server, inbox) == before


def test_a_reader_s_browser_shows_pages_and_downloads_with_nothing_refused(server):
    with chromium() as browser, page_of(browser, server) as page:
        page.goto("/data?run=kept")
        refused = []
        page.on("response", lambda answer: answer.status in (401, 403) and refused.append(answer.url))
        page.get_by_label("token").fill(TOKENS["read"])
        page.get_by_role("button", name="Sign in").click()
        drawn(page, READ_ONLY)
        with page.expect_download() as download:
            page.locator(".st-key-download-runs-csv").get_by_role("button").click()
        assert "kept" in download.value.path().read_text(encoding="utf-8")
        assert [url for url in refused if not url.endswith("favicon.ico")] == []


@pytest.mark.parametrize("action", ACTIONS)
def test_an_action_needs_full_access_even_if_it_was_begun_with_it(server, inbox, action):
    name, run, (*first, last) = ACTIONS[action]
    before = state(server, inbox)
    with Page(server, cookie(server, "full"), name, f"run={run}") as page:
        follow(page, first)
        assert not any(opens_websocket(server, bearer(role)) for role in ("send", None))
        page.connect(cookie(server, "read"))
        page.click(last)
        assert (
            READ_ONLY in page.text() or name == "alerts"
        )  # there, Streamlit drops a disabled button's click
    assert state(server, inbox) == before
    with Page(server, cookie(server, "full"), name, f"run={run}") as page:
        follow(page, [*first, last])
    assert state(server, inbox) != before


def test_only_full_access_makes_the_server_ask_a_prometheus_or_leave_one(server):
    asked, connection = [], server.data_dir / CONNECTION_FILE

    class NotPrometheus(BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append(self.path)
            self.send_error(404)

        do_GET = do_POST

    with ThreadingHTTPServer(("127.0.0.1", 0), NotPrometheus) as target:
        threading.Thread(target=target.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{target.server_port}"
        for role in ("read", "full"):
            with Page(server, cookie(server, role), "data") as page:
                follow(page, [("type", "Prometheus URL", url), "Connect"])
            assert bool(asked) == (role == "full")
        connection.write_bytes(msgspec.json.encode(Prometheus.of(url, "")))
        for role in ("read", "full"):
            with Page(server, cookie(server, role), "data") as page:
                page.click("Disconnect")
            assert connection.exists() == (role == "read")
        target.shutdown()
