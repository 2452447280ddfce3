import json
import re
from pathlib import Path

import pytest

from taillens.base.config import load_config
from taillens_data import recordings
from taillens_diagnosis.alerts.rules import Kind

SAMPLES = Path(recordings.__file__).parent
DOCS = Path(__file__).parents[3] / "docs" / "alerts.md"


def written(tmp_path, text):
    (path := tmp_path / "taillens.toml").write_text(text)
    return path


def replayed(taillens, *arguments):
    done = taillens("alerts", "replay", *arguments, "--json")
    assert done.status == 0, done.err
    return json.loads(done.out)


@pytest.mark.slow
def test_replay_shows_what_would_have_fired(taillens):
    done = taillens("alerts", "replay", SAMPLES / "mixed-8192")
    assert "1 incident would have been told" in done.out
    assert re.search(r"Culprit +cmpl-\S+ .*prompt tokens", done.out)
    assert re.search(r"could not judge\s+regression", done.out)
    assert replayed(taillens, SAMPLES / "healthy-a", "--slo", "ttft=200ms")["history"] == []


@pytest.mark.slow
def test_replay_against_a_baseline(taillens):
    [notice] = replayed(taillens, SAMPLES / "slot-limit", "--baseline", SAMPLES / "healthy-a")[
        "notifications"
    ]
    assert (notice["rule"], notice["explanation"]["cause"]) == ("regression", "slot_limit")


def test_a_trial_reaches_each_receiver_and_fails_if_one_does(taillens, tmp_path, inbox):
    kinds = ("webhook", "slack", "alertmanager")
    config = written(
        tmp_path, "".join(f'[[alerts.receivers]]\nkind = "{kind}"\nurl = "{inbox.url}"\n' for kind in kinds)
    )
    assert taillens("alerts", "test", "--config", config).status == 0
    assert ["trial" in json.dumps(body) for body in inbox.bodies] == [True] * 3
    inbox.answers = [200, 404]
    done = taillens("alerts", "test", "--config", config)
    assert (done.status, done.out.splitlines()[1]) == (2, "slack: It answered 404 Not Found.")


def test_silences_work_without_a_server(taillens, tmp_path, store):
    store.close()
    where = ("--data-dir", store.path.parent)
    made = taillens(
        "alerts", "silence", "replica=a", "--for", "2h", "--comment", "\x1b[2J", *where
    ).out.split()[1]
    listed = taillens("alerts", "list", *where).out
    assert "No server" in listed
    assert re.search(rf"{made} +replica=a .*\\x1b", listed)
    assert taillens("alerts", "unsilence", made, *where).status == 0
    for wrong in (
        ("unsilence", made),
        ("silence", "colour=red"),
        ("silence", "--for", "0s"),
        ("accept", "x"),
        ("test",),
    ):
        assert taillens("alerts", *wrong, *where).status == 2


RULE = '[[alerts.rules]]\nname = "{}"\n{}'


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (RULE.format("mine", ""), "needs a kind"),
        (RULE.format("errors", "abov = 1"), "unknown key `abov`"),
        (RULE.format("errors", "above = 5"), "write 90% as 0.9"),
        (RULE.format("regression", "above = 30"), "as 0.3"),
        (RULE.format("errors", 'baseline = "v1"'), "baseline means nothing"),
        (RULE.format("kv_cache", 'by = ["model"]'), "only label is replica"),
        (RULE.format("errors", 'by = ["tenant"]'), "tenant"),
        (RULE.format("regression", "long_window_s = 30"), "must be longer"),
        (RULE.format("slo_burn", ""), "has no SLO"),
        (RULE.format("slo_burn", 'slo = "ttft=1s"\nabove = 14.4'), "could never fire"),
        (RULE.format("errors", "") * 2, "two rules"),
        ('[[alerts.receivers]]\nkind = "slack"', "either url or url_env"),
        ('[[alerts.receivers]]\nkind = "slack"\nurl = "ftp://x/secret"', "no usable URL"),
        ('[[alerts.receivers]]\nkind = "slack"\nurl_env = "TAILLENS_UNSET"', "TAILLENS_UNSET"),
    ],
)
def test_wrong_settings_are_refused_in_one_line(taillens, tmp_path, text, said):
    done = taillens("alerts", "test", "--config", written(tmp_path, text))
    assert (done.status, len(done.err.splitlines())) == (2, 1)
    assert said in done.err
    assert "secret" not in done.err


def test_a_default_rule_is_changed_or_turned_off_by_its_name(tmp_path):
    text = RULE.format("silent", "enabled = false\n") + RULE.format("errors", "above = 0.01\n")
    rules = {rule.name: rule for rule in load_config(written(tmp_path, text)).alerts.resolve(None)}
    assert rules.keys() == set(Kind) - {"silent", "slo_burn"}
    assert (rules["errors"].above, rules["errors"].severity) == (0.01, "critical")


def test_the_manuals_settings_load(tmp_path):
    examples = re.findall(r"```toml\n(.*?)```", DOCS.read_text(), re.DOTALL)
    assert examples
    for text in examples:
        config = load_config(written(tmp_path, text))
        assert config.alerts.resolve(config.slo)
