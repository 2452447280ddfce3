"""Where a reader puts what it finds in one file or one export."""

from collections import Counter
from hashlib import blake2b
from itertools import pairwise

import msgspec

from taillens_collectors.core.limits import Budget
from taillens_collectors.core.options import ReadOptions
from taillens_collectors.core.parts import Batch, Hold, in_memory
from taillens_collectors.core.records import Request, Sample, Step, plain_table, requests_table
from taillens_collectors.core.spans import Attributes, ResourceInfo, Span, placeholder
from taillens_data.conditions import merged_conditions
from taillens_data.privacy.rows import Filter
from taillens_data.privacy.text import without_addresses
from taillens_data.summaries import LoadSummary
from taillens_data.tables import SAMPLES, STEPS, Outcome, Rows

_TRACE_ID_BYTES = 16
NO_OUTPUT = "no output"
_BATCH = 4096  # few enough to be turned into columns while still in the CPU's cache


class Sink:
    def __init__(self, name: str, options: ReadOptions, hold: Hold = in_memory) -> None:
        self.name = name
        self.options = options
        self.privacy = Filter(options.labels, options.replica_from)
        self.budget = Budget(name)  # without a limit, until a file is opened
        self.conditions: dict[str, str] = {}
        self.unassembled: list[Span] = []  # spans that can be read only with the rest of their trace
        self.span_names = Counter[str]()
        self.rejected = 0  # the skipped records that were malformed, not merely irrelevant
        self.has_replica_key = False  # whether `options.replica_from` was found
        self.shares_traces = False  # whether its spans are in the trace of a request in another file
        self.local_times = False  # whether times had no zone
        self.column_names: list[str] = []  # of a table
        self.names_only = False  # whether a table's rows are not wanted
        self._notes: list[str] = []
        self._skipped = Counter[str]()
        self._first_skipped: dict[str, str] = {}
        self._requests: list[Request] = []
        self._steps: list[Step] = []
        self._samples: list[Sample] = []
        self._hold = hold
        self._parts: list[Batch] = []
        self._levels: list[tuple[LoadSummary, int]] = []  # each with the place of its first part
        self._digest = b""
        self._origin = ResourceInfo({}, options)

    def origin(self, resource: Attributes) -> ResourceInfo:
        if resource is not self._origin.resource:
            self._origin = ResourceInfo(resource, self.options)
            self.conditions = merged_conditions(self.conditions, self._origin.conditions)
        return self._origin

    def add_request(self, request: Request) -> None:
        if not request.span_id:
            self._derive_key(request)
        self._requests.append(request)
        if len(self._requests) >= _BATCH:
            self._flush()

    def begin_level(self, stated: LoadSummary) -> None:
        """The requests that follow, if any, are one level of a load test."""
        self._levels.append((stated, len(self.parts())))

    def before_levels(self) -> list[Batch]:
        """The rows that belong to no level, such as an engine's in a log that has a tester's summary too."""
        return self._parts[: self._levels[0][1]]

    def levels(self) -> list[tuple[LoadSummary, list[Batch]]]:
        edges = pairwise([*(start for _, start in self._levels), len(self.parts())])
        return [
            (stated, self._parts[slice(*edge)]) for (stated, _), edge in zip(self._levels, edges, strict=True)
        ]

    def add_tested(self, request: Request, *, has_tokens: bool, **unkeyed: object) -> None:
        """Adds a load tester's request. An empty answer, which they call a success, counts as failed.

        The `unkeyed` columns are left out of its key, so that it matches the rows that 0.1.0 stored.
        """
        self._derive_key(request)
        request = msgspec.structs.replace(request, attributes=[], **unkeyed)
        if request.outcome == Outcome.COMPLETED and not has_tokens:
            request.outcome, request.finish_reason = Outcome.FAILED, NO_OUTPUT
            request.e2e_ns = request.ttft_ns = request.output_tokens = None
        if request.finish_reason == NO_OUTPUT:
            self.note("requests that it calls successful but that returned no token are counted as failed.")
        self.add_request(request)

    def add_served(self, request: Request, span: Span) -> None:
        """A request that is one span, which may have a gateway's above it."""
        self.add_request(request)
        if span.parent_id:
            self.unassembled.append(placeholder(request, span))

    def add_step(self, step: Step) -> None:
        self._steps.append(step)
        if len(self._steps) >= _BATCH:
            self._flush()

    def add_sample(self, sample: Sample) -> None:
        self._samples.append(sample)
        if len(self._samples) >= _BATCH:
            self._flush()

    def add_rows(self, rows: Rows) -> None:
        """For a reader that makes whole columns."""
        self.budget.spend("rows", len(rows.requests) + len(rows.steps) + len(rows.samples))
        kept = self.privacy.rows(rows, from_table=bool(self.column_names))
        self._parts.append(Batch.of(kept, self._hold))

    def skip(self, what: str, place: str = "", count: int = 1) -> None:
        """Leave records out. `what` completes "Skipped 3 × ..."."""
        self._skipped[what] += count
        self._first_skipped.setdefault(what, place)

    def reject(self, what: str, place: str = "", count: int = 1) -> None:
        self.rejected += count
        self.skip(what, place, count)

    def note(self, sentence: str) -> None:
        if sentence not in self._notes:
            self._notes.append(sentence)

    def notes(self) -> list[str]:
        skips = []
        for what, times in self._skipped.items():
            place = self._first_skipped[what]
            where = f" ({'first at' if times > 1 else 'at'} {place})" if place else ""
            skips.append(f"skipped {times:,} × {what}{where}.")
        return [without_addresses(note) for note in (*self._notes, *skips)]

    def parts(self) -> list[Batch]:
        """All rows so far."""
        self._flush()
        return self._parts

    def remarks(self) -> Rows:
        """The count of skipped records, the warnings and the conditions, without any rows."""
        warnings = tuple(f"{self.name}: {note}" for note in self.notes())
        conditions = self.privacy.conditions(self.conditions)
        return Rows(skipped=self._skipped.total(), warnings=warnings, conditions=conditions)

    def rows(self) -> Rows:
        return Rows.concat([*(part.read() for part in self.parts()), self.remarks()])

    def _flush(self) -> None:
        if self._requests or self._steps or self._samples:
            steps, samples = plain_table(self._steps, STEPS), plain_table(self._samples, SAMPLES)
            self.add_rows(Rows(requests_table(self._requests), steps, samples))
            self._requests, self._steps, self._samples = [], [], []

    def _derive_key(self, request: Request) -> None:
        """A hash of the content, so that importing a file again, or after it grew, adds nothing.

        Rows without an id and a time can be equal, so their hash is chained to the previous row's.
        """
        before = b"" if request.request_id and request.arrival_ns is not None else self._digest
        self._digest = digest = blake2b(before + msgspec.msgpack.encode(request), digest_size=24).digest()
        request.trace_id, request.span_id = digest[:_TRACE_ID_BYTES].hex(), digest[_TRACE_ID_BYTES:].hex()
        request.request_id = request.request_id or request.span_id
