import pytest

from taillens.demo import load_recordings
from taillens_data.store import Store
from tests.app.browser import chromium
from tests.app.dashboard.pages import Site


@pytest.fixture
def site(store):
    return Site(store)


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """Shared, so tests only look at it."""
    with Store(tmp_path_factory.mktemp("demo")) as store:
        load_recordings(store)
        yield Site(store)
