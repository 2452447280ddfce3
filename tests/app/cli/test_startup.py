"""`taillens diagnose` on files imports only what it uses."""

import subprocess
import sys

import pytest

from taillens_data.recordings import FOLDER

pytestmark = pytest.mark.slow

HEAVY = {
    "plotly",
    "streamlit",
    "jinja2",
    "grpc",
    "httpx",
    "tenacity",
    "openpyxl",
    "torch",
    "dask",
    "scipy.stats",
}
PROGRAM = """
import atexit, sys
from taillens.cli import main
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
main()
"""


def imported_by(*arguments):
    done = subprocess.run([sys.executable, "-c", PROGRAM, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stderr.split())


def test_a_diagnosis_imports_no_heavy_module_that_it_does_not_need():
    modules = imported_by("diagnose", FOLDER / "mixed-8192")
    assert "taillens_diagnosis.fit.search" in modules
    assert not modules & HEAVY
