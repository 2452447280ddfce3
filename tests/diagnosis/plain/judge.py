"""Whether the product names what a draw holds."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np
import pyarrow as pa

from taillens_data.joins.arrays import with_column
from taillens_data.tables import Rows
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.slo import Metric
from tests.diagnosis.looped import at_client
from tests.diagnosis.pipeline import diagnose
from tests.diagnosis.plain.draws import Draw
from tests.diagnosis.plain.scrapes import to_rows, to_text
from tests.diagnosis.simulated import nanoseconds


class Grade(StrEnum):
    NAMED = "named"  # a right cause; of a healthy engine, no fault
    UNKNOWN = "unknown"
    WRONG = "wrong"  # with confidence: another fault, a fault on a healthy engine, or none on a faulty one


@dataclass(frozen=True)
class Judgement:
    grade: Grade
    right: bool  # named, or unknown where the product does not model what happened
    cause: str
    fault: bool
    text: str


def grade(causes: frozenset[str], cause: str, fault: bool) -> Grade:
    """`causes` are the right answers, and empty for a healthy engine."""
    if cause == "unexplained":
        return Grade.UNKNOWN
    right = fault and cause in causes if causes else not fault
    return Grade.NAMED if right else Grade.WRONG


def seen_by_client(draw: Draw, chunks: bool) -> Rows:
    table = at_client(draw.rows.requests)
    if chunks:
        gaps = [nanoseconds(np.diff(each.tokens_at)) for each in draw.workload.run(logged=True).results]
        table = with_column(table, "chunk_gaps_ns", pa.array(gaps, pa.list_(pa.int64())))
    return Rows(table)


def judge(draw: Draw, scrapes_s: float | None = None, client: str | None = None) -> Judgement:
    """From the spans; or from metrics alone, scraped that often; or from a client's "chunks" or "ends"."""
    engine = "sglang" if draw.engine_kind.startswith("sglang") else "vllm"
    rows = (
        draw.rows if scrapes_s is None else to_rows(to_text(draw.workload, engine=engine, every_s=scrapes_s))
    )
    rows = seen_by_client(draw, client == "chunks") if client else rows
    finding = diagnose(rows, AnalysisOptions(metric=Metric(draw.metric))).finding
    cause = str(finding.cause)
    given = grade(draw.causes, cause, finding.fault)
    right = given is Grade.NAMED or (given is Grade.UNKNOWN and cause in draw.causes)
    return Judgement(given, right, cause, finding.fault, finding.text)
