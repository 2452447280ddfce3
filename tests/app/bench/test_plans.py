"""What `taillens bench` would send, and what it refuses, with no server."""

import pytest

import taillens as api
from taillens.bench.discovery import Filler
from taillens.bench.endpoint import Endpoint
from taillens.bench.replay import plan_replay, warm_up
from taillens_data.recordings import FOLDER
from taillens_probe.lab.load import Planned

URL = "http://127.0.0.1:1"  # never contacted: each case is refused first
RECORDED = """\
start,e2e_ms,prompt_tokens,cached_tokens,output_tokens,session.id,status
2027-01-15 08:00:00.0,500,300,200,10,a,200
2027-01-15 08:00:00.5,500,260,200,20,b,200
2027-01-15 08:00:02.0,500,450,0,30,a,200
2027-01-15 08:00:03.0,500,100,1,,,500
2027-01-15 08:00:04.0,500,,,5,,200
"""


def in_common(one, other):
    return next(
        (k for k, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other))
    )


def test_a_replay_has_the_same_arrivals_lengths_and_shared_prefixes(tmp_path):
    (tmp_path / "requests.csv").write_text(RECORDED)
    replay = plan_replay(api.load(tmp_path / "requests.csv"))
    assert [(each.at_s, each.output_tokens) for each in replay.planned] == [
        (0, 10),
        (0.5, 20),
        (2, 30),
        (3, 20),
    ]
    filler = Filler(seed=1)
    first, other, turn, alone, warm = (
        filler.text(each).split() for each in [*replay.planned, warm_up(replay.planned)]
    )
    assert list(map(len, (first, other, turn, alone))) == [300, 260, 450, 100]
    assert [in_common(first, each) for each in (other, turn, alone, warm)] == [200, 300, 0, 200]
    assert "leaves out 1 request" in replay.doubts[-2]
    assert "median answer length to 1 request" in replay.doubts[-1]


def test_metrics_alone_cannot_be_replayed():
    with pytest.raises(api.NoDataError, match="has only metrics"):
        plan_replay(api.load(FOLDER / "healthy-a" / "metrics.prom.gz"))


def test_filler_is_sized_by_the_servers_count_and_is_new_in_each_run():
    def count(text):
        return len(text) + 11  # a token is a byte, and there is a template

    filler = Filler().calibrated({n: count(Filler().text(Planned("trial", 0, n, 1))) for n in (8, 40)})
    one, two = (Planned(name, 0, 1000, 1, shared=(("system", 600),)) for name in "ab")
    assert count(filler.text(one)) == 1000
    assert in_common(filler.text(one), filler.text(two)) == pytest.approx(600, abs=20)
    assert filler.text(one) != Filler(filler.tokens_a_word, filler.added_tokens).text(one)


@pytest.mark.parametrize(
    ("url", "paths"),
    [
        ("host:8000", ("", "/v1", False)),
        ("https://host/team/v1/", ("/team", "/team/v1", False)),
        ("http://host/v1/completions", ("", "/v1", False)),
        ("http://host/openai/chat/completions?version=1", ("/openai", "/openai", True)),
    ],
)
def test_an_address_may_be_given_in_any_usual_form(url, paths):
    endpoint = Endpoint(url, "NO_KEY")
    assert (endpoint.root_path, endpoint.api_path, endpoint.chat_only) == paths


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ftp://127.0.0.1"], "not a server's address"),
        (["http://me:secret@127.0.0.1:1"], "holds a password"),
        ([URL, "--api-key-env", "sk-secret"], "give its name, not the key"),
        ([URL, "--scenario", "mixed", "--replay", "run:a"], "only one of"),
        ([URL, "--since", "1h"], "--since applies only to --replay"),
        ([URL, "--timeout", "inf"], "--timeout is inf"),
        ([URL, "--duration", "1e9"], "over 1,000,000 requests"),
        ([URL, "--length-scale", "1e9"], "lower --length-scale"),
        ([URL, "--scenario", "none"], "no scenario 'none'"),
    ],
)
def test_bad_usage_is_refused(taillens, tmp_path, arguments, message):
    done = taillens("bench", *arguments, "--out", tmp_path / "run")
    assert (done.status, message in done.err, "secret" in done.err) == (2, True, False)


def test_a_used_folder_a_broken_key_and_a_very_long_replay_are_refused(taillens, tmp_path, monkeypatch):
    (tmp_path / "requests.csv").write_text(RECORDED)
    assert "is not empty" in taillens("bench", URL, "--out", tmp_path).err
    slowly = "--replay", tmp_path, "--speed", 0.0001
    assert "would take over an hour" in taillens("bench", URL, *slowly, "--out", tmp_path / "run").err
    monkeypatch.setenv("OPENAI_API_KEY", "secret\nmore")
    errors = taillens("bench", URL, "--out", tmp_path / "run").err
    assert ("characters that no API key has" in errors, "secret" in errors) == (True, False)
