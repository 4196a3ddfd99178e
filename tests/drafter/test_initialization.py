"""The first weights that train.initialization=target gives."""

from functools import partial

import pytest
import torch
from drafters import export_to
from families import CPU, FAMILIES, TAPS, conversations, features_alone, load_target, reference, saved

from dflash_ddp.config.sections import DrafterSettings
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.drafter.importing import load_drafter
from dflash_ddp.drafter.initialization import start_from_target
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.target.loading import read_layer

CHATS = conversations([60, 40])


def started(family, **sizes):
    settings = saved(family)
    target, vocabulary = load_target(settings, TAPS, CPU, CHATS)
    keys = DrafterSettings(kind="dflash2", layers=2, target_layer_ids=TAPS, **sizes)
    drafter = Drafter(DrafterSpec.for_target(keys, load_facts(settings), 0), scales_features=True)
    copied = start_from_target(drafter, vocabulary, torch.tensor(target.feature_rms), partial(read_layer, settings))
    return drafter, vocabulary, copied


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_finite_weights_and_logits_of_unit_spread(family):
    drafter, vocabulary, _ = started(family)
    assert all(each.isfinite().all() for each in drafter.state_dict().values())
    logits = drafter.norm(torch.randn(200, 64)) @ vocabulary.head.T * vocabulary.logit_scale
    assert logits.detach().var(1).mean() == pytest.approx(1, rel=0.1)


def test_layers_are_copies_from_evenly_spaced_depths_where_the_shapes_fit():
    (drafter, _, copied), model = started("qwen3"), reference(saved("qwen3"))
    assert copied == 6  # Its heads of 16 are no size for a drafter, so only the MLPs fit.
    for ours, depth in zip(drafter.layers, (1, 4), strict=True):
        theirs = model.model.layers[depth].mlp.down_proj.weight
        torch.testing.assert_close(ours.mlp.down_proj.weight, theirs * 0.02 / theirs.std())


def test_a_narrower_mlp_has_the_targets_strongest_neurons_whole():
    ours, theirs = started("qwen3", mlp_size=16)[0].layers[1].mlp, reference(saved("qwen3")).model.layers[4].mlp

    def neurons(mlp):
        return mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight.T

    strength = [(up.norm() * down.norm()).item() for _, up, down in zip(*neurons(theirs), strict=True)]
    strongest = sorted(range(len(strength)), key=strength.__getitem__, reverse=True)[:16]
    for copy, original in zip(neurons(ours), neurons(theirs), strict=True):
        torch.testing.assert_close(copy, original[strongest] * 0.02 / original[strongest].std())


def test_each_head_starts_by_passing_on_a_part_of_what_it_attends_to():
    drafter = started("qwen3")[0]
    attention, spec = drafter.layers[0].self_attn, drafter.spec
    assert attention.o_proj.weight.std().item() == pytest.approx(0.02, rel=0.05) and spec.heads > spec.kv_heads > 1
    values = attention.v_proj.weight.split(spec.head_size)
    for head, output in enumerate(attention.o_proj.weight.split(spec.head_size, 1)):
        round_trip = output @ values[head * spec.kv_heads // spec.heads]
        assert round_trip.diagonal().mean().item() == pytest.approx(0.7 * spec.head_size * 0.02**2, rel=0.1)


def test_features_are_evened_out_and_the_export_gives_the_same_context_from_raw_ones(tmp_path):
    drafter, features = started("qwen3")[0], features_alone(reference(saved("qwen3")), CHATS)
    sizes = (features * drafter.feature_scale).square().mean(0).sqrt()
    assert sizes.min() > 0.8 and sizes.max() < 1.25
    export_to(tmp_path / "drafter", drafter.spec, drafter.state_dict())
    exported = load_drafter(tmp_path / "drafter", load_facts(saved("qwen3")), CPU, torch.float32)
    torch.testing.assert_close(exported.context(features), drafter.context(features), atol=0.02, rtol=0)


def test_the_selector_starts_silent_on_the_heads_principal_components():
    drafter, vocabulary, _ = started("qwen3")
    selector, centred = drafter.candidate_selector, vocabulary.head - vocabulary.head.mean(0)
    leading = torch.linalg.svd(centred, full_matrices=False).U[:, :3] * 0.3 * len(centred) ** 0.5
    torch.testing.assert_close(selector.successor_codebook[:, :3].abs(), leading.abs(), atol=1e-3, rtol=0)
    assert not selector(torch.randn(64), *selector.codes(torch.tensor(1), torch.arange(9))).any()
