"""The sources that the server polls: scrape targets, Prometheus, and this machine's GPUs."""

import time
from contextlib import ExitStack
from functools import partial

import pyarrow as pa

from taillens.server.following import SOURCE_NAME, Following
from taillens.server.ingest import Ingest
from taillens.server.monitoring import Monitor
from taillens.server.services import Services
from taillens.server.tasks import Task
from taillens_collectors.live import Decoded
from taillens_collectors.receivers.exports import RefusedError
from taillens_collectors.scrape import Scraper, TargetDownError
from taillens_data.tables import SAMPLES, Rows
from taillens_probe.gpu import GpuSampler

GPU_SOURCE = "NVML"


def source_tasks(services: Services, ingest: Ingest, stack: ExitStack) -> list[Task]:
    """`stack` closes what they open."""
    sources, monitor = services.config.sources, services.monitor
    following = Following(services, ingest)  # even with none in the settings: the Data page can connect one
    stack.callback(following.close)
    tasks = [Task(SOURCE_NAME, min(sources.prometheus_interval_s, 1), following.tick)]
    for replica, url in map(split_target, dict.fromkeys(sources.scrape)):
        scraper = Scraper(url, replica, ingest.options)
        stack.callback(scraper.close)
        scrape = partial(_scrape, scraper, ingest, monitor)
        tasks.append(Task(scraper.name, sources.scrape_interval_s, scrape))
    if sources.gpu:
        sampler = GpuSampler()
        stack.callback(sampler.close)
        tasks.append(Task(GPU_SOURCE, sources.gpu_interval_s, partial(sample_gpus, sampler, ingest, monitor)))
    return tasks


def split_target(text: str) -> tuple[str | None, str]:
    """`REPLICA=URL` or `URL`, which may have an equals sign of its own."""
    replica, _, url = text.partition("=")
    if not url or "://" in replica or "?" in replica:
        return None, text
    return replica or None, url


def sample_gpus(sampler: GpuSampler, ingest: Ingest, monitor: Monitor) -> None:
    readings, now = sampler.read(), time.time_ns()
    if not readings:
        monitor.report_source(GPU_SOURCE, sampler.unavailable or "NVML gave no readings.")
        return
    records = [{"name": r.name, "series": r.series, "time_ns": now, "value": r.value} for r in readings]
    conditions = {"hardware": sampler.hardware} if sampler.hardware else {}
    rows = Rows(samples=pa.Table.from_pylist(records, SAMPLES), conditions=conditions)
    _commit(GPU_SOURCE, Decoded(rows), ingest, monitor)


def _scrape(scraper: Scraper, ingest: Ingest, monitor: Monitor) -> None:
    try:
        batch = scraper.poll()
    except TargetDownError as error:
        monitor.report_source(scraper.name, str(error))
        return
    if _commit(scraper.name, batch, ingest, monitor):
        scraper.acknowledge()  # only now does a probe's cursor move, so a refusal loses nothing


def _commit(name: str, batch: Decoded, ingest: Ingest, monitor: Monitor) -> bool:
    try:
        ingest.commit(batch)
    except RefusedError as error:
        monitor.report_source(name, f"What {name} gave was not stored: {error}")
        return False
    monitor.report_source(name)
    return True
