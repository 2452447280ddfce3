"""The alerts' part of a running server."""

from prometheus_client import Gauge

from taillens.alerts.evaluator import Evaluator
from taillens.alerts.service import AlertService
from taillens.base.config import Config
from taillens.base.times import SECOND
from taillens.server.monitoring import Monitor
from taillens.server.tasks import Task
from taillens_data.store import Store
from taillens_diagnosis.alerts.states import State

_DELIVER_S = 1.0


def check_alerts(config: Config) -> None:
    """All that can be checked without the store."""
    config.alerts.resolve(config.slo)
    for receiver in (
        config.alerts.receivers if config.alerts.enabled and config.fleet.evaluates_alerts else ()
    ):
        receiver.address()
        receiver.token()


def start_alerts(store: Store, config: Config, url: str, monitor: Monitor) -> tuple[AlertService, list[Task]]:
    if not config.alerts.enabled:
        return AlertService(store, why_none="Alerts are turned off (alerts.enabled)."), []
    evaluator = Evaluator(store, config, config.server.public_url or url, own_problems=monitor.own_problems)
    interval_s = config.alerts.interval_s
    tasks = [Task("Evaluating the alert rules", interval_s, evaluator.evaluate)]
    tasks += [
        Task(f"Delivering to {notifier.receiver.label}", min(_DELIVER_S, interval_s), notifier.deliver)
        for notifier in evaluator.notifiers
    ]
    if not config.fleet.evaluates_alerts:  # it still tells of its own disk, archive and Prometheus
        why_none = "Another collector of this fleet evaluates the alerts (fleet.alerts)."
        return AlertService(store, why_none=why_none), tasks

    def waiting() -> int:
        return sum(len(notifier.waiting) for notifier in evaluator.notifiers)

    def firing() -> int:
        return sum(
            record.alert.state is State.FIRING for record in list(evaluator.incidents.records.values())
        )

    gauges = {
        "alerts_firing": ("Alerts that are firing.", firing),
        "alerts_outbox": ("Notices that wait for a receiver.", waiting),
        "alerts_evaluated_timestamp_seconds": (
            "The rules' latest pass.",
            lambda: (evaluator.evaluated_ns or 0) / SECOND,
        ),
    }
    for name, (meaning, read) in gauges.items():
        Gauge(f"taillens_server_{name}", meaning, registry=monitor.registry).set_function(read)
    return AlertService(store, evaluator), tasks
