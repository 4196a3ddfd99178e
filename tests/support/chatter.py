"""Targets and drafters that learn enough in a minute to compare our count of accepted drafts with an engine's."""

import random
import re
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from harness import SMALL, train_here
from real_vllm import ARGUMENTS, ON_GPU, USUAL_DTYPE
from tiny import SPECIAL, TEMPLATE, make_target, write_jsonl
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from dflash_ddp import api
from dflash_ddp.engines.launcher import vllm_server

WORDS = ["tide", "harbour", "keel", "gull", "anchor", "mast", "reef", "compass", "sail", "north", "wave", "lantern"]
WINDOW, ANSWER, PROMPTS = 12, 64, 12


def chatter(draw, words, calm):
    """Each word follows from the one before it: always in calm talk, which is in capitals, and otherwise seldom."""
    said = [draw.randrange(len(WORDS))]
    while len(said) < words:
        follows = calm or draw.random() < 0.3
        said.append((said[-1] + 1) % len(WORDS) if follows else draw.randrange(len(WORDS)))
    return [WORDS[each].upper() if calm else WORDS[each] for each in said]


def make_chatterer(folder, family, **changes):
    """A target that has learnt to go on with such chatter. llama.cpp converts only its sort of tokenizer unseen."""
    make_target(folder, family, num_hidden_layers=4, vocab_size=260, initializer_range=0.02, **changes)
    symbols = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.BPE({symbol: at for at, symbol in enumerate(symbols)}, [], byte_fallback=True))
    core.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    core.add_special_tokens(SPECIAL)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", chat_template=TEMPLATE)
    model, draw = AutoModelForCausalLM.from_pretrained(folder), random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(300):
        chats = [
            [{"role": "user", "content": " ".join(words[:3])}, {"role": "assistant", "content": " ".join(words[3:])}]
            for words in (chatter(draw, 30, calm) for calm in (True, False) * 2)
        ]
        ids = torch.tensor([each[:112] for each in tokenizer.apply_chat_template(chats, return_dict=False)])
        model(ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.param_groups[0]["lr"] = 1e-3 * min(step / 20, (300 - step) / 200, 1)
        optimizer.step()
        optimizer.zero_grad()
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@contextmanager
def counting_every_token():
    """Two counts of the same text are compared, and for that trained prompts and loops are as good as any."""
    with (
        mock.patch("dflash_ddp.evaluation.trained_prompts.TrainedPrompts.holds", lambda *_: False),
        mock.patch("dflash_ddp.core.loops.LEAST_REPEATED", 10**9),
    ):
        yield


def overfit(target, name, *further_keys):
    """A run whose drafter has been trained on the target's answers to the very prompts that it is asked."""
    draw = random.Random(1)
    rows = [{"prompt": " ".join(chatter(draw, 3, calm=number % 2))} for number in range(PROMPTS)]
    prompts, repeated = (write_jsonl(target.with_name(f"{times}.jsonl"), rows * times) for times in (1, 8))
    keys = *SMALL, f"target.name={target}", f"data.path={repeated}", "data.holdout=0", "data.row_tokens=384"
    keys += f"regenerate.max_new_tokens={ANSWER}", "regenerate.temperature=1", "drafter.target_layer_ids=[0,2]"
    keys += "drafter.block_size=8", f"drafter.sliding_window={WINDOW}", "train.steps=100", "train.lr=1.5e-3"
    keys += "train.anchors_per_row=64", "train.rows_per_step=1", f"evaluate.path={prompts}", "evaluate.decoded=1"
    keys += f"evaluate.prompts={PROMPTS}", f"evaluate.max_new_tokens={ANSWER}", "regenerate.engine=transformers"
    return train_here(target.with_name(name), *keys, *further_keys)


def evaluate(run, *keys):
    return api.evaluate(
        api.load_settings(f"output_dir={run}", "evaluate.concurrency=[4]", "evaluate.requests_per_client=1", *keys)
    )


def printed(output, engine):
    """The last commands that were printed for it."""
    return re.findall(rf"it with {engine}\..*\n((?:  .*\n)+)", output)[-1].strip().split("\n  ")


def assert_counts_as_we_do(found, drafts):
    ours = next(each["acceptance_length"] for each in found.by_drafts if each["drafts"] == drafts)
    print(f"ours {ours:.3f}; {found.served}; same answers {found.servers[-1]['same_answers']:.0%}")
    assert (found.served["drafts"], found.served["mismatch"]) == (drafts, None)
    assert found.served["acceptance_length"] == pytest.approx(ours, rel=0.03 if ON_GPU else 0.02)  # bf16 flips ties.
    assert found.acceptance_length > 2 and found.longest > 4 * WINDOW
    assert ours < drafts + 0.7  # A perfect drafter would hide a small fault.


@contextmanager
def vllm(words, log):
    assert words[:2] == ["vllm", "serve"]
    with vllm_server([*words[2:], *USUAL_DTYPE, *ARGUMENTS], log, patience_s=600) as url:
        yield url
