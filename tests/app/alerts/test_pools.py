"""Alerts on the scrapes of the plain simulator's pools."""

import json

import pytest

from tests.diagnosis.scrapes.pools import Pools


@pytest.mark.slow
def test_a_starved_prefill_pool_is_told_by_its_name(taillens, tmp_path):
    (tmp_path / "metrics.prom").write_text(Pools(prefills=1, per_s=5.8, seconds=300, every_s=15).run()[0])
    replayed = json.loads(taillens("alerts", "replay", tmp_path / "metrics.prom", "--json").out)
    [notice] = replayed["notifications"]
    assert notice["explanation"]["cause"] == "overload"
    assert "This is in the prefill pool." in json.dumps(notice)
