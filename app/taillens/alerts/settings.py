"""The `[alerts]` section of the settings."""

from taillens.sections import Section


class Alerts(Section, frozen=True):
    enabled: bool = True
