"""GPU-hours, against sums done by hand."""

import math
from dataclasses import astuple, replace
from types import SimpleNamespace

import pytest
import torch
from families import FAMILIES, build
from harness import settings_from
from hypothesis import given
from hypothesis import strategies as st
from tiny import chat, write_jsonl
from transformers import AutoConfig, AutoTokenizer

from dflash_ddp.benchmarks.budget import spend
from dflash_ddp.benchmarks.scaling import Roles
from dflash_ddp.benchmarks.whole_job import job_bills
from dflash_ddp.benchmarks.workloads import WORKLOADS
from dflash_ddp.config import Settings
from dflash_ddp.config.sections import DrafterSettings
from dflash_ddp.core.devices import Gpu
from dflash_ddp.core.pretrained import facts_of
from dflash_ddp.data.readers.sources import read_conversations
from dflash_ddp.distributed.topology import Split
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.generation.selection import select
from dflash_ddp.planning.balance import Costs
from dflash_ddp.planning.bill import Bill, Rates, Work, bill
from dflash_ddp.planning.estimates import EFFICIENCY, Machine, estimated_rates, generation_rate
from dflash_ddp.planning.forecast import work_of

HOUR = 3600
WORK = Work(conversations=6000, tokens=600_000, generated=300_000)
RATES = Rates(Costs(target_row=3.6, drafter_row=7.2), tokens_per_row=100, generation=10_000 / HOUR, decoding_s=0.0)
ONE = Split(1, 1)


def with_epochs(epochs, replay=1):
    settings = Settings()
    settings.train.epochs, settings.train.replay = epochs, replay
    return settings


@pytest.mark.parametrize(
    ("split", "epochs", "replay", "target", "drafter"),
    [(ONE, 1, 1, 6, 12), (ONE, 2, 3, 12, 72), (Split(8, 3), 1, 1, 5 * 4, 3 * 4), (Split(8, 6), 1, 1, 2 * 3, 6 * 3)],
)
def test_every_gpu_is_paid_for_as_long_as_the_slower_role_takes(split, epochs, replay, target, drafter):
    cost = bill(with_epochs(epochs, replay), WORK, RATES, split)
    assert vars(cost) == pytest.approx(vars(Bill(30, target, drafter, 0)))


def test_evaluation_holds_all_gpus_while_the_targets_decode():
    rates = Rates(RATES.costs, 100, 1.0, decoding_s=HOUR / 128)
    assert bill(Settings(), WORK, rates, Split(8, 3)).evaluation == pytest.approx(
        8 * (1 + 1.5)
    )  # a batch, and one check


@pytest.mark.parametrize(
    ("generated", "budget", "conversations", "epochs"),
    [
        (0, 9.001, 3000, 1),
        (0, 54.001, 6000, 3),
        (0, 1000, 6000, 6),
        (180_000, 18.001, 3000, 1),
        (540_000, 54.001, 3000, 3),
    ],
)
def test_a_budget_buys_data_first_and_epochs_when_data_is_dear_or_runs_out(generated, budget, conversations, epochs):
    spent = spend(with_epochs(1), Work(6000, 600_000, generated), RATES, ONE, 6000, budget)
    assert (spent.conversations, spent.epochs) == (conversations, epochs)


@given(budget=st.floats(0.1, 200), replay=st.integers(1, 8))
def test_a_budget_is_kept_and_one_more_conversation_would_break_it(budget, replay):
    spent = spend(with_epochs(1, replay), WORK, RATES, ONE, 10**6, budget)
    if spent:
        more = bill(with_epochs(spent.epochs, replay), WORK.part((spent.conversations + 1) / 6000), RATES, ONE)
        assert spent.bill.total <= budget < more.total
    else:
        assert budget < bill(with_epochs(1, replay), WORK.part(1 / 6000), RATES, ONE).total


def test_small_data_is_billed_for_the_steps_that_its_fewer_rows_make():
    settings = with_epochs(1).with_values({"train.fit_to_data": ["train.rows_per_step"]})
    rates = replace(RATES, costs=Costs(target_row=0, drafter_row=0, step=HOUR))
    assert [bill(settings, WORK.part(share), rates, ONE).drafter for share in (0.1, 1, 4)] == [600, 2000, 4000]


def test_the_benchmarks_jobs_differ_in_their_passes():
    roles = Roles(Costs(target_row=1.0, drafter_row=1.0), 0, 0, 0, 0, 0)
    bills = job_bills({"paper": (with_epochs(6), roles), "auto": (with_epochs(1), roles)}, 1, 1000.0, 0.0)
    parts = {
        name: [each[part] / bills["paper"][part] for part in ("generation", "target", "drafter")]
        for name, each in bills.items()
    }
    assert parts["auto"] == pytest.approx([1, 1 / 6, 1 / 3], rel=1e-3)
    assert parts["auto_without_replay"] == pytest.approx([1, 1 / 6, 1 / 6], rel=1e-3)


def test_the_datas_work_is_near_what_the_template_gives(small, tiny_target, tmp_path):
    rows = [chat("q" * 200, "a" * 100)] * 30 + [{"messages": [{"role": "user", "content": "p" * 300}] * 2}] * 10
    path, tokenizer = write_jsonl(tmp_path / "mixed.jsonl", rows), AutoTokenizer.from_pretrained(tiny_target)
    keys = "data.max_length=2000", "data.row_tokens=2000", "data.holdout=0", "plan.answer_tokens=50"
    settings = settings_from(*small, *keys, f"data.path={path}", "regenerate.share=0")
    work = work_of(settings, select(read_conversations(str(path), settings.data), settings), tokenizer)
    answered = chat("p" * 300, "n" * 50)["messages"] * 2
    kept, anew = (len(tokenizer.apply_chat_template(each)["input_ids"]) for each in (rows[0]["messages"], answered))
    assert (work.conversations, work.generated) == (40, 10 * 2 * 50)
    assert work.tokens == pytest.approx(30 * kept + 10 * anew, rel=0.05)
    assert work.prompt == pytest.approx((300 + 650) / 2, rel=0.05)


# From docs/benchmarks.md: seconds for a target's row, a drafter's row and the optimizer; and generated tokens a second.
MEASURED = {"8b": (0.122, 0.204, 0.145), "27b": (0.422, 0.324, 0.262)}
GENERATED = {"transformers": {"8b": 7920, "27b": 1670}, "vllm": {"8b": 9890, "27b": 2920}}


@pytest.mark.parametrize("engine", GENERATED)
@pytest.mark.parametrize("shape", MEASURED)
def test_estimates_from_an_h200s_peaks_are_near_its_benchmarks(shape, engine):
    peaks = {"flops": EFFICIENCY * 788e12, "bytes": EFFICIENCY * 4.3e12}
    machine = SimpleNamespace(**peaks, memory=139 * 2**30, entry_bytes=2, device=torch.device("cpu"))
    workload, settings, spec = WORKLOADS[shape].auto(Settings(), Gpu((9, 0), machine.memory), "fp8")
    settings = settings.with_values({"regenerate.engine": engine})
    rates = estimated_rates(settings, workload.config(), spec, Work(1, 1024, 512, 512, 512), machine)
    assert astuple(rates.costs)[:3] == pytest.approx(MEASURED[shape], rel=0.2)
    assert rates.generation == pytest.approx(GENERATED[engine][shape], rel=0.2)


@pytest.mark.parametrize("family", [*FAMILIES, "qwen3_next", "deepseek_v3", "minimax"])
def test_every_family_gets_an_estimate(family):
    config = build(family).config if family in FAMILIES else AutoConfig.for_model(family)
    spec = DrafterSpec.for_target(DrafterSettings(layers=1), facts_of(config), 0)
    rates = estimated_rates(Settings(), config, spec, Work(1, 1024, 512, 512, 512), Machine(torch.device("cpu")))
    assert all(0 < each < math.inf for each in (*astuple(rates.costs)[:3], rates.generation, rates.decoding_s))


def test_a_mixture_that_names_its_experts_as_gemma_4_does_generates_as_fast_as_its_like():
    machine = SimpleNamespace(flops=5e14, bytes=3e12, memory=139 * 2**30, entry_bytes=2, device=torch.device("cpu"))
    settings, work = Settings().with_values({"regenerate.engine": "vllm"}), Work(1, 1024, 512, 512, 512)
    sizes = dict(hidden_size=2816, intermediate_size=2112, num_experts=128, moe_intermediate_size=704)
    gemma = AutoConfig.for_model("gemma4_text", **sizes, enable_moe_block=True, top_k_experts=8)
    alike = AutoConfig.for_model("gemma4_text", **sizes, enable_moe_block=True, top_k_experts=8, num_experts_per_tok=8)
    assert generation_rate(settings, gemma, work, machine) == generation_rate(settings, alike, work, machine)
