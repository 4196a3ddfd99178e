"""Images with SmolVLM's real weights, and in bf16 on a GPU with compiled layers and CUDA graphs."""

import io
import os
from collections import deque

import pytest
import torch
from families import CPU, features_in_chunks, features_packed
from seeing import Oracle, asking, corpus_of, make_shaped, picture, seeing, settings_for
from tiny import write_jsonl

from dflash_ddp.benchmarks.pictures import draw_picture
from dflash_ddp.core.compile_cache import graphs_traced
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.generation.batches import ContinuousBatch, Request
from dflash_ddp.generation.local import fastest_batch
from dflash_ddp.images.tokens import ImageTokens
from dflash_ddp.target.fast import FastPath
from dflash_ddp.target.loading import load_model
from dflash_ddp.target.self_check import checked_target, relative_error
from dflash_ddp.target.vision import Vision, as_transformers_reads

SMOLVLM = os.environ.get("SMOLVLM", "HuggingFaceTB/SmolVLM-256M-Instruct")
GPU = torch.device("cuda", 0)
CHATS = [
    asking(picture(0, (256, 192)), "What is this?", answer="Blocks of several colours."),
    asking("Only words.", answer="Yes, only words."),
    asking("Compare", picture(1, (128, 256)), "with", picture(2), answer="They differ."),
]


def drawn(seed, size):
    encoded = io.BytesIO()
    draw_picture(seed).resize(size).save(encoded, "PNG")
    return encoded.getvalue()


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_smolvlms_features_equal_transformers_in_a_packed_row_and_across_chunks(tmp_path):
    chats = [
        asking(drawn(0, (800, 200)), "What is this?", answer="A dialog."),
        CHATS[1],
        asking("Compare", drawn(1, (100, 500)), "with", drawn(2, (900, 150)), answer="They differ."),
    ]
    write_jsonl(tmp_path / "data.jsonl", chats)
    settings, oracle, taps = settings_for(SMOLVLM, tmp_path), Oracle(SMOLVLM), [0, 14, 28]
    ours = list(corpus_of(settings).kept())
    for chat, (ids, _) in zip(chats, ours, strict=True):
        assert ImageTokens(settings).plain(ids) == oracle.inputs(chat["messages"])["input_ids"][0].tolist()
    theirs = torch.cat([oracle.features(chat["messages"], taps) for chat in chats])
    model, vision = load_model(settings.target, CPU), Vision(settings, CPU)
    target, _ = checked_target(model, load_facts(settings.target), taps, ours[1:2], vision=vision)
    for features in (features_packed(target, ours), features_in_chunks(target, ours, 100)):
        errors = (features - theirs).norm(dim=1) / theirs.norm(dim=1)
        print(f"worst error {errors.max():.2g}")
        assert errors.max() < 1e-3


def on_gpu(family, folder):
    target = seeing(family) if family == "gemma4" else make_shaped(folder / "target", family)
    write_jsonl(folder / "data.jsonl", CHATS)
    settings = settings_for(target, folder, "device=cuda", f"compile.cache_dir={folder / 'cache'}")
    return settings, list(corpus_of(settings).kept()), load_model(settings.target, GPU), Vision(settings, GPU)


@torch.no_grad()
def read_whole(model, vision, ids):
    with as_transformers_reads(model, vision, torch.tensor(ids)[None]) as (whole, inputs):
        return whole(**inputs, use_cache=False, output_hidden_states=True)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl", "gemma4"])
def test_features_on_a_gpu_are_transformers_and_images_cause_no_recompile(family, tmp_path):
    settings, chats, model, vision = on_gpu(family, tmp_path)
    last = len(model.get_decoder().layers) - 1
    unchanged = Vision(settings.with_values({"target.fast": False}), GPU)
    theirs = torch.cat([read_whole(model, unchanged, ids).hidden_states[-1][0] for ids, _ in chats]).float()
    fast, bound = FastPath(512), 0.03
    if family == "gemma4":  # Its random tower magnifies rounding, so the bound is what bf16 costs transformers itself.
        oracle = Oracle(settings.target.name)
        exact = [oracle.model.model(**oracle.inputs(chat["messages"])).last_hidden_state[0] for chat in CHATS]
        fast, bound = None, relative_error(theirs.cpu(), torch.cat(exact).detach()).item()
    target, _ = checked_target(model, load_facts(settings.target), [last], chats[1:2], fast, True, vision)
    graphs = graphs_traced()
    for ours in (features_packed(target, chats), features_in_chunks(target, chats, 40)):
        error = float(relative_error(ours, theirs))
        print(f"mean error {error:.4f} of at most {bound:.4f}")
        assert error < bound
    assert graphs_traced() == graphs


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl", "gemma4"])
def test_answers_on_a_gpu_are_greedy_but_for_rounding(family, tmp_path):
    settings, chats, model, vision = on_gpu(family, tmp_path)
    requests = [Request(ids[: mask.argmax()].tolist(), 40, greedy=True) for ids, mask in chats]
    with fastest_batch(load_model(settings.target, GPU), settings, []) as batch:
        assert isinstance(batch, ContinuousBatch)
        waiting, ended = deque(requests), []
        while len(ended) < len(requests):
            ended += batch.advance(waiting)
    for request in requests:
        logits = read_whole(model, vision, request.prompt + request.answer[:-1]).logits[0, -40:].float()
        loss = (logits.amax(1) - logits[range(40), request.answer]) / logits[logits != 0].std()
        print(f"mean loss {loss.mean():.4f} deviations")
        assert loss.mean() < 0.02
