"""The diagnosis of rows that are in memory."""

from taillens_diagnosis import diagnose as diagnosis
from taillens_diagnosis.table import export
from taillens_diagnosis.table.dataset import Dataset


def analyze(rows, options):
    return diagnosis.analyze(Dataset(rows), options)


def diagnose(rows, options):
    return diagnosis.diagnose(Dataset(rows), options)


def request_table(rows, options):
    dataset = Dataset(rows)
    [table] = export.request_tables(dataset.ledger(dataset.select(options), options), options.metric)
    return table
