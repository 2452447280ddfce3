import re
import subprocess
import sys
from pathlib import Path

from tests.probe.recording import read

PAGE = Path(__file__).parents[2] / "docs" / "probe.md"
HEAVY = ["torch", "pandas", "duckdb", "streamlit", "numpy", "taillens"]


def test_the_manuals_example_records_without_heavy_libraries(tmp_path):
    example = re.search(r"```python\n(.+?)```", PAGE.read_text(), re.DOTALL)[1]
    absent = f"import sys; sys.modules.update(dict.fromkeys({HEAVY}))\n"
    subprocess.run([sys.executable, "-c", absent + example], cwd=tmp_path, check=True)
    recording = read(tmp_path / "probe.jsonl.gz")
    assert [step["members"]["chat-1"] for step in recording.steps] == [(136, 1), (0, 1), (0, 1)]
    assert recording.requests["chat-1"]["gen_ai.usage.cache_read.input_tokens"] == 64
