"""The target's features for conversations with images, against transformers' processor and model."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from families import CPU, features_in_chunks, features_packed, grouped_matmul
from plain_kernels import attention, delta_rule
from seeing import SEEING, Oracle, asking, corpus_of, make_seeing, picture, seeing, settings_for, turn
from tiny import write_jsonl

from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.images.tokens import ImageTokens
from dflash_ddp.target import fast_tower, kernels, self_check
from dflash_ddp.target import vision as vision_module
from dflash_ddp.target.fast import FastPath
from dflash_ddp.target.image_inputs import ImageInputs
from dflash_ddp.target.loading import load_model
from dflash_ddp.target.self_check import checked_target
from dflash_ddp.target.vision import Vision

TAPS = [0, 1, 3]
WIDE, TALL, SAME_SIZE = picture(0, (160, 64)), picture(1, (64, 128), "JPEG"), picture(2, (160, 64))
CHATS = [
    asking(WIDE, "What is this?", answer="Blocks."),
    asking("Only words.", answer="Yes."),
    asking("Compare", TALL, "with", SAME_SIZE, WIDE, WIDE, answer="They differ."),
    asking(SAME_SIZE, "What is this?", answer="Blocks."),
    {
        "messages": [
            turn("user", "Hello."),
            turn("assistant", "Hi.") | {"weight": 0},
            turn("user", TALL),
            turn("assistant", "Tall."),
        ]
    },
]


@pytest.fixture(autouse=True)
def plain_kernels(monkeypatch):
    monkeypatch.setattr(kernels, "attention", attention)
    monkeypatch.setattr(kernels, "delta_rule", delta_rule)
    monkeypatch.setattr(kernels, "grouped_matmul", grouped_matmul)


def prepared(target, folder, *keys):
    write_jsonl(folder / "data.jsonl", CHATS)
    settings = settings_for(target, folder, *keys)
    return settings, list(corpus_of(settings).kept())


def checked(settings, chats, fast=None):
    model, vision = load_model(settings.target, CPU), Vision(settings, CPU)
    target, _ = checked_target(model, load_facts(settings.target), TAPS, chats, fast, True, vision)
    assert not any("self-check" in note for note in target.notes)
    return target


def expected(oracle, chats):
    return torch.cat(
        [oracle.features(raw["messages"], TAPS)[: len(ids)] for raw, (ids, _) in zip(CHATS, chats, strict=True)]
    )


@pytest.mark.parametrize("family", SEEING)
def test_features_equal_transformers_in_a_packed_row_and_across_chunks(family, tmp_path, monkeypatch):
    monkeypatch.setattr(vision_module, "VALUES_AT_ONCE", 130_000)
    settings, chats = prepared(seeing(family), tmp_path)
    oracle = Oracle(seeing(family))
    for raw, (ids, mask) in zip(CHATS, chats, strict=True):
        assert ImageTokens(settings).plain(ids) == oracle.inputs(raw["messages"])["input_ids"][0].tolist()
        assert not mask[ids < 0].any()
    theirs, target = expected(oracle, chats), checked(settings, chats)
    torch.testing.assert_close(features_packed(target, chats), theirs, atol=3e-4, rtol=1e-3)
    for row_tokens in (7, 50):
        torch.testing.assert_close(features_in_chunks(target, chats, row_tokens), theirs, atol=3e-4, rtol=1e-3)
    if family != "gemma4":
        target.stop_packing()
        torch.testing.assert_close(features_packed(target, chats), theirs, atol=3e-4, rtol=1e-3)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl", "idefics3"])
def test_the_fast_path_gives_the_same_features(family, tmp_path):
    settings, chats = prepared(seeing(family), tmp_path)
    theirs, target = expected(Oracle(seeing(family)), chats), checked(settings, chats, FastPath(600, compiled=False))
    torch.testing.assert_close(features_packed(target, chats), theirs, atol=3e-4, rtol=1e-3)
    target.fast.configure(FastPath(9, compiled=False))
    torch.testing.assert_close(features_in_chunks(target, chats, 9), theirs, atol=3e-4, rtol=1e-3)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_vl_moe"])
def test_mixtures_read_images_too(family, tmp_path):
    experts = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, shared_expert_intermediate_size=16)
    folder = make_seeing(tmp_path / "target", family, **experts)
    settings, chats = prepared(folder, tmp_path)
    ours = features_packed(checked(settings, chats), chats)
    torch.testing.assert_close(ours, expected(Oracle(folder), chats), atol=3e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "limit", "options"),
    [
        ("qwen3_5", 4096, {"size": {"shortest_edge": 4096, "longest_edge": 4096}}),
        ("gemma4", 30_000, {"max_soft_tokens": 140}),
        ("idefics3", 2000, {"size": {"longest_edge": 32}}),
    ],
)
def test_a_pixel_limit_is_the_processors_own(family, limit, options, tmp_path):
    _, usual = prepared(seeing(family), tmp_path)
    settings, chats = prepared(seeing(family), tmp_path, f"data.max_pixels={limit}")
    assert len(chats[0][0]) != len(usual[0][0])
    ours = features_packed(checked(settings, chats), chats)
    torch.testing.assert_close(ours, expected(Oracle(seeing(family), **options), chats), atol=3e-4, rtol=1e-3)
    with pytest.raises(UserError, match=r"data.max_pixels=10 is not possible"):
        prepared(seeing(family), tmp_path, "data.max_pixels=10")


@pytest.mark.parametrize(
    ("family", "left_out"),
    [("qwen3_5", {"rope_position": None}), ("qwen3_vl", {"after_layers": []}), ("gemma4", {"sees_ahead": None})],
)
def test_the_self_check_notices_each_familys_trap(family, left_out, tmp_path, monkeypatch):
    settings, chats = prepared(seeing(family), tmp_path)
    part = ImageInputs.part
    monkeypatch.setattr(ImageInputs, "part", lambda *given: replace(part(*given), **left_out))
    with pytest.raises(UserError, match="The self-check failed"):
        checked(settings, chats)


def test_the_self_check_notices_a_fault_in_the_faster_tower_and_its_remedy_works(tmp_path, monkeypatch):
    settings, chats = prepared(seeing("qwen3_vl"), tmp_path)
    monkeypatch.setattr(fast_tower, "_rotated", lambda vectors, *_: vectors)
    with pytest.raises(UserError, match="the vision tower's output differs"):
        checked(settings, chats)
    ours = features_packed(checked(settings.with_values({"target.fast": False}), chats), chats)
    torch.testing.assert_close(ours, expected(Oracle(seeing("qwen3_vl")), chats), atol=3e-4, rtol=1e-3)


def test_a_bare_prompt_is_checked_past_its_image_and_judged_by_more_than_the_tokens_before_it(tmp_path, monkeypatch):
    settings, ((ids, _), *_) = prepared(seeing("qwen3_5"), tmp_path)
    prompts, compared, errors = [(ids, np.zeros(len(ids), bool))], [], self_check._feature_errors

    def watched(target, readings):
        compared.extend(len(each.features) for each in readings)
        return errors(target, readings)

    monkeypatch.setattr(self_check, "_feature_errors", watched)
    monkeypatch.setattr(self_check, "ANSWER_TOKENS", int(np.argmax(ids < 0)) + 5)  # So many end inside the image.
    fast = FastPath(3 * self_check.ANSWER_TOKENS, compiled=False)
    checked(settings, prompts, fast)
    assert compared == [fast.row_tokens // 3]
    part = ImageInputs.part
    monkeypatch.setattr(ImageInputs, "part", lambda *given: replace(part(*given), rope_position=None))
    with pytest.raises(UserError, match="The self-check failed"):
        checked(settings, prompts, fast)


@pytest.mark.parametrize("family", SEEING)
def test_text_alone_loads_no_layer_of_the_tower(family, tmp_path):
    settings, chats = prepared(seeing(family), tmp_path)
    model = load_model(settings.target, CPU)
    assert not [
        name for name, _ in model.named_parameters() if "vis" in name and (".blocks." in name or ".layers." in name)
    ]
    assert "wrapper" not in vars(checked(settings, chats[1:2]).vision)
