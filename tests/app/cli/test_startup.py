"""`taillens diagnose` on files imports only what it uses."""

import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from taillens_data.recordings import FOLDER
from taillens_diagnosis.simulator.replay import warm_up

pytestmark = pytest.mark.slow

# numba imports the bare `scipy`, for its version. The time is in the subpackages.
HEAVY = {"pandas", "scipy.linalg", "scipy.optimize", "scipy.special", "numba.np.arraymath"}
HEAVY |= {"plotly", "streamlit", "jinja2", "grpc", "httpx", "tenacity", "openpyxl", "torch", "dask"}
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
    warm_up()  # compiling does need them
    modules = imported_by("diagnose", FOLDER / "mixed-8192")
    assert "taillens_diagnosis.fit.search" in modules
    assert not modules & HEAVY


def test_a_file_that_needs_pandas_still_gets_it(tmp_path):
    chunks = pa.array([[1_800_000_000_000_000_001]], pa.list_(pa.timestamp("ns")))
    pq.write_table(pa.table({"e2e_ms": [500.0], "chunks": chunks}), tmp_path / "requests.parquet")
    imported_by("diagnose", tmp_path / "requests.parquet")
    assert "pandas" in imported_by("diagnose", FOLDER / "cpu-static-batches")
