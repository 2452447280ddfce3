"""The folder that a run writes. Each request is flushed as it ends, so even a killed run can be read."""

import gzip
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec

from taillens_collectors.core.signals import is_known
from taillens_data.errors import InputError
from taillens_data.privacy.rows import Filter

REQUESTS, SCRAPES = "requests.jsonl", "metrics.prom.gz"
_SAMPLE = re.compile(r"^([A-Za-z_:][\w:.]*)(\{.*\})?[ \t]+(\S+)", re.MULTILINE)
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


def check_unused(path: Path) -> None:
    """All of a folder's files are read as one run, so two runs cannot share one."""
    with _writing(path):
        if path.exists() and any(not each.name.startswith(".") for each in path.iterdir()):
            raise InputError(f"{path} is not empty: give another --out, or delete that one.")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path} cannot be written ({error.strerror}): give another --out.") from None


def _stored_label(pair: re.Match[str]) -> str:
    return f'{pair[1]}="{Filter().label(pair[1], pair[2])}"'


class Folder:
    def __init__(self, path: Path) -> None:
        self._path, self._files = path, ExitStack()
        self._scrapes: gzip.GzipFile | None = None
        with _writing(path):
            path.mkdir(parents=True, exist_ok=True)
            self._requests = self._files.enter_context((path / REQUESTS).open("xb"))

    def add(self, record: msgspec.Struct) -> None:
        with _writing(self._path):
            self._requests.write(msgspec.json.encode(record) + b"\n")
            self._requests.flush()

    def add_scrape(self, page: bytes, time_ns: int) -> bool:
        """Keeps the metrics that taillens reads. Returns whether there were any."""
        samples = _SAMPLE.findall(page.decode(errors="replace"))
        kept = [
            f"{name}{_LABEL.sub(_stored_label, labels)} {value} {time_ns // 10**6}\n"
            for name, labels, value in samples
            if is_known(name)
        ]
        if kept:
            with _writing(self._path):
                self._scrapes = self._scrapes or self._files.enter_context(
                    gzip.GzipFile(self._path / SCRAPES, "xb")
                )
                self._scrapes.write("".join(kept).encode())
                self._scrapes.flush()
        return bool(kept)

    def close(self) -> None:
        with _writing(self._path):
            self._files.close()
