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


@pytest.fixture(scope="session")
def small(tiny_target, tiny_chats):
    """The overrides of a run of twenty quick steps."""
    from harness import SMALL

    return (*SMALL, f"target.name={tiny_target}", f"data.path={tiny_chats}")


@pytest.fixture(scope="session")
def unbroken(small, tmp_path_factory):
    """That run, made by one process."""
    from harness import train_here

    return train_here(tmp_path_factory.mktemp("unbroken") / "run", *small)


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """As in the jobs that the tests start, so that sums are added in the same order."""
    import torch

    torch.set_num_threads(1)
