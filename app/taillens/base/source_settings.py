"""The `[sources]` section of the settings: where a server's live data comes from."""

from taillens.base.sections import Seconds, Section


class Sources(Section, frozen=True):
    run: str = "live"
    replica_from: str | None = None
    labels: tuple[str, ...] = ()
    scrape: tuple[str, ...] = ()
    scrape_interval_s: Seconds = 1.0
    prometheus: str | None = None
    selector: str | None = None
    prometheus_interval_s: Seconds = 15.0
    prometheus_backfill_s: Seconds = 900.0
    gpu: bool = False
    gpu_interval_s: Seconds = 0.5
