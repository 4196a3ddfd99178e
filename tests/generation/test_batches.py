"""Both kinds of batch against transformers' plain pass over each sequence alone."""

import re
from contextlib import nullcontext

import pytest
import torch
from batches import STOPS, answer_all, requests_of, shortfalls
from families import FAMILIES, build
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from dflash_ddp.benchmarks.workloads import WORKLOADS
from dflash_ddp.config.sections import RegenerateSettings
from dflash_ddp.core.console import console
from dflash_ddp.core.devices import GIB
from dflash_ddp.core.errors import UserError
from dflash_ddp.generation import batches, local, static_cache, transformers_internals
from dflash_ddp.generation.batches import Capacity, ContinuousBatch, PaddedBatch, capacity
from dflash_ddp.generation.decoding_check import PinnedRouting, decoding_fault
from dflash_ddp.generation.local import new_batch
from dflash_ddp.target.sampling import Sampler

PADDED = ("phi3", "gpt_oss", "gemma2", "lfm2")
SIZES = [(20, 19), (1, 5), (7, 1), (33, 4), (2, 18), (14, 3), (9, 20)]  # of each prompt, and its longest answer


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_the_plain_greedy_answers(family):
    model, requests = build(family), requests_of(SIZES)
    batch = new_batch(model, RegenerateSettings(batch_size=3), STOPS, seed=0)
    assert isinstance(batch, PaddedBatch if family in PADDED else ContinuousBatch)
    answer_all(batch, requests)
    assert not shortfalls(build(family), requests).any()


@pytest.mark.gpu
@pytest.mark.parametrize("family", [each for each in FAMILIES if each not in PADDED])
def test_cuda_graphs_give_the_greedy_answers_but_for_near_ties(family):
    model, requests = build(family, torch.bfloat16).cuda(), requests_of(SIZES * 12)
    batch = new_batch(model, RegenerateSettings(batch_size=40), STOPS, seed=0)
    answer_all(batch, requests)
    assert 40 in batch._graphs
    assert (shortfalls(model, requests) > 0.25).float().mean() < 0.02


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize(("heads", "group", "size"), [(8, 4, 128), (4, 6, 256), (2, 1, 80), (1, 32, 64), (2, 8, 512)])
def test_the_decoding_kernel_reads_its_span_and_nothing_else(heads, group, size, dtype):
    from dflash_ddp.generation.kernels import attend

    torch.manual_seed(0)
    starts, lengths = [700, 0, 130, 5], [1500, 1, 128, 65]
    query = torch.randn(4, heads, group, size).bfloat16()
    cache = torch.full((2, 2300, heads, size), torch.nan).bfloat16()
    for start, length in zip(starts, lengths, strict=True):
        cache[:, start : start + length].normal_()
    cache = cache.to(dtype)
    spans = [cache[:, start : start + length] for start, length in zip(starts, lengths, strict=True)]
    order = torch.tensor([0, 2, 3, 1]).cuda()
    ours = attend(query.cuda(), *cache.cuda(), *torch.tensor([starts, lengths]).cuda(), 0.2, order).cpu()
    for asking, (keys, values), got in zip(query.double(), (each.double() for each in spans), ours, strict=True):
        weights = (0.2 * torch.einsum("hgd,thd->hgt", asking, keys)).softmax(-1)
        torch.testing.assert_close(got.double(), torch.einsum("hgt,thd->hgd", weights, values), atol=0.02, rtol=0.02)


@pytest.fixture(scope="module")
def llama():
    return build("llama", num_hidden_layers=2)


@settings(max_examples=15)
@given(
    sizes=st.lists(st.tuples(st.integers(1, 24), st.integers(1, 24)), min_size=1, max_size=9),
    room=st.builds(Capacity, st.integers(1, 4), st.integers(48, 120), st.just(False)),
)
def test_sequences_that_take_turns_in_a_tight_cache_never_meet(llama, sizes, room):
    requests = requests_of(sizes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batches, "PREFILL_TOKENS", 20)
        answer_all(ContinuousBatch(llama, room, Sampler(), STOPS), requests)
    assert not shortfalls(llama, requests).any()


def test_short_answers_pass_a_long_one(llama):
    long, *short = requests_of([(5, 160)] + [(5, 3)] * 4)
    assert answer_all(new_batch(llama, RegenerateSettings(batch_size=2), [], 0), [long, *short]) == [*short, long]


def test_a_prompt_that_the_cache_can_never_hold_is_an_error(llama):
    with pytest.raises(UserError, match=r"prompt of 40 tokens .* more than the 48"):
        answer_all(ContinuousBatch(llama, Capacity(2, 48), Sampler(), STOPS), requests_of([(40, 9)]))


def forgetting(recur):
    return lambda *given: recur(*given[:-1], given[-1].clone())


@pytest.mark.parametrize(
    ("family", "owner", "name", "fault"),
    [
        ("qwen3_5", transformers_internals, "_recur", forgetting(transformers_internals._recur)),
        ("llama", static_cache, "spans_attention", lambda query, *_: query),
    ],
)
def test_a_failed_self_check_is_told_and_the_answers_stay_right(family, owner, name, fault, monkeypatch, capsys):
    monkeypatch.setattr(owner, name, fault)
    requests = requests_of(SIZES[:2])
    with console():
        answer_all(new_batch(build(family), RegenerateSettings(), STOPS, 0), requests)
    assert "failed the self-check" in "".join(capsys.readouterr())
    assert not shortfalls(build(family), requests).any()


def test_flipped_experts_do_not_fail_a_deep_mixture_and_a_wrong_cache_does(monkeypatch):
    sizes = dict(num_experts=256, num_experts_per_tok=8, num_hidden_layers=12, norm_topk_prob=True)
    model = build("qwen3_moe", torch.bfloat16, **sizes)
    for layer in model.model.layers:
        layer.mlp.experts.down_proj.mul_(10)
    assert decoding_fault(model) is None
    with monkeypatch.context() as patch:
        patch.setattr(PinnedRouting, "replaying", lambda *_: nullcontext())
        assert "hidden states differ" in decoding_fault(model)
    monkeypatch.setattr(static_cache, "spans_attention", lambda query, *_: query)
    assert "hidden states differ" in decoding_fault(model)


def raising(error):
    def fault(*_):
        raise error

    return fault


def test_an_exception_in_the_self_check_fails_it_and_is_told_with_its_cause(monkeypatch, said):
    monkeypatch.setattr(transformers_internals, "_recur", raising(AttributeError("a method was renamed")))
    requests = requests_of(SIZES[:2])
    answer_all(new_batch(build("qwen3_5"), RegenerateSettings(), STOPS, 0), requests)
    assert re.search(r"self-check .*AttributeError at .*test_batches.py:\d+: a method was renamed", said.text)
    assert not shortfalls(build("qwen3_5"), requests).any()


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("full"), RuntimeError("CUDA error: out of memory")])
def test_a_full_gpu_is_no_failed_self_check(llama, error, monkeypatch):
    monkeypatch.setattr(static_cache, "spans_attention", raising(error))
    with pytest.raises(type(error)):
        new_batch(llama, RegenerateSettings(), STOPS, 0)


def test_a_padded_batch_samples_all_but_its_greedy_rows():
    sampled, greedy = requests = requests_of([(8, 12)] * 2)
    greedy.greedy = True
    answer_all(new_batch(build("gemma2"), RegenerateSettings(temperature=5.0), STOPS, 0), requests)
    assert shortfalls(build("gemma2"), [sampled]).any() and not shortfalls(build("gemma2"), [greedy]).any()


@pytest.mark.parametrize(
    ("shape", "for_token", "for_slot"),
    [("8b", 36 * 2 * 8 * 128 * 2, 0), ("27b", 16 * 2 * 4 * 256 * 2, 48 * (48 * 128 * 128 * 4 + 10240 * 3 * 2))],
)
def test_the_batch_is_sized_from_memory(shape, for_token, for_slot):
    with torch.device("meta"):
        decoder = AutoModelForCausalLM.from_config(WORKLOADS[shape].config(), dtype=torch.bfloat16).get_decoder()
    for free in (2 * GIB, 25 * GIB, 60 * GIB):
        slots, tokens, _ = capacity(RegenerateSettings(), decoder, free)
        assert 0.8 * free < tokens * for_token + slots * for_slot < 0.9 * free
        assert 2560 <= tokens / slots < 2 * 2560
    assert capacity(RegenerateSettings(), decoder, 1000 * GIB).slots == 256
    assert capacity(RegenerateSettings(batch_size=7), decoder, 60 * GIB).slots == 7
    assert capacity(RegenerateSettings(), decoder, GIB // 4) is None


def test_a_limit_too_large_to_reserve_is_told_and_still_answered(llama, monkeypatch, capsys):
    monkeypatch.setattr(local, "free_bytes", lambda _: 100_000)
    requests = requests_of(SIZES[:2])
    with console():
        answer_all(new_batch(build("llama", num_hidden_layers=2), RegenerateSettings(), STOPS, 0), requests)
    assert "no room to reserve regenerate.max_new_tokens=2048" in "".join(capsys.readouterr())
    assert not shortfalls(llama, requests).any()
