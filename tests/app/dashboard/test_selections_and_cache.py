from datetime import timedelta

import numpy as np
import pytest

from taillens.base.times import SECOND, parse_time_ns
from taillens.base.zones import Zone
from taillens.dashboard.cache import REFRESH_COOLDOWN, REFRESH_S, Cache
from taillens.dashboard.widgets import dragged
from taillens.render.charts.time_axis import TimeAxis

NOON = parse_time_ns("2026-03-01T12:00")
AXIS = TimeAxis(NOON, NOON + 60 * SECOND, Zone(timedelta(hours=2)))


def box(x, y=(10, 1000), yref="y"):
    return {"box": [{"x": [f"2026-03-01 {edge}" for edge in x], "y": y, "yref": yref}]}


def test_a_drag_in_any_zone_and_direction_gives_utc_and_a_box_gives_a_band():
    flat = dragged(box(["14:00:30.2504", "14:00:10"]), AXIS, [1, 3])
    assert (flat["since"], flat["until"], flat["band"]) == (
        "2026-03-01T12:00:10Z",
        "2026-03-01T12:00:30.250Z",
        None,
    )
    assert dragged(box(["14:00:00", "14:01:00"], [900, 400]), AXIS, [1, 3]) == {"band": "400~900"}
    assert dragged({"box": []}, AXIS) == {}


def test_a_zone_keeps_the_offset_of_the_run_s_own_season():
    labels = [Zone.named("Europe/Paris", parse_time_ns(day)).label for day in ("2026-01-10", "2026-07-10")]
    assert labels == ["UTC+01:00", "UTC+02:00"]


@pytest.mark.parametrize(("cost_s", "most_made"), [(0.1, 600 // REFRESH_S + 7), (20, 6)])
def test_a_run_that_changes_every_second_is_diagnosed_at_a_measured_pace(cost_s, most_made):
    now, made = [0.0], []

    def make():
        now[0] += cost_s
        made.append(now[0])
        return now[0]

    cache = Cache(lambda: now[0])
    while now[0] < 600:
        cache.get("view", now[0], make, REFRESH_COOLDOWN)
        now[0] += 1
    assert most_made / 2 < len(made) <= most_made


def test_a_page_does_not_wait_for_a_refresh_that_is_under_way():
    now = [0.0]
    cache = Cache(lambda: now[0])
    cache.get("view", 1, lambda: "old")
    now[0] += 60
    assert cache.get(
        "view", 2, lambda: f"new, while a page got {cache.get('view', 2, pytest.fail)}"
    ).endswith("old")


def test_an_unchanged_run_is_diagnosed_once_and_large_answers_do_not_pile_up():
    cache, made = Cache(), []

    def make():
        made.append(np.broadcast_to(0, 300 * 2**20))  # its `size` is what the cache counts
        return made[-1]

    for key in ("a", "a", "b", "a", "c", "b"):
        cache.get(key, 1, make)
    assert len(made) == 4
