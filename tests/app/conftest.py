import sys
from dataclasses import dataclass

import pytest

from taillens.cli import main
from taillens_data import database


@dataclass(frozen=True)
class Done:
    status: int
    out: str
    err: str


@pytest.fixture
def taillens(capsys, monkeypatch):
    """Runs the command in this process, through the installed entry point's function."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["taillens", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return Done(stopped.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def streamed(monkeypatch):
    """Has a small window read like a large one: from a ledger in Parquet, which is still one partition."""
    monkeypatch.setattr("taillens.query.dataset.LARGE_ROWS", 0)


@pytest.fixture
def partitioned(streamed, monkeypatch):
    """And has that ledger cut into the shortest partitions."""
    monkeypatch.setattr("taillens.query.layout.MOST_ROWS", 1)


@pytest.fixture
def uncompressed(monkeypatch):
    """DuckDB would compress text, and a search of the file's bytes would then miss it."""
    monkeypatch.setitem(database._SETTINGS, "force_compression", "uncompressed")
