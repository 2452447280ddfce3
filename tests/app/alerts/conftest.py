import pytest

from tests.app.alerts.receivers import listening


@pytest.fixture
def inbox():
    with listening() as opened:
        yield opened
