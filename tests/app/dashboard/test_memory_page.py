"""The finding of the GPU and memory page, on gauges made here."""

import json

import numpy as np
import pytest

from tests.app.dashboard.pages import chart, figures, text
from tests.data.rows import request, rows, sample

MIB = 2**20
SECONDS = np.arange(0, 600, 5)
NOISE = np.random.default_rng(0).normal(0, 10, len(SECONDS))


def opened(site, **gauges):
    samples = [
        sample(float(value), int(at), name=name)
        for name, values in gauges.items()
        for at, value in zip(SECONDS, np.broadcast_to(values, len(SECONDS)), strict=True)
    ]
    site.store.import_rows(rows(samples=samples), "run")
    return site.open("gpu")


def test_a_leak_without_a_gpu_leads_and_nothing_speaks_of_a_gpu(site):
    app = opened(site, process_memory_bytes=(1000 + SECONDS) * MIB, kv_usage=0.25)
    said = text(app)
    assert "#### Process memory grew steadily" in said
    assert "about 60.0 MiB a minute" in said
    assert "The KV cache peaked at 25.0%, which leaves 75.0% free." in said
    assert "GPU" not in said
    assert figures(app) == {"KV cache": "25.0%", "Process memory": "1.6 GiB"}


@pytest.mark.parametrize(
    "mib",
    [1000 + NOISE, np.minimum(SECONDS * 100, 9000) + NOISE, 1000 + 900 * (SECONDS > 300) + NOISE],
    ids=["level", "start-up", "one jump"],
)
def test_what_is_no_steady_growth_is_not_called_a_leak(site, mib):
    said = text(opened(site, gpu_memory_used_bytes=mib * MIB, gpu_memory_capacity_bytes=80 * 2**30))
    assert "leak" not in said
    assert f"of 80.0 GiB, which leaves {80 - mib.max() / 1024:.1f} GiB." in said


def test_the_latency_is_drawn_once(site):
    gauges = [sample(1, at, name=name) for at in range(3) for name in ("kv_usage", "waiting", "running")]
    site.store.import_rows(rows(map(request, range(30)), samples=gauges), "run")
    assert json.dumps(chart(site.open("gpu", metric="e2e"), "engine")["layout"]).count("E2E, ms") == 1
