import pytest


@pytest.fixture
def fleet(site_fleet):
    return site_fleet
