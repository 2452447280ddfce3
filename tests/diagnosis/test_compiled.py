"""numba's cache, on a copy of the module beside two small functions."""

import os
import shutil
import subprocess
import sys

import pytest

from taillens_diagnosis.simulator import compiled

CALLED = "from compiled import compiled\n@compiled\ndef number():\n    return {}\n"
CALLER = """from called import number
from compiled import entry_point
@entry_point
def run():
    return number()
print(run(), sum(run.stats.cache_hits.values()))
"""


@pytest.mark.slow
def test_editing_a_called_function_in_another_file_leaves_no_stale_cache(tmp_path):
    shutil.copy(compiled.__file__, tmp_path)
    (tmp_path / "caller.py").write_text(CALLER)

    def result_and_cache_hits(number):
        (tmp_path / "called.py").write_text(CALLED.format(number))
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        return subprocess.check_output(
            [sys.executable, "-B", tmp_path / "caller.py"], env=environment
        ).split()

    assert [result_and_cache_hits(number) for number in (1, 1, 2)] == [
        [b"1", b"0"],
        [b"1", b"1"],
        [b"2", b"0"],
    ]
