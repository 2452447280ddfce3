"""The product's own pipeline, on rows that are in memory."""

from taillens.query import evidence
from taillens.query.dataset import Dataset


def analyze(rows, options):
    return evidence.analyze(Dataset(rows), options)


def diagnose(rows, options):
    return evidence.diagnosis(Dataset(rows), options)
