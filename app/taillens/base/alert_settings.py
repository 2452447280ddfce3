"""The `[alerts]` section of the settings."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from enum import StrEnum
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from msgspec import Meta, structs

from taillens.base.sections import Seconds, Section
from taillens_data.errors import InputError
from taillens_diagnosis.alerts.rules import DEFAULTS, DIAGNOSING, GAUGES, SELF_CHECKS, Kind, Rule, Severity
from taillens_diagnosis.core.slo import Metric, Slo, parse_slo

Name = Annotated[str, Meta(pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,59}\Z")]
Label = Literal["model", "replica", "class", "length"]
Span = Annotated[float, Meta(ge=20, le=21600)]
Hold = Annotated[float, Meta(ge=0, le=86400)]

_OF_ENGINES = set(Kind) - set(SELF_CHECKS)
_OF_REQUESTS = _OF_ENGINES - {*GAUGES, Kind.CLOCK_SKEW, Kind.SCRAPED_FAULT}
_ONLY_FOR = {
    "above": _OF_ENGINES - {Kind.SILENT, Kind.STALLS, Kind.CLOCK_SKEW},
    "match": _OF_ENGINES,
    "window_s": _OF_ENGINES,
    "by": _OF_ENGINES - {*DIAGNOSING, Kind.CLOCK_SKEW, Kind.SCRAPED_FAULT},
    "where": _OF_REQUESTS,
    "group_by": _OF_REQUESTS - set(DIAGNOSING),
    "long_window_s": {Kind.REGRESSION, Kind.SLO_BURN, Kind.STALLS},
    "metrics": {Kind.REGRESSION},
    "baseline": {Kind.REGRESSION, Kind.MIXED_BATCH},
    "baseline_s": {Kind.REGRESSION, Kind.MIXED_BATCH},
    "slo": {Kind.SLO_BURN},
}
_OWN_LABELS = ("model", "replica", "length", "rule", "severity", "source", "device", "seen_in")
_LENGTHS = ("short", "long-prompt", "long-output")
_MOST_MISSED = 0.5  # a default burn rate never waits for more than this share to miss


class RuleSettings(Section, frozen=True):
    """What is left out is as in the default rule of its kind. A default rule's name changes that rule."""

    name: Name
    kind: Kind | None = None
    enabled: bool = True
    above: Annotated[float, Meta(gt=0, le=1000)] | None = None
    by: tuple[Label, ...] | None = None
    match: dict[Label, str] | None = None
    severity: Severity | None = None
    window_s: Span | None = None
    long_window_s: Span | None = None
    for_s: Hold | None = None
    clear_s: Hold | None = None
    metrics: Annotated[tuple[Metric, ...], Meta(min_length=1)] | None = None
    baseline: str | None = None
    baseline_s: Annotated[float, Meta(ge=60, le=21600)] | None = None
    slo: str | None = None
    where: dict[str, Any] | None = None
    group_by: Annotated[str, Meta(min_length=1)] | None = None

    def __post_init__(self) -> None:
        if self.kind is None and self.name not in list(Kind):
            raise ValueError(f"the rule {self.name!r} needs a kind, one of {', '.join(Kind)}")
        kind, given = self.its_kind, self.given()
        if wrong := [key for key in given if kind not in _ONLY_FOR.get(key, set(Kind))]:
            raise ValueError(f"{wrong[0]} means nothing to {self.name!r}, a rule of the kind {kind}")
        if kind not in (Kind.REGRESSION, Kind.SLO_BURN) and (self.above or 0) > 1:
            raise ValueError(f"above is a share in {self.name!r}, so write 90% as 0.9")
        if kind is Kind.REGRESSION and (self.above or 0) > 10:
            raise ValueError(f"above is a share in {self.name!r}, so write 30% slower as 0.3")
        if kind in GAUGES and {*(self.by or ()), *(self.match or ())} - {"replica"}:
            raise ValueError(f"{self.name!r} reads gauges, whose only label is replica")
        if kind in (*DIAGNOSING, Kind.CLOCK_SKEW, Kind.SCRAPED_FAULT):
            allowed = {"replica"} if kind is Kind.CLOCK_SKEW else {"replica", "model"}
            if wrong := sorted({*(self.match or ())} - allowed):
                raise ValueError(f"{self.name!r}, a rule of the kind {kind}, cannot match {wrong[0]}")
        if wrong := [key for key in (*dict(_pairs(self.where or {})), self.group_by) if key in _OWN_LABELS]:
            raise ValueError(f"{wrong[0]} in {self.name!r} is a label, not an attribute; use match or by")
        if (self.match or {}).get("length", _LENGTHS[0]) not in _LENGTHS:
            raise ValueError(f"the length in {self.name!r} must be one of {', '.join(_LENGTHS)}")

    @property
    def its_kind(self) -> Kind:
        return self.kind or Kind(self.name)

    def given(self) -> dict[str, Any]:
        values = structs.asdict(self).items()
        return {key: value for key, value in values if value is not None and key not in ("kind", "enabled")}


def _pairs(where: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """TOML reads the unquoted key tenant.id as a table within a table."""
    for key, given in where.items():
        if isinstance(given, dict) and given:
            yield from _pairs(given, f"{prefix}{key}.")
            continue
        for value in (given or [""]) if isinstance(given, list) else [given]:
            if not isinstance(value, str | int | float) or value == "":
                raise ValueError(f"{prefix}{key} in where needs a value, or a list of values")
            yield f"{prefix}{key}", str(value)


class ReceiverKind(StrEnum):
    WEBHOOK = "webhook"
    SLACK = "slack"
    ALERTMANAGER = "alertmanager"


class Receiver(Section, frozen=True):
    kind: ReceiverKind
    name: Name | None = None
    url: str | None = None
    url_env: str | None = None  # a Slack URL is a secret
    token_env: str | None = None
    min_severity: Severity = Severity.WARNING
    timeout_s: Annotated[float, Meta(ge=0.1, le=60)] = 10

    def __post_init__(self) -> None:
        if (self.url is None) == (self.url_env is None):
            raise ValueError(f"the receiver {self.label!r} needs either url or url_env")

    @property
    def label(self) -> str:
        return self.name or self.kind.value

    def address(self) -> str:
        """No message shows it."""
        url = (self.url if self.url_env is None else self._variable(self.url_env)) or ""
        try:
            parts = urlsplit(url)
            usable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
        except ValueError:
            usable = False
        if not usable or not url.isprintable() or " " in url:
            raise InputError(
                f"The receiver {self.label!r} has no usable URL; write it like https://host/path."
            )
        return url

    def token(self) -> str | None:
        token = None if self.token_env is None else self._variable(self.token_env)
        if token is not None and not all("!" <= character <= "~" for character in token):
            raise InputError(f"The token in {self.token_env} must be ASCII without spaces.")
        return token

    def _variable(self, name: str) -> str:
        if not (value := os.environ.get(name, "").strip()):
            raise InputError(f"The receiver {self.label!r} needs the environment variable {name}; set it.")
        return value


class Alerts(Section, frozen=True):
    enabled: bool = True
    defaults: bool = True
    interval_s: Seconds = 10
    rules: tuple[RuleSettings, ...] = ()
    receivers: tuple[Receiver, ...] = ()

    def __post_init__(self) -> None:
        names = {
            "rules": [each.name for each in self.rules],
            "receivers": [each.label for each in self.receivers],
        }
        for what, every in names.items():
            if twice := [name for name, times in Counter(every).items() if times > 1]:
                raise ValueError(f"two {what} are named {twice[0]!r}; give each a name of its own")
        if self.interval_s > 60:
            raise ValueError("interval_s must be at most 60, or a pass would miss whole windows")

    def resolve(self, slo: str | None) -> tuple[Rule, ...]:
        """`slo` is the server's. Without one, the default burn rule is off."""
        shared = None if slo is None else parse_slo(slo)
        rules = {
            rule.name: _burning(rule, shared, None) if rule.kind is Kind.SLO_BURN and shared else rule
            for rule in DEFAULTS.values()
            if (self.defaults or rule.kind in SELF_CHECKS) and (shared or rule.kind is not Kind.SLO_BURN)
        }
        for each in self.rules:
            rules.pop(each.name, None)
            if each.enabled:
                rules[each.name] = _rule(each, shared)
        return tuple(rules.values())


def _rule(settings: RuleSettings, shared: Slo | None) -> Rule:
    changes = {key: value for key, value in settings.given().items() if key != "slo"}
    changes["where"] = tuple(sorted(set(_pairs(settings.where or {}))))
    rule = replace(DEFAULTS[settings.its_kind], **changes)
    if settings.long_window_s is None:
        rule = replace(rule, long_window_s=max(rule.long_window_s, 2 * rule.window_s))
    if rule.long_window_s <= rule.window_s:
        raise InputError(f"In the rule {rule.name!r}, long_window_s must be longer than window_s.")
    if rule.kind is not Kind.SLO_BURN:
        return rule
    slo = shared if settings.slo is None else parse_slo(settings.slo, settings.group_by)
    if slo is None:
        raise InputError(f'The rule {rule.name!r} has no SLO; give it or the server one: slo = "ttft=200ms".')
    return _burning(rule, slo, settings.above)


def _burning(rule: Rule, slo: Slo, above: float | None) -> Rule:
    allowed = 1 - slo.target
    if above is not None and above * allowed > 1:
        raise InputError(
            f"The rule {rule.name!r} could never fire: its target allows {allowed:.0%} to miss, so the "
            f"burn rate cannot pass {1 / allowed:.3g}; lower above."
        )
    return replace(rule, slo=slo, above=above or max(min(rule.above, _MOST_MISSED / max(allowed, 1e-9)), 1))
