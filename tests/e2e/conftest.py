import pytest
from preloaded import start_preloading


@pytest.fixture(scope="session", autouse=True)
def preloading():
    start_preloading()
