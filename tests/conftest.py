import os

import pytest

from taillens_data.store import Store


@pytest.fixture(autouse=True, scope="session")
def _away_from_the_users_settings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("TAILLENS_TOKEN", "TAILLENS_CONFIG"):
            patch.delenv(name, raising=False)
        for name in [name for name in os.environ if name.startswith("OTEL_")]:
            patch.delenv(name)
        patch.setenv("TAILLENS_DATA_DIR", str(tmp_path_factory.mktemp("default-store")))
        yield


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "store") as opened:
        yield opened
