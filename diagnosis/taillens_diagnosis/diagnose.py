"""The whole answer for one run."""

from taillens_data.tables import Rows
from taillens_diagnosis.question import Question
from taillens_diagnosis.results import Summary
from taillens_diagnosis.selection import select
from taillens_diagnosis.summary import summarize


def diagnose(rows: Rows, question: Question) -> Summary:
    return summarize(rows, select(rows, question), question)
