"""The alerts' settings that were made in the browser. The server's own settings take precedence.

They are a private file beside the store. A receiver's URL is a secret, so it is in no table and no backup.
"""

from pathlib import Path

import msgspec
from msgspec import structs

from taillens.base.alert_settings import Receiver, RuleSettings
from taillens.base.config import Config
from taillens.base.sections import Section
from taillens_data import permissions
from taillens_data.errors import InputError
from taillens_diagnosis.alerts.rules import SELF_CHECKS, Kind

FILE_NAME = "alerts.json"


class Saved(Section, frozen=True):
    slo: str | None = None
    off: tuple[Kind, ...] = ()  # default rules
    receivers: tuple[Receiver, ...] = ()

    def under(self, config: Config) -> Config:
        """The settings in force."""
        alerts, taken = config.alerts, {each.label for each in config.alerts.receivers}
        rules = [RuleSettings(kind.value, enabled=False) for kind in switchable(config) if kind in self.off]
        receivers = [each for each in self.receivers if each.label not in taken]
        alerts = structs.replace(
            alerts, rules=(*alerts.rules, *rules), receivers=(*alerts.receivers, *receivers)
        )
        return structs.replace(config, slo=config.slo or self.slo, alerts=alerts)

    def with_receiver(self, config: Config, kind: str, name: str, url: str, min_severity: str) -> "Saved":
        """It cannot name an environment variable, or a visitor could have the server send its secrets."""
        given = {"kind": kind, "name": name or None, "url": url, "min_severity": min_severity}
        try:
            receiver = msgspec.convert(given, Receiver)
        except msgspec.ValidationError as error:
            raise InputError(
                "A receiver's name starts with a letter, and has up to 60 letters, digits, - and _."
            ) from error
        receiver.address()
        if receiver.label in {each.label for each in self.under(config).alerts.receivers}:
            raise InputError(f"There is a receiver named {receiver.label!r}; give this one another name.")
        return structs.replace(self, receivers=(*self.receivers, receiver))

    def without_receiver(self, name: str) -> "Saved":
        return structs.replace(self, receivers=tuple(each for each in self.receivers if each.label != name))


def switchable(config: Config) -> list[Kind]:
    """The default rules that the server's own settings leave alone."""
    named = {rule.name for rule in config.alerts.rules}
    return [kind for kind in (Kind if config.alerts.defaults else SELF_CHECKS) if kind not in named]


def read(folder: Path) -> Saved:
    try:
        return msgspec.json.decode((folder / FILE_NAME).read_bytes(), type=Saved)
    except FileNotFoundError:
        return Saved()
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(
            f"{folder / FILE_NAME} cannot be read ({error}); mend it, or delete it and set up alerts again."
        ) from error


def write(folder: Path, saved: Saved) -> None:
    try:
        permissions.replace_file(folder / FILE_NAME, msgspec.json.encode(saved), durable=True)
    except OSError as error:
        raise InputError(
            f"The settings cannot be saved ({error.strerror}), so nothing changed; check the free disk space."
        ) from error
