"""Files, folders and uploads to rows, with a report of what each file gave."""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from taillens_collectors.core import archives, folders, levels
from taillens_collectors.core.folders import Folder, Input, is_side_folder
from taillens_collectors.core.options import DEFAULTS, ReadOptions
from taillens_collectors.core.parts import Batch, Hold, Range, in_memory, joined
from taillens_collectors.core.sink import Sink
from taillens_collectors.core.source import SideFileError, Source, UnusableError
from taillens_collectors.formats import registry, tables
from taillens_collectors.open_traces import OpenTraces
from taillens_collectors.overlaps import without_repeats
from taillens_data.errors import InputError, quoted
from taillens_data.joins.arrays import distinct
from taillens_data.privacy.rows import DroppedKeys
from taillens_data.summaries import LoadSummary, what_they_show
from taillens_data.tables import ROW_GROUP_ROWS, Rows

Progress = Callable[[str, int, int], None]  # the file being read; bytes done and in all, over all files
BATCH_BYTES = 64 * 2**20
_BATCH_REQUESTS = 2 * ROW_GROUP_ROWS  # two of DuckDB's threads then write one each
_PART_ROWS = 100_000
_FIRST_ROWS_BYTES = 2**17
_DEEPEST_LEVEL = 4  # AIPerf's artifacts/MODEL/profile_runs/trial_0001/concurrency_4
_Outcomes = dict[Sink, str | InputError]  # each file's format, or why it was left out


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
    parts: tuple[Batch, ...]
    remarks: Rows  # the skipped records, the warnings and the conditions
    files: tuple[FileAccount, ...]
    summaries: tuple[LoadSummary, ...] = ()  # of the levels of a load test whose requests were not saved

    @classmethod
    def of(cls, rows: Rows) -> "Reading":
        """Rows that are in memory already, cut into parts."""
        parts = (
            Batch.of(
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
        """The rows in batches for the store, which leaves out repeated requests and steps itself."""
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


def read_paths(
    paths: Iterable[str | os.PathLike[str]],
    options: ReadOptions = DEFAULTS,
    progress: Progress | None = None,
    hold: Hold = in_memory,
) -> Reading:
    """Reads files, folders and archives as one run. `hold` keeps the rows."""
    return _Reader(options, progress, hold).read([folders.given(_checked(os.fspath(path))) for path in paths])


def read_uploads(
    uploads: Iterable[tuple[str, bytes]], options: ReadOptions = DEFAULTS, progress: Progress | None = None
) -> Reading:
    inputs = [Input(name, len(data), partial(io.BytesIO, data)) for name, data in uploads]
    return _Reader(options, progress, in_memory).read(inputs)


def column_names(name: str, data: bytes, options: ReadOptions = DEFAULTS) -> list[str]:
    """A table's column names, read from its first rows. A file in any other format has none."""
    with suppress(InputError):
        source = Source(io.BytesIO(data), Sink(name, DEFAULTS))
        files = [(name, data)]
        if archives.is_archive(source):
            files = [(each.name, each.open().read()) for each in folders.unpacked(source).files]
        names = (column for each in files for column in _table_columns(*each, options))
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


class _Reader:
    def __init__(self, options: ReadOptions, progress: Progress | None, hold: Hold) -> None:
        self._options, self._progress, self._hold = options, progress, hold
        self._done = self._total = 0
        self._traces = OpenTraces()
        self._warnings: list[str] = []  # of folders and archives

    def read(self, given: Sequence[Input | Folder]) -> Reading:
        if not given:
            raise InputError("No file was given; name at least one.")
        loose = Folder("", [each for each in given if isinstance(each, Input)], {})
        self._total = sum(file.size for file in loose.files)
        outcomes: _Outcomes = {}
        for each in sorted(given, key=lambda each: isinstance(each, Input) and loose.is_side_file(each)):
            if isinstance(each, Folder):
                outcomes |= self._folder(each)
            else:
                outcomes |= self._file(each, loose.is_side_file(each) and _has_levels(outcomes))
        self._traces.read_all()
        return _reading(outcomes, self._warnings, self._hold)

    def _folder(self, folder: Folder, depth: int = 0) -> _Outcomes:
        """Subfolders are often separate runs. So they are read only as the levels of a load test."""
        outcomes: _Outcomes = {}
        self._total += sum(file.size for file in folder.files)
        side_files = list(filter(folder.is_side_file, folder.files))
        for file in (each for each in folder.files if each not in side_files):
            outcomes |= self._file(file, only_testers=depth > 0)
        has_requests = any(part.requests for sink in outcomes for part in sink.parts())
        is_foreign = depth > 0 and outcomes and not _has_levels(outcomes)
        below: dict[str, _Outcomes] = {}
        for name, listing in folder.subfolders.items():
            if not (has_requests or is_foreign or depth == _DEEPEST_LEVEL or is_side_folder(name, True)):
                with suppress(OSError):
                    below[name] = self._folder(listing(), depth + 1)
        read = [name for name in below if _has_levels(below[name])]
        if 2 * len(read) < len(below):  # most subfolders hold something else, so this is no sweep
            read = []
        for name in read:
            outcomes |= below[name]
        of_load_test = _has_levels(outcomes)
        for file in side_files:
            outcomes |= self._file(file, of_load_test, only_testers=depth > 0)
        if of_load_test or not depth:
            unread = [each for each in folder.subfolders if each not in read]
            unread = [each for each in unread if not is_side_folder(each, of_load_test)]
            self._warnings += _subfolder_warnings(folder.name, bool(outcomes), unread)
        return outcomes

    def _file(self, file: Input, is_unneeded: bool = False, only_testers: bool = False) -> _Outcomes:
        sink, end = (
            Sink(file.name.encode(errors="replace").decode(), self._options, self._hold),
            self._done + file.size,
        )
        outcome: str | InputError
        try:
            if is_unneeded:
                raise SideFileError(f"{sink.name} is one of a load tester's side files, and is not needed.")
            with file.open() as stream:
                source = Source(stream, sink, partial(self._advance, sink), file.archive_budget)
                if not file.in_folder and archives.is_archive(source):
                    unpacked = folders.unpacked(source)
                    self._warnings += sink.remarks().warnings
                    return self._folder(unpacked)
                outcome = registry.read(source, sink, only_testers)
        except OSError as error:
            raise folders.unreadable(file.name, error) from None
        except MemoryError:
            raise InputError(f"{file.name} does not fit in memory; split it, or allow more memory.") from None
        except InputError as error:
            may_be_left_out = UnusableError if file.in_folder else SideFileError
            if not only_testers and not isinstance(error, may_be_left_out):
                raise
            outcome = error
        self._advance(sink, max(end - self._done, 0))
        self._traces.take(sink)
        return {sink: outcome}

    def _advance(self, sink: Sink, size: int) -> None:
        self._done += size
        self._traces.read_idle(sink)
        if self._progress:
            self._progress(sink.name, min(self._done, self._total), self._total)


def _has_levels(outcomes: _Outcomes) -> bool:
    return any(sink.levels() for sink, outcome in outcomes.items() if isinstance(outcome, str))


def _subfolder_warnings(folder: str, has_files: bool, subfolders: list[str]) -> list[str]:
    folder = folder.encode(errors="replace").decode()
    names = quoted(subfolders)
    if not has_files:
        advice = f"give one of its subfolders ({names})" if subfolders else "check the path"
        raise InputError(f"{folder} holds no files of its own; {advice}.")
    return [f"{folder}: its subfolders were not read ({names}); give one by itself."] if subfolders else []


def _reading(outcomes: _Outcomes, of_folders: list[str], hold: Hold) -> Reading:
    every, remarks, accounts, problems, local = list[Batch](), [], [], [], []
    tables_read: list[list[Batch]] = []
    noted: dict[str, list[str]] = {}
    dropped_keys, sinks = DroppedKeys(), list(outcomes)
    of_levels, summaries = levels.arrange_levels(
        [each for each in sinks if isinstance(outcomes[each], str)], hold
    )
    for sink, outcome in outcomes.items():
        if isinstance(outcome, InputError):
            problems.append(str(outcome))
            if not (of_levels and isinstance(outcome, SideFileError)):
                remarks.append(Rows(warnings=(f"Left out: {outcome}",)))
            accounts.append(FileAccount(sink.name, None, notes=(str(outcome),)))
            continue
        parts, repeats = of_levels.get(sink, sink.parts()), 0
        if note := dropped_keys.note(sink.privacy.dropped):
            sink.note(note)
        said = sink.remarks()
        if sink.column_names:
            tables_read.append(parts := without_repeats(parts, tables_read, hold))
            repeats = _counts(sink.parts())[0] - _counts(parts)[0]
        counts = _counts(parts)
        if repeats:
            warning = (
                f"{sink.name}: {repeats:,} of its requests are in an earlier file too, and were counted once."
            )
            said = replace(said, warnings=(*said.warnings, warning))
        if not any(counts) and not sink.shares_traces and not repeats and sink not in of_levels:
            problems.insert(0, _nothing_found(sink, outcome))
            said = replace(said, warnings=(problems[0],))
        if sink.local_times and sink.options.time_zone is None and not counts[0]:
            local.append((sink.name, joined(part.sample_times for part in parts)))
        every += parts
        notes = tuple(warning.removeprefix(f"{sink.name}: ") for warning in said.warnings)
        if sink in of_levels:  # a sweep's files give the same notes
            said = replace(said, warnings=())
            for note in notes:
                noted.setdefault(note, []).append(sink.name)
        remarks.append(said)
        accounts.append(FileAccount(sink.name, outcome, *counts, said.skipped, notes))
    if len(problems) == len(sinks):
        others = f" Nor was anything found in {len(problems) - 1} more." if len(problems) > 1 else ""
        raise InputError(" ".join([problems[0] + others, *of_folders]))
    arrivals = joined(part.arrivals for part in every)
    warnings = [_zone_warning(name, times, arrivals) for name, times in local]
    for note, (first, *more) in noted.items():
        warnings.append(f"{first}, and {len(more)} more like it: {note}" if more else f"{first}: {note}")
    warnings.append(what_they_show(summaries))
    if (key := sinks[0].options.replica_from) and not any(sink.has_replica_key for sink in sinks):
        warnings.append(
            f"No span or column has {key!r}, so --replica-from changed nothing; check its spelling."
        )
    said = Rows.concat(
        [Rows(warnings=tuple(of_folders)), *remarks, Rows(warnings=tuple(filter(None, warnings)))]
    )
    accounts += [FileAccount("Folder", None, notes=(text,)) for text in of_folders]
    return Reading(tuple(every), said, tuple(accounts), tuple(summaries))


def _counts(parts: Sequence[Batch]) -> tuple[int, int, int]:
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
