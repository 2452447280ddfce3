"""Setting up alerts on their page, and what the page says of who was told."""

from dataclasses import replace

import pytest

from taillens.alerts import settings
from taillens.alerts.report import receivers_table
from taillens.base.config import Role
from taillens_data.store.alerts import Silence
from tests.app.alerts.receivers import listening
from tests.app.alerts.test_evaluator import FIRING, RESOLVED, Live, unexplained  # noqa: F401
from tests.app.dashboard.pages import Site, button, text
from tests.diagnosis.alerts.flow import flow

pytestmark = pytest.mark.usefixtures("unexplained")
SECRET = "/hooks/T0-secret"


@pytest.fixture
def inbox():
    with listening() as opened:
        yield opened


def page(live, **changes):
    site = Site(live.store)
    site.services = replace(site.services, config=live.config, alert_service=live.service, **changes)
    return site.open("alerts")


def field(app, label):
    [found] = [each for each in (*app.text_input, *app.multiselect) if each.label == label]
    return found


def rule_names(live):
    return {rule.name for rule in live.service.status().rules}


def test_a_receiver_is_added_tried_kept_and_removed_and_its_url_stays_secret(store, inbox, caplog):
    live = Live(store, inbox, receivers=[])
    app = page(live)
    field(app, "URL").set_value(f"nowhere{SECRET}")
    assert "no usable URL" in text(button(app, "Add and try").click().run())
    field(app, "URL").set_value(inbox.url + SECRET)
    button(app, "Add and try").click().run()
    assert (inbox.paths, app.success[0].value.replace("\\", "")) == ([SECRET], "webhook took the trial.")
    live.restart()
    assert live.learn().run(flow(600, 720, 3), 720)[1:] == [FIRING]
    app = page(live)
    assert "**Told:** webhook." in text(app)
    assert SECRET not in f"{text(app)} {[each.value for each in app.text_input]} {live.service.status()}"
    assert SECRET not in caplog.text
    files = [each for each in store.folder.rglob("*") if each.is_file()]
    [holder] = [each for each in files if SECRET.encode() in each.read_bytes()]
    assert (holder.name, holder.stat().st_mode & 0o777) == (settings.FILE_NAME, 0o600)
    button(app, "Remove it").click().run()
    assert live.evaluator.notifiers == []
    assert SECRET not in holder.read_text()


def test_the_slo_and_the_rules_change_at_once_and_outlast_a_restart(store, inbox):
    live = Live(store, inbox)
    app = page(live)
    field(app, "SLO to alert on").set_value("quick")
    assert button(app, "Save").click().run().error
    assert not (store.folder / settings.FILE_NAME).exists()
    field(app, "SLO to alert on").set_value("ttft=200ms")
    field(app, "Rules turned off").select("silent")
    button(app, "Save").click().run()
    assert rule_names(live) & {"slo_burn", "silent"} == {"slo_burn"}
    live.restart()
    assert rule_names(live) & {"slo_burn", "silent"} == {"slo_burn"}

    live = Live(store, inbox, slo="e2e=5s", rules=[{"name": "silent"}])
    assert (live.evaluator.slo, "silent" in rule_names(live)) == ("e2e=5s", True)
    assert "changed only there: the SLO, the rule silent." in text(page(live))


def test_a_reader_can_change_nothing(store, inbox):
    app = page(Live(store, inbox), roles=frozenset({Role.FULL, Role.READ}))
    assert all(button(app, label).disabled for label in ("Add and try", "Save", "Send a trial notification"))


def test_an_open_incident_outlasts_a_change_reaches_a_new_receiver_and_ends_with_its_rule(store, inbox):
    live = Live(store, inbox, receivers=[]).learn()
    live.run(flow(600, 720, 3), 720)

    def change(edit):
        live.evaluator.change(edit, live.now_ns)

    change(lambda _: settings.Saved(off=("silent",)))
    change(lambda saved: saved.with_receiver(live.config, "webhook", "", inbox.url, "warning"))
    assert live.run(flow(720, 750, 3), 750) == [FIRING]
    change(lambda saved: settings.Saved(off=("regression",), receivers=saved.receivers))
    assert live.at(760) == [FIRING, RESOLVED]
    assert inbox.bodies[1]["text"].startswith("Ended: regression")


def test_a_refused_notice_is_still_shown_as_such_after_a_restart(store, inbox):
    live = Live(store, inbox).learn()
    assert receivers_table(live.service.status()).rows[0][-1] == "none yet"
    inbox.answers = [400]
    live.run(flow(600, 720, 3), 720)
    live.restart()
    assert "400 Bad Request" in receivers_table(live.service.status()).rows[0][-1]
    assert "No delivery is on record. Not delivered to webhook: It answered 400" in text(page(live))


def test_history_calls_silenced_only_what_was_never_told(store, inbox):
    live = Live(store, inbox).learn()
    silence, again = (live.service.silence({"rule": "regression"}, 3600) for _ in range(2))
    assert again == silence
    live.run(flow(600, 720, 3), 720)
    assert live.service.status().history[0].silenced
    live.service.end_silence(silence.id)
    assert live.run(flow(720, 750, 3), 750) == [FIRING]
    assert not live.service.status().history[0].silenced
    live.service.accept(inbox.bodies[0]["incident"])
    live.at(760)
    assert inbox.bodies[1]["text"].startswith("Accepted as normal: regression")


@pytest.mark.parametrize(("name", "covers"), [("vllm/pod-1", True), ("pod-1", True), ("vllm", False)])
def test_a_silence_finds_a_replica_by_its_pod(name, covers):
    assert Silence("", {"replica": name}, 0, "").covers({"replica": "vllm/pod-1"}) is covers
