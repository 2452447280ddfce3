"""The files and subfolders of a folder, on disk or in an archive."""

import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from pathlib import Path, PurePath
from typing import BinaryIO

from taillens_collectors.core import archives
from taillens_collectors.core.limits import Budget
from taillens_collectors.core.source import Source
from taillens_data.errors import InputError

# What load testers write beside their results: prompts, settings, plots and the same figures again.
_SIDE_FILE = re.compile(
    r"(?:inputs|outputs|run_config|phase_manifest|validation|warmup|profile_export|.*\.pytorch|.*_timeslices"
    r"|(?:summary|adapter_.*|.*_session)_lifecycle_metrics|.*_prometheus_metrics)\.json"
    r"|.*(?:_timeslices|server_metrics(?:_export)?)\.(?:csv|parquet)|.*_(?:raw|network_latency)\.jsonl"
    r"|(?:config|benchmarks|inference-perf\..*)\.yaml|.*\.(?:html|png)|aiperf\.log"
)
# "truth" is where a lab run keeps what was planted.
_SIDE_FOLDERS = ("truth", "logs", "plots", "phases", "aggregate", "sweep_aggregate")


@dataclass(frozen=True)
class Input:
    name: str
    size: int
    open: Callable[[], BinaryIO]
    in_folder: bool = False  # or in an archive
    archive_budget: Budget | None = None

    @property
    def plain_name(self) -> str:
        return PurePath(self.name).name.removesuffix(".gz").removesuffix(".zst")


@dataclass(frozen=True)
class Folder:
    name: str
    files: Sequence[Input]
    subfolders: Mapping[str, Callable[[], "Folder"]]  # each is listed only if it is wanted

    def is_side_file(self, file: Input) -> bool:
        """AIPerf's totals of the server's metrics count as a side file if it saved every scrape too."""
        name = file.plain_name
        if "server_metrics" in name and any(each.plain_name == f"{name}l" for each in self.files):
            return True
        return bool(_SIDE_FILE.fullmatch(name))


def is_side_folder(name: str, of_load_test: bool) -> bool:
    return name in (_SIDE_FOLDERS if of_load_test else _SIDE_FOLDERS[:1])


def given(path: Path) -> Input | Folder:
    try:
        return _on_disk(path) if path.is_dir() else _file(path, in_folder=False)
    except OSError as error:
        raise unreadable(str(path), error) from None


def _file(path: Path, in_folder: bool) -> Input:
    return Input(str(path), path.stat().st_size, lambda: path.open("rb"), in_folder)


def _on_disk(path: Path) -> Folder:
    names = _in_order(each.name for each in path.iterdir() if not archives.is_hidden(each.name))
    entries = [path / name for name in names]
    subfolders = {each.name: partial(_on_disk, each) for each in entries if each.is_dir()}
    return Folder(str(path), [_file(each, in_folder=True) for each in entries if each.is_file()], subfolders)


def unpacked(source: Source) -> Folder:
    members = archives.unpack(source)

    def folder(top: tuple[str, ...]) -> Folder:
        names = {path[len(top)] for path in members if path[: len(top)] == top and path != top}
        files, subfolders = [], {}
        for name in _in_order(names):
            if (data := members.get((*top, name))) is None:
                subfolders[name] = partial(folder, (*top, name))
            else:
                path = "/".join([source.name, *top, name])
                files.append(Input(path, len(data), partial(io.BytesIO, data), True, source.budget))
        return Folder("/".join([source.name, *top]), files, subfolders)

    # Archives often wrap the folder in others that hold nothing else.
    by_depth = zip(*(path[:-1] for path in members), strict=False)
    wrappers = tuple(names[0] for names in takewhile(lambda names: len(set(names)) == 1, by_depth))
    return replace(folder(wrappers), name=source.name)


def _in_order(names: Iterable[str]) -> list[str]:
    """Numbers are sorted by value, so that stage_2 comes before stage_10."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))


def unreadable(name: str, error: OSError) -> InputError:
    return InputError(
        f"{name} cannot be read ({error.strerror or error}); check the path and its permissions."
    )
