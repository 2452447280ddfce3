"""Files, folders and uploads to rows, with a report of what each file gave."""

import io
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import BinaryIO

from taillens_collectors.core import archives
from taillens_collectors.core.limits import Budget
from taillens_collectors.core.options import DEFAULTS, ReadOptions
from taillens_collectors.core.parts import Hold, Part, Range, in_memory, joined
from taillens_collectors.core.sink import Sink
from taillens_collectors.core.source import Source, UnusableError
from taillens_collectors.formats import registry, tables
from taillens_collectors.open_traces import OpenTraces
from taillens_collectors.overlaps import without_repeats
from taillens_data.errors import InputError
from taillens_data.joins.arrays import distinct
from taillens_data.privacy.rows import DroppedKeys
from taillens_data.summaries import LoadSummary
from taillens_data.tables import ROW_GROUP_ROWS, Rows

Progress = Callable[[str, int, int], None]  # the file being read; bytes done and in all, over all files
BATCH_BYTES = 64 * 2**20
_BATCH_REQUESTS = 2 * ROW_GROUP_ROWS  # two of DuckDB's threads then write one each
_PART_ROWS = 100_000
_FIRST_ROWS_BYTES = 2**17


@dataclass(frozen=True)
class FileAccount:
    name: str
    format: str | None  # None for a file that was left out
    requests: int = 0
    steps: int = 0
    samples: int = 0
    skipped: int = 0
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Reading:
    parts: tuple[Part, ...]
    remarks: Rows  # the skipped records, the warnings and the conditions
    files: tuple[FileAccount, ...]
    summaries: tuple[LoadSummary, ...] = ()  # of the levels of a load test whose requests were not saved

    @classmethod
    def of(cls, rows: Rows) -> "Reading":
        """Rows that are in memory already, cut into parts."""
        parts = (
            Part.of(
                Rows(**{name: getattr(rows, name)[start : start + _PART_ROWS].combine_chunks()}), in_memory
            )
            for name in ("requests", "steps", "samples")
            for start in range(0, len(getattr(rows, name)), _PART_ROWS)
        )
        return cls(
            tuple(parts), Rows(skipped=rows.skipped, warnings=rows.warnings, conditions=rows.conditions), ()
        )

    @cached_property
    def rows(self) -> Rows:
        """All of them, in memory."""
        rows = Rows.concat([_together(part.read() for part in self.parts), self.remarks])
        requests, steps = (
            distinct(rows.requests, ["trace_id", "span_id"]),
            distinct(rows.steps, ["replica", "step_id"]),
        )
        return replace(rows, requests=requests, steps=steps)

    def batches(self) -> Iterator[Rows]:
        """For the store, which leaves out repeated requests and steps itself."""
        held, size = list[Rows](), 0
        for number, part in enumerate(self.parts, 1):
            held, size = [*held, part.read()], size + part.bytes
            if number == len(self.parts):
                yield _together(held)
            elif size >= BATCH_BYTES or sum(len(each.requests) for each in held) >= _BATCH_REQUESTS:
                rows = _together(held)
                held, size = [Rows(rows.requests[_BATCH_REQUESTS:])], 0
                yield replace(rows, requests=rows.requests[:_BATCH_REQUESTS])


def _together(parts: Iterable[Rows]) -> Rows:
    rows = Rows.concat(parts)
    return replace(rows, samples=distinct(rows.samples, ["replica", "name", "series", "time_ns", "bound"]))


@dataclass(frozen=True)
class _Input:
    name: str
    size: int
    open: Callable[[], BinaryIO]
    in_folder: bool = False  # or in an archive
    archive_budget: Budget | None = None


def read_paths(
    paths: Iterable[str | os.PathLike[str]],
    options: ReadOptions = DEFAULTS,
    progress: Progress | None = None,
    hold: Hold = in_memory,
) -> Reading:
    """Reads files, and the own files of folders and archives, as one run. `hold` keeps the rows."""
    warnings: list[str] = []
    inputs = [item for path in paths for item in _inputs(_checked(os.fspath(path)), warnings)]
    return _read(inputs, warnings, options, progress, hold)


def read_uploads(
    uploads: Iterable[tuple[str, bytes]], options: ReadOptions = DEFAULTS, progress: Progress | None = None
) -> Reading:
    inputs = [_Input(name, len(data), partial(io.BytesIO, data)) for name, data in uploads]
    return _read(inputs, [], options, progress, in_memory)


def column_names(name: str, data: bytes, options: ReadOptions = DEFAULTS) -> list[str]:
    """For choosing a mapping, from a table's first rows alone. A file in any other format has none."""
    with suppress(InputError):
        source = Source(io.BytesIO(data), Sink(name, DEFAULTS))
        files = archives.unpack(source)[0] if archives.is_archive(source) else {name: data}
        names = (column for each in files.items() for column in _table_columns(*each, options))
        return list(dict.fromkeys(names))
    return []


def _table_columns(name: str, data: bytes, options: ReadOptions) -> list[str]:
    sink = Sink(name, options)
    sink.names_only = True
    with suppress(InputError):
        is_workbook = data.startswith(archives.ZIP_MAGIC)
        registry.read(Source(io.BytesIO(data if is_workbook else data[:_FIRST_ROWS_BYTES]), sink), sink)
    return list(filter(None, sink.column_names or tables.parquet_columns(data)))


def _checked(path: str) -> Path:
    if not path or "\0" in path:  # an unset shell variable would otherwise mean the current folder
        raise InputError(f"{path!r} is not a path; name a file or a folder.")
    if path.startswith(("http://", "https://")):
        raise InputError(f"{path} is a URL; save it to a file, or poll it with `taillens serve --scrape`.")
    return Path("/dev/stdin" if path == "-" else path)


def _inputs(path: Path, warnings: list[str]) -> list[_Input]:
    try:
        in_folder = path.is_dir()
        files = [path]
        if in_folder:
            entries = sorted(each for each in path.iterdir() if not each.name.startswith("."))
            files = [each for each in entries if each.is_file()]
            subfolders = [each.name for each in entries if each.is_dir()]
            warnings += _subfolder_warnings(str(path), bool(files), subfolders)
        return [_Input(str(file), file.stat().st_size, partial(_open, file), in_folder) for file in files]
    except OSError as error:
        raise _unreadable(str(path), error) from None


def _members(source: Source, warnings: list[str]) -> list[_Input]:
    files, subfolders = archives.unpack(source)
    warnings += _subfolder_warnings(source.name, bool(files), subfolders)
    return [
        _Input(f"{source.name}/{name}", len(data), partial(io.BytesIO, data), True, source.budget)
        for name, data in files.items()
    ]


def _subfolder_warnings(folder: str, has_files: bool, subfolders: list[str]) -> list[str]:
    """Subfolders are often separate runs, so they are never read together."""
    folder = folder.encode(errors="replace").decode()
    names = ", ".join(map(repr, subfolders[:8])) + (", …" if len(subfolders) > 8 else "")
    if not has_files:
        advice = f"give one of its subfolders ({names})" if subfolders else "check the path"
        raise InputError(f"{folder} holds no files of its own; {advice}.")
    unread = set(subfolders) - {"truth"}  # where a lab run keeps what was planted
    return [f"{folder}: its subfolders were not read ({names}); give one by itself."] * bool(unread)


def _open(path: Path) -> BinaryIO:
    return path.open("rb")


def _unreadable(name: str, error: OSError) -> InputError:
    return InputError(
        f"{name} cannot be read ({error.strerror or error}); check the path and its permissions."
    )


def _read(
    inputs: Sequence[_Input], warnings: list[str], options: ReadOptions, progress: Progress | None, hold: Hold
) -> Reading:
    if not inputs:
        raise InputError("No file was given; name at least one.")
    done, total = 0, sum(item.size for item in inputs)
    traces = OpenTraces()

    def advance(sink: Sink, size: int) -> None:
        nonlocal done
        done += size
        traces.read_idle(sink)
        if progress:
            progress(sink.name, min(done, total), total)

    sinks: list[Sink] = []
    outcomes: list[str | UnusableError] = []
    waiting = deque(inputs)
    while waiting:
        item = waiting.popleft()
        sink, end = Sink(item.name.encode(errors="replace").decode(), options, hold), done + item.size
        try:
            with item.open() as stream:
                source = Source(stream, sink, partial(advance, sink), item.archive_budget)
                if not item.in_folder and archives.is_archive(source):
                    members = _members(source, warnings)
                    waiting.extendleft(reversed(members))
                    total += sum(member.size for member in members)
                    warnings += sink.remarks().warnings
                    continue
                outcomes.append(registry.read(source, sink))
        except OSError as error:
            raise _unreadable(item.name, error) from None
        except MemoryError:
            raise InputError(f"{item.name} does not fit in memory; split it, or allow more memory.") from None
        except UnusableError as error:
            if not item.in_folder:
                raise
            outcomes.append(error)
        sinks.append(sink)
        advance(sink, max(end - done, 0))
        traces.take(sink)
    traces.read_all()
    return _reading(sinks, outcomes, warnings, hold)


def _reading(
    sinks: list[Sink], outcomes: list[str | UnusableError], of_folders: list[str], hold: Hold
) -> Reading:
    every, remarks, accounts, problems, local = list[Part](), [], [], [], []
    tables_read: list[list[Part]] = []
    dropped_keys = DroppedKeys()
    for sink, outcome in zip(sinks, outcomes, strict=True):
        if isinstance(outcome, UnusableError):
            problems.append(str(outcome))
            remarks.append(Rows(warnings=(f"Left out: {outcome}",)))
            accounts.append(FileAccount(sink.name, None, notes=(str(outcome),)))
            continue
        parts = sink.parts()
        if note := dropped_keys.note(sink.privacy.dropped):
            sink.note(note)
        said = sink.remarks()
        if sink.column_names:
            tables_read.append(parts := without_repeats(parts, tables_read, hold))
        counts = _counts(parts)
        if repeats := _counts(sink.parts())[0] - counts[0]:
            warning = (
                f"{sink.name}: {repeats:,} of its requests are in an earlier file too, and were counted once."
            )
            said = replace(said, warnings=(*said.warnings, warning))
        if not any(counts) and not sink.shares_traces and not repeats:
            problems.insert(0, _nothing_found(sink, outcome))
            said = replace(said, warnings=(problems[0],))
        if sink.local_times and sink.options.time_zone is None and not counts[0]:
            local.append((sink.name, joined(part.sample_times for part in parts)))
        every += parts
        remarks.append(said)
        notes = tuple(warning.removeprefix(f"{sink.name}: ") for warning in said.warnings)
        accounts.append(FileAccount(sink.name, outcome, *counts, said.skipped, notes))
    if len(problems) == len(sinks):
        others = f" Nor was anything found in {len(problems) - 1} more." if len(problems) > 1 else ""
        raise InputError(" ".join([problems[0] + others, *of_folders]))
    arrivals = joined(part.arrivals for part in every)
    warnings = [_zone_warning(name, times, arrivals) for name, times in local]
    if (key := sinks[0].options.replica_from) and not any(sink.has_replica_key for sink in sinks):
        warnings.append(
            f"No span or column has {key!r}, so --replica-from changed nothing; check its spelling."
        )
    said = Rows.concat(
        [Rows(warnings=tuple(of_folders)), *remarks, Rows(warnings=tuple(filter(None, warnings)))]
    )
    accounts += [FileAccount("Folder", None, notes=(text,)) for text in of_folders]
    return Reading(tuple(every), said, tuple(accounts))


def _counts(parts: Sequence[Part]) -> tuple[int, int, int]:
    return sum(p.requests for p in parts), sum(p.steps for p in parts), sum(p.samples for p in parts)


def _nothing_found(sink: Sink, format_name: str) -> str:
    notes = "".join(f" {note[0].upper()}{note[1:]}" for note in sink.notes())
    if not sink.span_names:
        return f"{sink.name}: read as {format_name}, it gave no request or sample; check the export.{notes}"
    names = ", ".join(f"{name[:60]!r} × {times}" for name, times in sink.span_names.most_common(5))
    return (
        f"{sink.name}: it has no inference request among its spans ({names}); "
        f"export the engine's own spans, such as vLLM's llm_request.{notes}"
    )


def _zone_warning(name: str, log: Range, run: Range) -> str | None:
    """A log in local time that misses the requests altogether was probably written in another zone."""
    if log is None or run is None or (log[0] <= run[1] and run[0] <= log[1]):
        return None
    hours = round((sum(log) - sum(run)) / 2 / 1800e9) / 2
    if not 0 < abs(hours) <= 14:
        return None
    offset = f"{'-' if hours < 0 else '+'}{int(abs(hours)):02d}:{int(abs(hours) % 1 * 60):02d}"
    return (
        f"{name}: its times have no zone and, read as UTC, miss the requests by {abs(hours):g} h; "
        f"if it is from the same run, give --time-zone={offset}."
    )
