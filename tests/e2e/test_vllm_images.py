"""A real vLLM on prompts with images: its prompt ids, its hidden states, and its count of accepted drafts."""

import json
import random
import shlex
import sys

import pytest
import torch
from chatter import chatter, counting_every_token, evaluate, printed, vllm
from harness import SMALL, Launched, train_here
from real_vllm import ARGUMENTS, DEVICE, ENVIRONMENT, FOR_DRAFTING, NO_HYBRID, ON_GPU, use
from seeing import Oracle, asking, make_shaped, picture, settings_for, turn
from tiny import ROOT, read_jsonl, write_jsonl

from dflash_ddp.core.errors import UserError
from dflash_ddp.data.corpus import Corpus
from dflash_ddp.features.host_states import states_of
from dflash_ddp.features.state_store import StateStore, shard_files
from dflash_ddp.generation.regeneration import regenerate
from dflash_ddp.target.loading import hide_gpu_kernels

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1500)]
FAMILIES = [pytest.param("qwen3_5", marks=pytest.mark.skipif(not ON_GPU, reason=NO_HYBRID)), "qwen3_vl"]
LIMIT = {"size": {"shortest_edge": 4096, "longest_edge": 16384}}
CHATS = [
    asking(picture(0, (320, 200)), "What is this?", answer="Blocks of colour."),
    asking("Only words.", answer="Yes, only words."),
    asking("Compare", picture(1, (64, 128), "JPEG"), "with", picture(2), picture(2), answer="They differ."),
]


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    use(monkeypatch, ENVIRONMENT)
    hide_gpu_kernels()  # In this process the target is the oracle, which runs on the CPU.


@pytest.mark.parametrize("family", FAMILIES)
def test_our_server_has_our_prompt_ids_and_answers_as_transformers_does(tmp_path, family):
    target = make_shaped(tmp_path / "target", family)
    later = {"messages": [turn("system", "Be brief."), turn("user", picture(3)), turn("user", "And", picture(4))]}
    write_jsonl(tmp_path / "data.jsonl", [*CHATS, later])
    keys = f"device={DEVICE}", "regenerate.engine=vllm", f"regenerate.vllm_args={json.dumps(ARGUMENTS)}"
    keys += f"regenerate.out={tmp_path / 'out.jsonl'}", "regenerate.temperature=0", "regenerate.max_new_tokens=8"
    regenerate(settings_for(target, tmp_path, *keys, "data.max_pixels=16384"))
    rows, oracle = read_jsonl(tmp_path / "out.jsonl"), Oracle(target, **LIMIT)
    assert [len(row["dflash_generated"]) for row in rows] == [1, 1, 1, 2]  # Ids are kept only behind our very prompt.
    same = [row["dflash_generated"][-1]["token_ids"][:2] == oracle.greedy(row["messages"][:-1], 2) for row in rows]
    assert sum(same) >= 4 - ON_GPU  # bf16 may flip a tie.


@pytest.mark.parametrize("family", FAMILIES)
def test_our_server_gives_transformers_states_where_we_tap_them(tmp_path, family):
    target, data = make_shaped(tmp_path / "target", family), write_jsonl(tmp_path / "data.jsonl", CHATS)
    keys = *SMALL, f"device={DEVICE}", f"target.name={target}", f"data.path={data}", "data.max_pixels=16384"
    keys += "drafter.target_layer_ids=[0,2]", f"features.path={tmp_path / 'states'}", "distributed.share_gpu=true"
    env = ENVIRONMENT | {"PYTHON": sys.executable, "NPROC": "1", "COMMAND": "capture"}
    arguments = f"features.vllm_args={json.dumps(ARGUMENTS)}"
    Launched(tmp_path / "run", *keys, arguments, line=[ROOT / "launch/vllm.sh"], env=env).finish(limit_s=900)
    store, oracle = StateStore(tmp_path / "states"), Oracle(target, **LIMIT)
    for path in shard_files(store.folder):
        store.open_shard(path)
    corpus = Corpus(next(tmp_path.glob("run/corpus/*/manifest.json")).parent)
    for chat, (ids, _) in zip(CHATS, corpus.kept(), strict=True):
        ours = states_of(store, [0, 2], torch.zeros(256), ids)
        theirs = oracle.features(chat["messages"], [0, 2]).view_as(ours)
        errors = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)
        print(f"mean errors {errors.mean(0)}, worst {errors.max()}")
        assert errors.max() < (0.1 if ON_GPU else 0.01)


def teach_to_chatter(target):
    """The target learns one text for each of eight pictures, so its answers depend on what it sees."""
    oracle, draw = Oracle(target), random.Random(0)
    chats = [asking(picture(seed), "Say.", answer=" ".join(chatter(draw, 12, calm=seed % 2))) for seed in range(8)]
    inputs = [oracle.inputs(chat["messages"]) for chat in chats]
    optimizer = torch.optim.AdamW(oracle.model.parameters())
    for step in range(600):
        each = inputs[step % len(inputs)]
        oracle.model(**each, labels=each["input_ids"].masked_fill(each["mm_token_type_ids"] > 0, -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(oracle.model.parameters(), 1)
        optimizer.param_groups[0]["lr"] = 1e-3 * min(step / 20, (600 - step) / 400, 1)
        optimizer.step()
        optimizer.zero_grad()
    oracle.model.bfloat16().save_pretrained(target)


@pytest.mark.parametrize("family", FAMILIES)
def test_vllm_counts_as_we_do_on_prompts_with_images(tmp_path, family, monkeypatch):
    use(monkeypatch, FOR_DRAFTING)
    teach_to_chatter(target := make_shaped(tmp_path / "target", family))
    prompts = write_jsonl(tmp_path / "prompts.jsonl", [asking(picture(seed), "Say.") for seed in range(8)])
    keys = *SMALL, f"target.name={target}", f"data.path={prompts}", f"evaluate.path={prompts}", "data.holdout=0"
    keys += "regenerate.max_new_tokens=64", "regenerate.temperature=0", "regenerate.engine=transformers"
    keys += "drafter.target_layer_ids=[0,2]", "drafter.block_size=8", "train.steps=50", "train.lr=1.5e-3"
    keys += "data.row_tokens=384", "train.anchors_per_row=64", "train.rows_per_step=1", "evaluate.prompts=8"
    with counting_every_token():
        run = train_here(tmp_path / "run", *keys, "evaluate.max_new_tokens=64", "evaluate.decoded=1")
        (command,) = printed((run / "train.log").read_text(), "vLLM")
        with vllm([*shlex.split(command), "--enable-scale-out"], tmp_path / "vllm.log") as url:
            found = evaluate(run, f"evaluate.url={url}")
            with pytest.raises(UserError, match=r"Its pixel limit must be that of data.max_pixels"):
                evaluate(run, f"evaluate.url={url}", "data.max_pixels=4096")
    print(f"ours {found.acceptance_length:.3f}; {found.served}; same answers {found.servers[-1]['same_answers']:.0%}")
    assert found.served["mismatch"] is None and 2 < found.acceptance_length < 7.7
    assert found.served["acceptance_length"] == pytest.approx(found.acceptance_length, rel=0.02)
