"""Everything that a server does in the background, apart from the passes of its alert rules."""

from contextlib import ExitStack

from taillens.server.diagnosing import BackgroundDiagnosis
from taillens.server.ingest import Ingest
from taillens.server.maintenance import maintenance_tasks
from taillens.server.services import Services
from taillens.server.sources import source_tasks
from taillens.server.tasks import Task
from taillens_diagnosis.alerts.rules import Component


def background_tasks(services: Services, ingest: Ingest, stack: ExitStack) -> list[Task]:
    limit = "The limit on replicas"
    return [
        Task(limit, 5, services.monitor.reporting(limit, ingest.replicas.problem, Component.LIMITS)),
        Task("Expiring pending spans", 30, ingest.expire_pending),
        Task("Checking the store", 5, ingest.check_store),
        *source_tasks(services, ingest, stack),
        *maintenance_tasks(services, stack),
        *_diagnosis_tasks(services),
    ]


def _diagnosis_tasks(services: Services) -> list[Task]:
    """Every collector of a fleet sees all of it, so only one may count its requests."""
    if not services.config.fleet.evaluates_alerts:
        return []
    name = "Diagnosing"
    diagnosis = BackgroundDiagnosis(
        services.store, services.config, services.monitor, services.alerts.evaluator
    )
    return [Task(name, 2, services.monitor.reporting(name, diagnosis.run_if_due), diagnosis.stop)]
