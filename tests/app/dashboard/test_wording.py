from datetime import timedelta
from pathlib import Path

import pytest

from taillens.base.times import parse_time_ns
from taillens.base.zones import Zone
from taillens.dashboard.wording import for_page
from taillens.render.phrases import in_zone
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import Evidence, Finding
from taillens_diagnosis.core.words import between

PARIS = Zone(timedelta(hours=1))


@pytest.mark.parametrize(
    ("message", "controls"),
    [
        ("Select one with --since and --until.", "--since is “Since”; --until is “Until”"),
        ("leave it out with --warmup.", "--warmup is “Since” in the time range"),
        ("give --time-zone=+05:30.", "--time-zone is “Zone of the file” on the Data page"),
        ("Say --column 'a=b' or --column 'c=b'.", "--column is “Column mapping” on the Data page"),
        ("so --replica-from changed nothing.", "--replica-from is “Replica attribute” on the Data page"),
        ("Run `taillens serve --run x`, or add --slo.", "--slo is “SLO” in the sidebar"),
    ],
)
def test_a_flag_keeps_its_sentence_and_gets_the_page_s_control(message, controls):
    assert for_page(message, PARIS) == f"{message} (Here, {controls}.)"


@pytest.mark.parametrize(
    ("message", "on_a_page"),
    [
        ("/home/me/my runs/gpu.csv: its times", "gpu.csv: its times"),
        ("Left out: /srv/a/notes.txt is empty", "Left out: notes.txt is empty"),
        ("/srv/store has under 128 MiB free", "The store's folder has under 128 MiB free"),
        (
            "from 2026-03-01 22:50:00 to 23:10:00 UTC,",
            "from 2026-03-01 23:50:00 to 2026-03-02 00:10:00 UTC+01:00,",
        ),
        ("at 2026-03-01 10:00:00 UTC;", "at 2026-03-01 11:00:00 UTC+01:00;"),
    ],
)
def test_a_message_names_the_page_s_zone_and_no_folder(message, on_a_page):
    assert for_page(message, PARIS, Path("/srv/store")) == on_a_page
    assert for_page(on_a_page, PARIS, Path("/srv/store")) == on_a_page


@pytest.mark.parametrize(
    "message",
    [
        "Send the engine's spans (--otlp-traces-endpoint), or raise --max-num-seqs or --model-id.",
        "Poll it with `taillens serve --run x --slo y`.",
        "pin a part of it: `taillens runs pin live --since 1h --as NAME`",
        "A /metrics scrape of http://host:8000/a/b.txt, route /v1/chat/completions, model '/models/a.gguf'",
        "The replica '2026-99-99 99:99:99 UTC' is slow.",
    ],
)
def test_engine_flags_commands_and_names_stay(message):
    assert for_page(message, PARIS, Path("/srv/store")) == message


def test_a_finding_s_times_are_in_the_page_s_zone():
    start_ns, end_ns = (parse_time_ns(f"2028-02-28T{time}") for time in ("22:59:00", "23:01:00"))
    text = f"A stall, {between(start_ns, end_ns)}."
    finding = Finding(text, Cause.STALL, True, Evidence.INFERRED, None, start_ns=start_ns, end_ns=end_ns)
    assert (
        in_zone(finding.text, Zone(), [finding]) == "A stall, from 22:59:00 to 23:01:00 UTC on 28 February."
    )
    assert in_zone(finding.text, PARIS, [finding]) == (
        "A stall, from 23:59:00 on 28 February to 00:01:00 UTC+01:00 on 29 February."
    )
