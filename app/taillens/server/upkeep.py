"""Keeps the store within its bounds."""

from taillens.server.services import Services
from taillens.server.tasks import Task


def upkeep_tasks(services: Services) -> list[Task]:
    return []
