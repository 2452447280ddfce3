"""Runs a question on a trace."""

from taillens.loading import Trace
from taillens_diagnosis import diagnose
from taillens_diagnosis.ledger.ledger import Ledger, build_ledger
from taillens_diagnosis.question import Question
from taillens_diagnosis.selection import select
from taillens_diagnosis.study import Study


def study(trace: Trace, question: Question) -> Study:
    return diagnose.study(trace.rows, question)


def ledger(
    trace: Trace, question: Question, replica: str | None = None, around_ns: int | None = None
) -> Ledger:
    """Single requests: all the selected ones, or at least those of one replica around one moment."""
    return build_ledger(trace.rows, select(trace.rows, question), question, replica)
