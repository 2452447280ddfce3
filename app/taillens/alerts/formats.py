"""A notice as each kind of receiver takes it. Names in it come from the network, and must stay text."""

import re
from collections.abc import Iterator

import msgspec

from taillens.alerts.status import Notice
from taillens.base.alert_settings import ReceiverKind
from taillens.base.escaping import for_terminal
from taillens.base.times import SECOND, timestamp_s
from taillens_diagnosis.alerts.states import ACCEPTED
from taillens_diagnosis.core.words import duration
from taillens_diagnosis.ledger.causes import NAMES

VALID_S = 900  # Alertmanager resolves an alert that is not repeated within this time
_MOST_TEXT = 2900  # Slack refuses longer blocks
_MOST_HEADER = 150
_ENDINGS = {None: "Resolved", ACCEPTED: "Accepted as normal"}  # only a recovery is called resolved
# Chat tools and Alertmanager's templates pass text on into their own markup, so its marks become look-alikes.
_LOOK_ALIKES = str.maketrans("<>@`[]&", "‹›＠ˋ［］＆")  # noqa: RUF001
_NOT_IN_LABEL = re.compile(r"^\d|\W", re.ASCII)  # as in tenant.id
_LINKS = re.compile(r"(?<=:)(?=//)|(?<=www)(?=\.)|(?<=mailto)(?=:)", re.IGNORECASE)


def title(notice: Notice) -> str:
    where = ", ".join(f"{name} {value}" for name, value in notice.labels.items())
    state = _ENDINGS.get(notice.ending, "Ended") if notice.resolved_ns else notice.severity.capitalize()
    return f"{state}: {notice.rule}" + (f" ({where})" if where else "")


def lines(notice: Notice) -> Iterator[tuple[str, str]]:
    """What follows the title, each with its label."""
    found = notice.explanation
    if notice.resolved_ns:
        lasted = duration((notice.resolved_ns - notice.started_ns) / 1e6)
        yield "Ended", f"{notice.ending or 'Back to normal.'} It fired for {lasted}."
        yield "It was", notice.summary
        return
    yield "What", notice.summary
    yield from (("Also", text) for text in notice.also)
    if found.figures:
        yield "Figures", "; ".join(found.figures)
    if cause := _cause(notice):
        yield "Cause", cause
    yield from (("Culprit", text) for text in found.culprits)
    if found.remedy:
        yield "Remedy", found.remedy


def render(form: ReceiverKind, notice: Notice, now_ns: int) -> object:
    if form is ReceiverKind.ALERTMANAGER:
        return [_alertmanager(notice, now_ns)]
    return _slack(notice) if form is ReceiverKind.SLACK else _webhook(notice)


def for_chat(text: str) -> str:
    return _LINKS.sub("\u2060", for_terminal(text).translate(_LOOK_ALIKES))


def _cause(notice: Notice) -> str:
    found = notice.explanation
    named = [NAMES[found.cause]] if found.cause else []
    named += [f"a change in the {found.origin}"] if found.origin else []
    return " ".join(filter(None, [f"{', '.join(named)}." if named else "", found.why]))


def _body(notice: Notice) -> str:
    return "\n".join(f"{label}: {for_chat(text)}" for label, text in lines(notice))


def _webhook(notice: Notice) -> dict[str, object]:
    """`text` is safe to pass on to a chat. The other fields are data, as they were in the trace."""
    fields = msgspec.to_builtins(notice)
    text = "\n".join(filter(None, [for_chat(title(notice)), _body(notice), notice.link]))
    return {
        "status": "resolved" if notice.resolved_ns else "firing",
        "text": text,
        **fields.pop("explanation"),
        **fields,
    }


def _slack(notice: Notice) -> dict[str, object]:
    def plain(text: str, most: int) -> dict[str, object]:
        return {
            "type": "plain_text",
            "text": text if len(text) <= most else f"{text[: most - 1]}…",
            "emoji": False,
        }

    blocks = [
        {"type": "header", "text": plain(for_chat(title(notice)), _MOST_HEADER)},
        *({"type": "section", "text": plain(line, _MOST_TEXT)} for line in _body(notice).splitlines()),
    ]
    link = notice.link and notice.link.replace("&", "&amp;")  # its parameters are percent-encoded
    footer = f"{f'<{link}|Open this window in taillens> · ' if link else ''}incident {notice.incident}"
    blocks.append(
        {"type": "section", "text": {"type": "mrkdwn", "text": footer[:_MOST_TEXT], "verbatim": True}}
    )
    return {"text": for_chat(f"{title(notice)}. {notice.summary}"), "mrkdwn": False, "blocks": blocks}


def _alertmanager(notice: Notice, now_ns: int) -> dict[str, object]:
    """The labels are its identity, so they are the same when it resolves."""
    found = notice.explanation
    labels = {_NOT_IN_LABEL.sub("_", name): value for name, value in notice.labels.items()}
    labels |= {"alertname": notice.rule, "severity": notice.severity.value, "run": notice.run}
    labels |= {"service": "taillens", "incident": notice.incident, "cause": found.cause or ""}
    annotations = {
        "summary": for_chat(notice.summary),
        "description": _body(notice),
        "remedy": for_chat(found.remedy or ""),
    }
    return {
        "labels": {name: for_chat(value) for name, value in labels.items() if value},
        "annotations": {name: value for name, value in annotations.items() if value},
        "startsAt": timestamp_s(notice.started_ns),
        "endsAt": timestamp_s(notice.resolved_ns or now_ns + VALID_S * SECOND),
        **({"generatorURL": notice.link} if notice.link else {}),
    }
