"""A real Prometheus or VictoriaMetrics on a free loopback port."""

import gzip
import json
import os
import re
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.app.servers import wait_for


def program(name, package="prometheus"):
    if (found := shutil.which(name)) is None:
        missing = f"{name} is not installed; on Debian: apt-get install {package}"
        (pytest.fail if os.environ.get("TAILLENS_REQUIRE_PROMETHEUS") else pytest.skip)(missing)
    return found


def backfill(folder, *scrape_files):
    """From gzipped Prometheus text with a time on each line."""
    lines = [
        line for file in scrape_files for line in gzip.decompress(file.read_bytes()).decode().splitlines()
    ]
    pairs = (line.rpartition(" ")[::2] for line in lines if not line.startswith("#"))
    # promtool cuts a time in seconds down to whole milliseconds, so half of one keeps it from losing one.
    text = "".join(f"{sample} {ms[:-3]}.{ms[-3:]}5\n" for sample, ms in pairs)
    (folder / "scrapes.txt").write_text(f"{text}# EOF\n")
    command = ["tsdb", "create-blocks-from", "openmetrics", folder / "scrapes.txt", folder / "tsdb"]
    subprocess.run([program("promtool"), *command], check=True, capture_output=True)


@contextmanager
def prometheus(folder, *flags, config=None, prefix=""):
    """Gives its URL. `config` is what prometheus.yml would hold."""
    (folder / "prometheus.yml").write_text(json.dumps(config or {}))
    log = folder / "prometheus.log"
    command = [program("prometheus"), f"--config.file={folder / 'prometheus.yml'}", *flags]
    command += [f"--storage.tsdb.path={folder / 'tsdb'}", "--storage.tsdb.retention.time=100y"]
    command += ["--web.listen-address=127.0.0.1:0", f"--web.route-prefix={prefix or '/'}"]
    with log.open("w") as output, subprocess.Popen(command, stderr=output) as process:
        try:
            address = wait_for(lambda: re.search(r"127\.0\.0\.1:[1-9]\d*", log.read_text()) or process.poll())
            assert process.poll() is None, log.read_text()
            url = f"http://{address[0]}{prefix}"
            wait_for(lambda: httpx.get(f"{url}/-/ready", trust_env=False).status_code == 200)
            yield url
        finally:
            process.kill()


@contextmanager
def victoria_metrics(folder, text):
    """Gives its URL once it can be asked for all of `text`, which has a time on each line."""
    with socket.create_server(("127.0.0.1", 0)) as free:  # it does not say which port 0 gave it
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [program("victoria-metrics", "victoria-metrics"), f"-httpListenAddr={address}"]
    command += [f"-storageDataPath={folder / 'victoria'}", "-retentionPeriod=100y"]
    log, lines = folder / "victoria.log", text.splitlines()

    def is_stored():
        http.get("/internal/force_flush")
        exported = http.get("/api/v1/export", params={"match[]": '{__name__!=""}'}).text.splitlines()
        return sum(len(json.loads(each)["values"]) for each in exported) == len(lines)

    with (
        log.open("w") as output,
        subprocess.Popen(command, stderr=output) as process,
        httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=60) as http,
    ):
        try:
            wait_for(lambda: _answers(http) or process.poll())
            assert process.poll() is None, log.read_text()
            http.post("/api/v1/import/prometheus", content=text).raise_for_status()
            wait_for(is_stored)
            yield f"http://{address}"
        finally:
            process.kill()


def _answers(http):
    with suppress(httpx.ConnectError):
        return http.get("/health").is_success
