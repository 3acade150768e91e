import pytest


@pytest.fixture
def backend_settings():
    return {}
