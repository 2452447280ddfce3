"""The whole answer for rows that are in memory: a summary, then a share for each replica."""

from taillens_data.tables import Rows
from taillens_diagnosis.ledger.ledger import by_replica
from taillens_diagnosis.ledger.share import Cuts, share_of
from taillens_diagnosis.question import Question
from taillens_diagnosis.results import Diagnosis
from taillens_diagnosis.selection import select
from taillens_diagnosis.study import Study, conclude
from taillens_diagnosis.summary import summarize


def diagnose(rows: Rows, question: Question) -> Diagnosis:
    return study(rows, question).diagnosis


def study(rows: Rows, question: Question) -> Study:
    selection = select(rows, question)
    summary = summarize(rows, selection, question)
    cuts = Cuts.of(selection, question.percentile)
    shares = (share_of(own, question, cuts) for own, _ in by_replica(rows, selection))
    return conclude(question, selection, summary, [share for share in shares if share])
