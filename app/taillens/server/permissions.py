"""The routes that need less than full access. Any other needs it, so a new route starts closed."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from taillens.base.config import Role

PROBE_PATH = "/livez"

_ANYONE = (f"GET {PROBE_PATH}",)
_SEND = ("POST /v1/traces", "POST /v1/metrics", "POST /markers")
# Not the RPC routes, even those that only read: they show the store's files and its cache.
_READ = (
    "GET /healthz",
    "GET /metrics",
    "GET /api/v1/diagnose",
    "GET /api/v1/compare",
    "GET /api/v1/whatif",
    "GET /api/v1/runs",
    # What a browser needs to show Streamlit's pages and download from them, but not to upload.
    "GET /",
    "GET /favicon.png",
    "GET /manifest.json",
    "GET /static/*",
    "GET /media/*",
    "GET /_stcore/health",
    "GET /_stcore/host-config",
    "WEBSOCKET /_stcore/stream",
)
_BELOW_A_PAGE = ("", "/", "/_stcore/health", "/_stcore/host-config")  # the browser looks for those there too


class Permissions:
    def __init__(self, pages: Iterable[str]) -> None:
        read = (*_READ, *(f"GET /{page}{end}" for page in pages for end in _BELOW_A_PAGE))
        self._routes: dict[Role | None, tuple[str, ...]] = {None: (), Role.SEND: _SEND, Role.READ: read}

    def allows(self, role: Role | None, method: str, path: str) -> bool:
        """`role` is None for a request without a valid token."""
        route = f"{'GET' if method == 'HEAD' else method} {path}"
        return role is Role.FULL or any(fnmatchcase(route, each) for each in (*_ANYONE, *self._routes[role]))
