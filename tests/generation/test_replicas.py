"""Dealing and collecting, with threads for ranks and a scripted engine in each."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import islice
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from regenerating import assistant, user

from dflash_ddp.config import Settings
from dflash_ddp.data.conversation import Conversation, Unusable
from dflash_ddp.distributed.job import Job
from dflash_ddp.distributed.topology import Launch
from dflash_ddp.generation import replicas
from dflash_ddp.generation.turns import WINDOW, Dialogue


def run_ranks(world, count, engine, gpus=1, ranks=None):
    """Returns the finished dialogues, and how many keys are left in the store."""
    settings, store = Settings(), dist.HashStore()
    settings.regenerate.batch_size, settings.target.gpus = 1, gpus
    store.set_timeout(timedelta(seconds=60))
    jobs = [
        Job(Launch(rank, world), "target", "", torch.device("cpu"), store, store, mock.Mock())
        for rank in ranks or range(world)
    ]
    with mock.patch.object(replicas, "answer_locally", lambda *given: engine(given[-1])):
        first, *others = [replicas.Replicas(job, settings, has_tools=False, ranks=ranks) for job in jobs]
    dialogues = (Dialogue(Conversation([user(f"q{place}")]), place) for place in range(count))
    with ThreadPoolExecutor(world) as pool:
        served = [pool.submit(each.serve) for each in others]
        finished = list(first.answer(dialogues))
        assert [each.result(60) for each in served] == [None] * len(others)
    return finished, store.num_keys()


@given(st.integers(1, 4), st.integers(1, 2), st.integers(0, 150), st.sampled_from([1, 3, WINDOW]))
def test_every_conversation_is_answered_once_and_in_order(count_of_replicas, gpus, count, ahead):
    heard = []

    def engine(dialogues):
        window = []
        while window := window + list(islice(dialogues, ahead - len(window))):
            dialogue = window.pop(0)
            heard.append(dialogue.place)
            dialogue.hear(assistant(f"a{dialogue.place}") if dialogue.place % 7 else Unusable("odd", "very"))
            yield dialogue

    finished, keys = run_ranks(count_of_replicas * gpus, count, engine, gpus)
    assert sorted(heard) == list(range(count)) and keys <= 1
    said = [str(each.failure or each.messages[1]["content"]) for each in finished]
    assert said == [f"a{place}" if place % 7 else "odd: very" for place in range(count)]


def test_some_of_a_jobs_ranks_can_answer_without_the_others():
    shares = []

    def engine(dialogues):
        shares.append(share := [])
        for dialogue in dialogues:
            share.append(dialogue.place)
            dialogue.hear(assistant("done"))
            yield dialogue

    finished, _ = run_ranks(8, 5, engine, gpus=2, ranks=[4, 5, 6, 7])
    assert [each.place for each in finished] == [0, 1, 2, 3, 4]
    assert sorted(shares) == [[0, 2, 4], [1, 3]]


@pytest.mark.parametrize("slow", [0, 1])
def test_no_rank_waits_for_anothers_long_answer(slow):
    far_ahead, overtaken = threading.Event(), []

    def engine(dialogues):
        for dialogue in dialogues:
            if dialogue.place == slow:
                overtaken.append(far_ahead.wait(60))
            if dialogue.place == 2 * (WINDOW - 1) + 1 - slow:
                far_ahead.set()
            dialogue.hear(assistant("done"))
            yield dialogue

    assert len(run_ranks(2, 100, engine)[0]) == 100
    assert overtaken == [True]
