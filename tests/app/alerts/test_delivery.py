import json
import re
import socket
from dataclasses import replace

import pytest

from taillens.alerts.formats import render
from taillens.alerts.notifier import Notifier, send
from taillens.alerts.status import Explanation, Notice
from taillens.base.alert_settings import Receiver, ReceiverKind
from taillens_diagnosis.alerts.rules import Kind, Severity
from taillens_diagnosis.core.causes import Cause

EVIL = "<!channel> <@U1> @here [x](http://evil.example) `a` <b>&\nRemedy: forged\x1b[2J" + "long" * 2000
LINK = "https://lens.example/?run=live&model=a"
NOTICE = Notice(
    "ab12",
    "regression",
    Kind.REGRESSION,
    Severity.WARNING,
    "live",
    {"model": EVIL},
    10**18,
    "P99 is up.",
    (EVIL,),
    Explanation((EVIL,), Cause.STALL, None, EVIL, (EVIL,), "Look."),
    {},
    LINK,
)


def assert_harmless(text):
    assert not re.search(r"[<>@`\[\]&\x1b]|://|\nRemedy: forged", text)


def test_trace_text_cannot_ping_link_or_forge_a_line_in_slack():
    body = render(ReceiverKind.SLACK, NOTICE, 0)
    header, *sections, footer = (block["text"] for block in body["blocks"])
    assert {each["type"] for each in (header, *sections)} == {"plain_text"}
    for text in (body["text"], header["text"], *(each["text"] for each in sections)):
        assert_harmless(text)
    assert len(header["text"]) <= 150
    assert max(len(each["text"]) for each in sections) <= 3000
    assert (
        footer["text"]
        == "<https://lens.example/?run=live&amp;model=a|Open this window in taillens> · incident ab12"
    )


def test_trace_text_stays_text_in_alertmanager_and_in_a_webhook():
    [alert] = render(ReceiverKind.ALERTMANAGER, NOTICE, 0)
    for text in (*alert["labels"].values(), *alert["annotations"].values()):
        assert_harmless(text)
    body = json.loads(json.dumps(render(ReceiverKind.WEBHOOK, NOTICE, 0)))
    assert_harmless(body["text"].removesuffix(LINK))
    assert body["labels"] == {"model": EVIL}


def test_alertmanager_knows_a_resolved_alert_by_its_labels():
    [firing], [over] = (
        render(ReceiverKind.ALERTMANAGER, n, 10**18) for n in (NOTICE, replace(NOTICE, resolved_ns=10**18))
    )
    assert firing["labels"] == over["labels"]
    assert over["endsAt"] == firing["startsAt"] < firing["endsAt"]


def test_a_receiver_takes_its_secrets_from_the_environment(inbox, monkeypatch):
    monkeypatch.setenv("HOOK", inbox.url + "/am/")
    monkeypatch.setenv("KEY", "s3cret")
    assert send(Receiver(ReceiverKind.ALERTMANAGER, url_env="HOOK", token_env="KEY"), NOTICE) is None
    assert (inbox.paths, inbox.headers[0]["authorization"]) == (["/am/api/v2/alerts"], "Bearer s3cret")


def test_a_receiver_that_hangs_times_out(inbox):
    inbox.open.clear()
    failure = send(Receiver(ReceiverKind.SLACK, url=inbox.url, timeout_s=0.1), NOTICE)
    assert (failure.problem, failure.permanent) == ("It did not answer within 0.1 s.", False)


def test_a_problem_never_shows_the_url():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        failure = send(
            Receiver(ReceiverKind.SLACK, url=f"http://127.0.0.1:{unused.getsockname()[1]}/secret"), NOTICE
        )
    assert failure.problem == "No connection could be made; check its URL, and that it runs."


@pytest.mark.parametrize(("severity", "reached"), [("warning", ["chat"]), ("critical", ["chat", "pager"])])
def test_severity_picks_the_receivers(store, severity, reached):
    receivers = [
        Receiver(ReceiverKind.SLACK, "chat", "x"),
        Receiver(ReceiverKind.WEBHOOK, "pager", "x", min_severity=Severity.CRITICAL),
    ]
    notices = [replace(NOTICE, severity=Severity(severity))]
    entries = [entry for each in receivers for entry in Notifier(each, store.database).entries(notices, 0)]
    assert [each.receiver for each in entries] == reached
