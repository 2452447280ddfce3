"""What a running server lends to its pages and tasks."""

from dataclasses import dataclass

from taillens.alerts.desk import Desk
from taillens.config import Config
from taillens.server.monitoring import Monitor
from taillens_data.store import Store


@dataclass(frozen=True)
class Urls:
    """As reached from the server's own machine."""

    dashboard: str
    otlp_http: str
    otlp_grpc: str


@dataclass(frozen=True)
class Services:
    config: Config
    store: Store
    monitor: Monitor
    urls: Urls
    needs_token: bool
    desk: Desk | None = None

    @property
    def alerts(self) -> Desk:
        return self.desk or Desk(self.store)
