import pytest

import taillens
from taillens_data.recordings import FOLDER
from tests.app.dashboard.pages import chart, text

pytestmark = pytest.mark.slow


def test_the_page_gives_the_answer_of_the_command(demo):
    app = demo.open("capacity", run="slot-limit", traffic="5x", gpu_hour=4)
    expected = taillens.capacity(FOLDER / "slot-limit", slo="ttft=200ms", traffic="5x", gpu_hour=4)
    assert [
        each for each in (expected.text, *expected.details[:2], expected.flag) if each not in text(app)
    ] == []
    assert [each["name"] for each in chart(app, "levels")["data"]] == ["predicted", "measured"]


def test_without_an_slo_it_shows_the_knee_and_a_bad_field_can_be_put_right(demo):
    assert "The knee is predicted at" in text(
        demo.open("capacity", run="slot-limit", slo="none", traffic="5x")
    )
    app = demo.open("capacity", run="slot-limit", traffic="lots")
    assert "needs a number above 0" in text(app)
    assert "lots" in [each.value for each in app.text_input]
