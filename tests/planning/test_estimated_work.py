"""The estimates of work and of arithmetic, against the real template and the real models."""

import math
from dataclasses import replace

import pytest
import torch
from families import FAMILIES, build
from tiny import chat, write_jsonl
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoTokenizer

from dflash_ddp.benchmarks.drafter_speed import DrafterRank
from dflash_ddp.benchmarks.workloads import Workload
from dflash_ddp.config import Settings
from dflash_ddp.config.sections import DrafterSettings
from dflash_ddp.core.pretrained import facts_of
from dflash_ddp.data.readers.sources import read_conversations
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.generation.selection import select
from dflash_ddp.planning.cost import Work
from dflash_ddp.planning.estimates import Machine, assumed_work, estimated_rates, generation_rate, work_of
from dflash_ddp.target.prefill import Target
from dflash_ddp.training.models import random_model

CPU = torch.device("cpu")
CONVERSATION = Work(1, 1024, generated=512, prompt=512, answer=512)
# In these sizes, every term of the estimate is several percent of the whole.
SIZES = dict(hidden_size=64, intermediate_size=128, num_attention_heads=2, num_key_value_heads=1, head_dim=64)
TINY = Workload(SIZES | dict(model_type="qwen3", num_hidden_layers=16, vocab_size=512), 4, length=128, anchors=32)


def estimated_flops(settings, spec):
    """On a machine that does one operation a second, a row's seconds are its operations."""
    machine = Machine(CPU, flops=1, bandwidth=1, entry_bytes=4, memory=None)
    return estimated_rates(settings, TINY.config(), spec, Work(1, TINY.length), machine).costs


def counted_flops(work):
    """Counts attention only between the pairs that its mask allows, since a GPU skips the others."""

    def attention(products):
        def formula(*tensors, attn_mask, **_):
            _, heads, _, head_size = tensors[0].shape
            return products * 2 * heads * head_size * int((attn_mask == 0).sum())

        formula._get_raw = True  # The counter then passes the tensors, and not only their shapes.
        return formula

    formulas = {
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention(products=2),
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: attention(products=4),
        torch.ops.dflash_ddp.add_product: lambda total, a, b, **_: 2 * a[0] * a[1] * b[1],
    }
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        work()
    return counter.get_total_flops()


@pytest.mark.parametrize(
    ("kind", "train"),
    [("dflash", {}), ("dflash2", {}), ("dflash2", {"train.loss": "topk_kl", "train.feature_loss": 5.0})],
    ids=["the paper's", "distillation", "auto's"],
)
def test_the_drafters_flops_are_those_that_the_real_learner_spends(kind, train):
    settings, spec = TINY.fitted(Settings(), kind)
    settings = settings.with_values(train | {"compile.enabled": False, "train.anchors": "even"})
    spec = replace(spec, windows=[None, None], rank=min(spec.rank, 4))  # A real selector is small beside the width.
    rank = DrafterRank(settings, spec, TINY.row(), CPU, buffers=1)
    assert estimated_flops(settings, spec).drafter_row == pytest.approx(counted_flops(rank.learn), rel=0.02)


def test_the_targets_flops_are_those_of_the_real_prefills_matmuls():
    settings, spec = TINY.fitted(Settings(), "dflash2")  # Its loss needs all the target's layers.
    layout = spec.feature_layout(settings.train.loss, torch.float32)
    target = Target(random_model(TINY.config(), spec.target_layers, CPU), layout.layers)
    row = TINY.row()
    with FlopCounterMode(display=False) as counter:
        target.features(row, layout.buffer(row.tokens, CPU))
    assert estimated_flops(settings, spec).target_row == counter.get_flop_counts()["Global"][torch.ops.aten.mm]


def test_the_datas_work_is_near_what_the_template_gives(tiny_target, tmp_path):
    lines = [chat("q" * 200, "a" * 100)] * 30 + [{"messages": [{"role": "user", "content": "p" * 300}] * 2}] * 10
    path = str(write_jsonl(tmp_path / "mixed.jsonl", lines))
    tokenizer = AutoTokenizer.from_pretrained(tiny_target)
    data = {"data.path": path, "data.max_length": 2000, "data.row_tokens": 2000, "data.holdout": 0}
    settings = Settings().with_values(
        data | {"target.name": str(tiny_target), "plan.answer_tokens": 50, "regenerate.share": 0}
    )
    work = work_of(settings, select(read_conversations(path, settings.data), settings), tokenizer)
    kept = len(tokenizer.apply_chat_template(lines[0]["messages"])["input_ids"])
    answered = len(tokenizer.apply_chat_template(chat("p" * 300, "n" * 50)["messages"] * 2)["input_ids"])
    assert (work.conversations, work.generated) == (40, 10 * 2 * 50)
    assert work.tokens == pytest.approx(30 * kept + 10 * answered, rel=0.05)
    assert work.prompt == pytest.approx((300 + 650) / 2, rel=0.05)


@pytest.mark.parametrize(
    ("keys", "share"),
    [({}, 1), ({"regenerate.in_train": True, "regenerate.share": 0.25}, 0.25), ({"regenerate.in_train": False}, 0)],
)
def test_without_data_all_answers_are_generated_unless_the_keys_keep_some(keys, share):
    work = assumed_work(Settings().with_values(keys))
    assert work.generated == pytest.approx(share * work.conversations * 512)


@pytest.fixture(scope="module")
def this_cpu():
    return Machine.timed(CPU)


@pytest.mark.parametrize("family", [*FAMILIES, "qwen3_next", "deepseek_v3", "minimax"])
def test_every_family_gets_an_estimate(family, this_cpu):
    config = build(family).config if family in FAMILIES else AutoConfig.for_model(family)
    spec = DrafterSpec.for_target(DrafterSettings(layers=1), facts_of(config), 0)
    rates = estimated_rates(Settings(), config, spec, CONVERSATION, this_cpu)
    for figure in (
        rates.costs.target_row,
        rates.costs.drafter_row,
        rates.costs.step,
        rates.generation,
        rates.decoding_s,
    ):
        assert 0 < figure < math.inf


def test_a_mixture_that_names_its_experts_as_gemma_4_does_generates_as_fast_as_its_like():
    machine = Machine(CPU, flops=5e14, bandwidth=3e12, entry_bytes=2, memory=139 * 2**30)
    settings = Settings().with_values({"regenerate.engine": "vllm"})
    sizes = dict(hidden_size=2816, intermediate_size=2112, num_experts=128, moe_intermediate_size=704)
    gemma = AutoConfig.for_model("gemma4_text", **sizes, enable_moe_block=True, top_k_experts=8)
    alike = AutoConfig.for_model("gemma4_text", **sizes, enable_moe_block=True, top_k_experts=8, num_experts_per_tok=8)
    rates = [generation_rate(settings, config, CONVERSATION, machine) for config in (gemma, alike)]
    assert rates[0] == rates[1]
