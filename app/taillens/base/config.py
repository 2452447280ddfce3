"""The server's settings: one TOML file, a struct per section. A flag wins over the file."""

import logging
import os
import tomllib
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, field
from platformdirs import user_data_path

from taillens.base.alert_settings import Alerts
from taillens.base.sections import Days, Gibibytes, Port, Positive, Seconds, Section
from taillens_collectors.core.encodings import detect_encoding, is_guess
from taillens_data.errors import InputError

# Set on each request that the server lets in, over any that the client sent. Routes and pages read it.
ROLE_HEADER = "x-taillens-role"
MIN_TOKEN_LENGTH = 16

_log = logging.getLogger(__name__)


class Role(StrEnum):
    FULL = "full"
    READ = "read"
    SEND = "send"  # telemetry and deploy markers


class Sources(Section, frozen=True):
    run: str = "live"
    replica_from: str | None = None
    labels: tuple[str, ...] = ()
    scrape: tuple[str, ...] = ()
    scrape_interval_s: Seconds = 1.0
    prometheus: str | None = None
    selector: str | None = None
    prometheus_headers: tuple[str, ...] = ()
    prometheus_interval_s: Seconds = 15.0
    prometheus_backfill_s: Seconds = 900.0
    gpu: bool = False
    gpu_interval_s: Seconds = 0.5


class Server(Section, frozen=True):
    host: str = "127.0.0.1"
    port: Port = 8501
    otlp_http_port: Port = 4318
    otlp_grpc_port: Port = 4317
    token_file: str | None = None
    read_token_file: str | None = None
    send_token_file: str | None = None
    allow_unauthenticated: bool = False
    public_url: Annotated[str, Meta(pattern=r"^https?://[^/\s]+/?$")] | None = None
    allowed_hosts: tuple[str, ...] = ()
    tls_cert: str | None = None
    tls_key: str | None = None


class Limits(Section, frozen=True):
    max_export_mib: Annotated[int, Meta(gt=0, le=1024)] = 64
    max_buffered_mib: Positive = 256
    max_upload_mib: Positive = 1024
    max_api_requests: Positive = 2  # each can hold a large window and use every core
    max_replicas: Positive = 2000
    max_pending_spans: Positive = 2_000_000
    min_free_disk_mib: Annotated[int, Meta(ge=0)] = 128

    def __post_init__(self) -> None:
        if self.max_buffered_mib < 2 * self.max_export_mib:
            raise ValueError("max_buffered_mib must be at least twice max_export_mib")


class Retention(Section, frozen=True):
    requests_days: Days = 30
    samples_days: Days = 7
    steps_days: Days = 2
    max_gib: Gibibytes | None = None


class Archive(Section, frozen=True):
    folder: Annotated[str, Meta(min_length=1)] | None = None  # without one, expired requests are deleted
    days: Days = 365
    max_gib: Gibibytes | None = None


class Fleet(Section, frozen=True):
    flush_s: Seconds | None = None  # set on every collector that shares the archive
    alerts: bool = False
    cluster: str | None = None

    @property
    def evaluates_alerts(self) -> bool:
        return self.flush_s is None or self.alerts

    @property
    def sync_s(self) -> float:
        return min(self.flush_s or 0, 5)

    @property
    def lag_s(self) -> float:
        """How late another collector's rows can come, with a few seconds for the flush itself."""
        return 0 if self.flush_s is None else self.flush_s + 2 * self.sync_s


class Config(Section, frozen=True):
    data_dir: str | None = None
    slo: str | None = None
    server: Server = field(default_factory=Server)
    sources: Sources = field(default_factory=Sources)
    limits: Limits = field(default_factory=Limits)
    alerts: Alerts = field(default_factory=Alerts)
    retention: Retention = field(default_factory=Retention)
    archive: Archive = field(default_factory=Archive)
    fleet: Fleet = field(default_factory=Fleet)

    def __post_init__(self) -> None:
        if self.fleet.flush_s is not None and self.archive.folder is None:
            raise ValueError("fleet.flush_s needs archive.folder, the folder that the collectors share")


_PATH_KEYS = (
    "data_dir",
    "server.token_file",
    "server.read_token_file",
    "server.send_token_file",
    "server.tls_cert",
    "server.tls_key",
    "archive.folder",
)


def load_config(path: Path | None, flags: dict[str, Any] | None = None) -> Config:
    """`flags` has dotted keys, such as `server.port`; None means that the flag was not given."""
    settings = {} if path is None else _read(path)
    for key, value in (flags or {}).items():
        if value is not None:
            section, name = _locate(settings, key)
            section[name] = str(value) if isinstance(value, Path) else value
    return _convert(settings, "An option")


def data_folder(given: str | os.PathLike[str] | None = None) -> Path:
    chosen = given or os.environ.get("TAILLENS_DATA_DIR")
    return Path(chosen).expanduser() if chosen else user_data_path("taillens", appauthor=False)


def read_tokens(server: Server) -> dict[Role, str]:
    """Each from its file, else from its variable. Never a flag, which `ps` would show."""
    tokens: dict[Role, str] = {}
    origins: dict[str, str] = {}
    for role, file, variable in (
        (Role.FULL, server.token_file, "TAILLENS_TOKEN"),
        (Role.READ, server.read_token_file, "TAILLENS_READ_TOKEN"),
        (Role.SEND, server.send_token_file, "TAILLENS_SEND_TOKEN"),
    ):
        text, origin = os.environ.get(variable) if file is None else _read_text(Path(file)), file or variable
        if text is None:
            continue
        token = _checked_token(text, origin)
        if role is not Role.FULL and not tokens:
            raise InputError(
                f"The token in {origin} limits nothing while full access needs no token; "
                "set TAILLENS_TOKEN or --token-file too."
            )
        if token in origins:
            raise InputError(f"{origins[token]} and {origin} hold the same token; give each role its own.")
        tokens[role], origins[token] = token, origin
    return tokens


def _checked_token(token: str, origin: str) -> str:
    token = token.strip()
    if len(token) < MIN_TOKEN_LENGTH or not all("!" <= character <= "~" for character in token):
        raise InputError(
            f"The token in {origin} must be {MIN_TOKEN_LENGTH} or more ASCII characters without spaces; "
            "make one with `openssl rand -hex 24`."
        )
    return token


def _read(path: Path) -> dict[str, Any]:
    try:
        settings = tomllib.loads(_read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    _convert(settings, str(path))
    for key in _PATH_KEYS:  # relative to the file, wherever the server is started
        section, name = _locate(settings, key)
        if name in section:
            section[name] = str(path.parent.absolute() / Path(section[name]).expanduser())
    return settings


def _read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
        encoding = detect_encoding(raw)
        if is_guess(encoding):
            _log.warning("%s is not Unicode, and was read as %s; save it as UTF-8.", path, encoding)
        return raw.decode(encoding)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}); check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not text at byte {error.start}; save it as UTF-8.") from error


def _convert(settings: dict[str, Any], origin: str) -> Config:
    try:
        return msgspec.convert(settings, Config)
    except msgspec.ValidationError as error:
        problem = (
            str(error).replace(" - at `$.", " at `").replace("Object contains unknown field", "unknown key")
        )
        raise InputError(f"{origin} cannot be used: {problem}; docs/server.md lists the settings.") from error


def _locate(settings: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    section, _, name = key.rpartition(".")
    return (settings.setdefault(section, {}) if section else settings), name
