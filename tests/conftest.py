import pytest
from hypothesis import settings
from tiny import make_chats, make_target

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_target(tmp_path_factory):
    return make_target(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def tiny_chats(tmp_path_factory):
    return make_chats(tmp_path_factory.mktemp("data") / "chats.jsonl")
