"""The files and names that CONTRIBUTING.md sends a reader to exist."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
BASES = [
    ROOT / each for each in (".", "app", "diagnosis/taillens_diagnosis", "collectors/taillens_collectors")
]
LINES = (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8").splitlines()


def places(line):
    """Each path in backticks or in a link, with the files or folders that it can mean."""
    written = re.findall(r"[`(]([\w.]+/[\w./]*)[`)]", line)
    return {name: [base / name for base in BASES if (base / name).exists()] for name in written}


def test_every_path_exists():
    found = {name: paths for line in LINES for name, paths in places(line).items()}
    assert len(found) > 30
    assert [name for name, paths in found.items() if not paths] == ["ledger/causes/NAME.py"]


def test_every_list_that_a_row_names_is_in_one_of_its_files():
    checked = []
    for row in (line for line in LINES if line.startswith("|")):
        paths = [path for each in places(row).values() for path in each]
        text = "".join(
            (path if path.is_file() else path / "__init__.py").read_text("utf-8") for path in paths
        )
        checked += [(name, name in text) for name in re.findall(r"`([A-Z]\w+)`", row)]
    assert len(checked) > 10
    assert [name for name, is_there in checked if not is_there] == []
