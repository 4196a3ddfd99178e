"""Fixtures import late, since xdist's controller reads this file before it starts any worker."""

import gc
import json
import logging
import os

import pytest
from hypothesis import settings
from tiny import make_chats, make_target

os.environ.setdefault("USE_HUB_KERNELS", "NO")  # Or a newer transformers would fetch kernels for the oracles.
gc.set_threshold(100_000)  # Importing torch and transformers makes millions of objects, and no garbage.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if {"small", "talker"} & set(item.fixturenames):
            item.add_marker("trains")
    if config.getoption("markexpr") == "gpu":
        order_for_gpu(items)


def order_for_gpu(items):
    """`make test-gpu` deals the tests out in this order, twelve at a time."""
    slowest = ["overlap", "families_over_ranks", "clusters", "warm_up", "splits", "one_command", "history"]
    # The jobs of test_faults follow the first to end, so that all fit on 80 GB. Quick tests wait behind the rest.
    following = ["faults", "scoring", "normuon", "process_state"]
    places = {f"test_{name}.py": place for place, name in enumerate(slowest + following)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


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


@pytest.fixture(scope="session", params=["dflash", "dflash2", "dspark", "auto"])
def recipe(request, small, tmp_path_factory):
    """The overrides of a short run of each kind, and that run."""
    from harness import train_here
    from recipes import RECIPES, RUN

    keys = (*small, *RUN, *RECIPES[request.param])
    return keys, train_here(tmp_path_factory.mktemp(request.param) / "run", *keys)


@pytest.fixture(scope="session")
def opinionated(tmp_path_factory):
    """A target whose generation_config would change every answer, if it were obeyed."""
    from greedy import STOPS

    folder = make_target(tmp_path_factory.mktemp("opinionated"), "llama", num_hidden_layers=2, eos_token_id=STOPS)
    opinions = {"do_sample": True, "temperature": 0.01, "top_k": 1, "repetition_penalty": 5.0, "eos_token_id": STOPS}
    (folder / "generation_config.json").write_text(json.dumps(opinions))
    return folder


@pytest.fixture(scope="session")
def expected(opinionated):
    """Its greedy answers."""
    from greedy import TURNS, greedy_rows

    rows = greedy_rows(opinionated, TURNS, 12)
    assert {message.get("finish_reason") for row in rows for message in row["messages"][1::2]} == {None, "length"}
    return rows


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """A target that can write prompts."""
    from talkers import make_talker

    return make_talker(tmp_path_factory.mktemp("talker"))


@pytest.fixture(scope="session")
def first_run(talker, tmp_path_factory):
    """A run whose drafter knows the talker's answers in lower case, and none in upper case."""
    from harness import train_here
    from talkers import KEYS, write_questions

    folder = tmp_path_factory.mktemp("first")
    prompts = write_questions(folder / "prompts.jsonl", range(100))
    return train_here(folder / "run", *KEYS, f"target.name={talker}", f"data.path={prompts}")


@pytest.fixture
def server():
    """A chat server that echoes."""
    from regenerating import serving

    with serving() as server:
        yield server


@pytest.fixture
def said(caplog, monkeypatch):
    """What is logged from now on."""
    from dflash_ddp.core.console import log

    monkeypatch.setattr(log, "propagate", True)
    caplog.set_level(logging.INFO, log.name)
    return caplog


@pytest.fixture
def tokenized(monkeypatch):
    """The length of each text that a tokenizer is given from now on."""
    from transformers import PreTrainedTokenizerBase

    lengths, call = [], PreTrainedTokenizerBase.__call__

    def counting(tokenizer, text, *more, **options):
        lengths.append(len(text))
        return call(tokenizer, text, *more, **options)

    monkeypatch.setattr(PreTrainedTokenizerBase, "__call__", counting)
    return lengths


@pytest.fixture(autouse=True)
def no_graphs_from_other_tests(request):
    """torch allows one function only so many compiled forms in a process."""
    if request.node.get_closest_marker("gpu"):
        import torch

        torch.compiler.reset()


@pytest.fixture(autouse=True)
def no_tuning_of_flas_kernels(request, monkeypatch):
    """fla would compile dozens of variants of each kernel to find the fastest, which takes minutes. Any one will do."""
    if request.node.get_closest_marker("gpu"):
        from triton.runtime.autotuner import Autotuner

        candidates = Autotuner.prune_configs

        def first_if_flas(tuner, arguments):
            return candidates(tuner, arguments)[: 1 if tuner.base_fn.__module__.startswith("fla.") else None]

        monkeypatch.setattr(Autotuner, "prune_configs", first_if_flas)


@pytest.fixture(autouse=True)
def no_root_logging_from_other_tests():
    """Hydra's --info points the root logger at the test's captured output, which is closed when the test ends."""
    yield
    logging.root.handlers = [each for each in logging.root.handlers if type(each) is not logging.StreamHandler]
    logging.root.setLevel(logging.WARNING)


@pytest.fixture(autouse=True)
def no_collecting_of_older_objects():
    """Every run ends with a collection, which would spend a second on the objects of torch and transformers."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """As in the jobs that the tests start, so that sums are added in the same order."""
    import torch

    torch.set_num_threads(1)
