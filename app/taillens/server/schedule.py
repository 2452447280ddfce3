"""Everything that a server does in the background."""

from contextlib import ExitStack
from dataclasses import replace

from taillens.alerts.evaluator import Evaluator
from taillens.alerts.notifier import Notifier
from taillens.alerts.service import AlertService
from taillens.base.config import Config
from taillens.base.times import SECOND
from taillens.server.diagnosing import BackgroundDiagnosis
from taillens.server.ingest import Ingest
from taillens.server.maintenance import maintenance_tasks
from taillens.server.monitoring import Monitor
from taillens.server.services import Services
from taillens.server.sources import source_tasks
from taillens.server.tasks import Task, repeating
from taillens_data.store import Store
from taillens_diagnosis.alerts.rules import Component
from taillens_diagnosis.alerts.states import State


def background_tasks(
    services: Services, ingest: Ingest, stack: ExitStack, alerts: Evaluator | None
) -> list[Task]:
    config, monitor = services.config, services.monitor
    tasks = [
        monitor.task("The limit on replicas", 5, ingest.replicas.problem, Component.LIMITS),
        Task("Expiring pending spans", 30, ingest.expire_pending),
        Task("Checking the store", 5, ingest.check_store),
        *source_tasks(services, ingest, stack),
        *maintenance_tasks(services, stack),
    ]
    if alerts:
        interval_s = config.alerts.interval_s
        tasks.append(Task("Evaluating the alert rules", interval_s, alerts.evaluate))
        tasks.append(_delivering(alerts, min(1, interval_s), stack.enter_context(ExitStack())))
    if config.fleet.evaluates_alerts:  # every collector of a fleet sees all of it, so only one may count it
        diagnosis = BackgroundDiagnosis(services.store, config, monitor, alerts)
        tasks.append(replace(monitor.task("Diagnosing", 2, diagnosis.run_if_due), interrupt=diagnosis.stop))
    return tasks


def _delivering(alerts: Evaluator, interval_s: float, stack: ExitStack) -> Task:
    """Keeps a thread for each receiver, as they are added and removed."""
    threads: dict[Notifier, ExitStack] = {}

    def follow() -> None:
        notifiers = set(alerts.notifiers)
        for new in notifiers - threads.keys():
            task = Task(f"Delivering to {new.receiver.label}", interval_s, new.deliver)
            threads[new] = stack.enter_context(ExitStack())
            threads[new].enter_context(repeating([task]))
        for gone in threads.keys() - notifiers:
            threads.pop(gone).close()

    return Task("Following the receivers", interval_s, follow)


def alert_service(store: Store, config: Config, monitor: Monitor, alerts: Evaluator | None) -> AlertService:
    if alerts is None:
        return AlertService(store, why_none="Alerts are turned off (alerts.enabled).")
    if not config.fleet.evaluates_alerts:  # it still tells of its own disk, archive and Prometheus
        return AlertService(
            store, why_none="Another collector of this fleet evaluates the alerts (fleet.alerts)."
        )
    firing = monitor.gauge("alerts_firing", "Alerts that are firing.")
    firing.set_function(
        lambda: sum(r.alert.state is State.FIRING for r in list(alerts.incidents.records.values()))
    )
    outbox = monitor.gauge("alerts_outbox", "Notices that wait for a receiver.")
    outbox.set_function(lambda: sum(len(notifier.waiting) for notifier in alerts.notifiers))
    evaluated = monitor.gauge("alerts_evaluated_timestamp_seconds", "The rules' latest pass.")
    evaluated.set_function(lambda: (alerts.evaluated_ns or 0) / SECOND)
    return AlertService(store, alerts)
