"""The objects of a running server that its pages and tasks use."""

from dataclasses import dataclass

from taillens.alerts.service import AlertService
from taillens.base.config import Config, Role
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
    roles: frozenset[Role]  # those that have a token
    alert_service: AlertService | None = None

    @property
    def needs_token(self) -> bool:
        return bool(self.roles)

    @property
    def slo(self) -> str | None:
        """The SLO of the settings, or else the one set on the Alerts page."""
        evaluator = self.alerts.evaluator
        return evaluator.slo if evaluator else self.config.slo

    @property
    def alerts(self) -> AlertService:
        return self.alert_service or AlertService(self.store)
