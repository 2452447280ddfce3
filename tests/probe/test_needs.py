"""What an engine imports of the probe needs only the dependencies of `taillens-probe`."""

import subprocess
import sys

PROGRAM = """
import sys
import taillens_probe, taillens_probe.gpu, taillens_probe.vllm.recorder
print(*sys.modules)
"""


def test_the_probe_imports_neither_the_lab_nor_its_libraries():
    modules = set(subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).split())
    assert "taillens_probe.probe" in modules
    assert not modules & {"taillens_probe.lab", "taillens_probe.engine", "chardet", "torch", "numpy"}
