"""The feature loss, against a slot-by-slot sum whose gradient autograd takes through the whole model."""

import pytest
import torch
from drafters import KINDS, export_to, gradients, learn, make_learner, make_row, make_spec
from safetensors.torch import load_file

from dflash_ddp.drafter.learner import Totals
from dflash_ddp.drafter.losses import predicted_columns
from dflash_ddp.drafter.model import Drafter, DrafterInput, parameter_count

ROW = make_row([(4, 9), (3, 3), (2, 12)], 40)


class Recording:
    """Stages that cut nothing apart, and keep each layer's output."""

    sparse = False

    def __init__(self):
        self.outputs = []

    def context(self, drafter, features):
        return drafter.context(features)

    def layer(self, layer, slots, table, context, context_table, mask):
        self.outputs.append(layer(slots, table, layer.self_attn.keys_values(context, context_table), mask))
        return self.outputs[-1]

    def drafts(self, drafter, slots):
        return drafter.drafts(slots)


def of_unit_size(vector):
    return vector / vector.square().mean().sqrt()


def plain_gradients(learner, blocks, features, weight):
    """The gradients for two layers and three taps, where the first layer predicts the middle tap."""
    spec, stages = learner.spec, Recording()
    drafter = Drafter(spec, scales_features=True, reads_out=True)
    drafter.load_state_dict(learner.drafter.state_dict())
    given = DrafterInput(features, ROW.position, blocks.previous[:, 0], blocks.anchor, blocks.start, spec.block_size)
    drafter(given, learner.vocabulary, stages)
    taps, total = (features[:, :96] * drafter.feature_scale).split(32, 1), 0
    for output, readout, tap in zip(stages.outputs, drafter.readouts, taps[1:], strict=True):
        for block, anchor in enumerate(blocks.anchor.tolist()):
            for slot in range(spec.block_size):
                draft = slot if spec.from_anchor else max(0, slot - 1)
                if blocks.valid[block, draft]:
                    error = readout(of_unit_size(output[block, slot])) - of_unit_size(tap[anchor + draft])
                    total = total + weight / 2 * torch.exp(torch.tensor(-draft / 3)) * error.square().mean()
    total.backward()
    return {name: 0 if each.grad is None else each.grad for name, each in drafter.named_parameters()}


@pytest.mark.parametrize(("kind", "loss"), [("dflash", "ce"), ("dflash2", "kl"), ("dspark", "dspark")])
def test_it_adds_the_gradient_of_each_layers_error_and_leaves_the_reported_loss_alone(kind, loss):
    spec = make_spec(**KINDS[kind], target_layer_ids=[0, 1, 3])
    faint, heavy = (make_learner(spec, 30, loss=loss, gamma=3, feature_loss=weight) for weight in (1e-9, 7.0))
    learn(faint, ROW)
    blocks, features = learn(heavy, ROW)
    expected, without = plain_gradients(heavy, blocks, features, 7.0), gradients(faint)
    assert expected["fc.weight"].any() and expected["readouts.0.weight"].any()
    for name, gradient in gradients(heavy).items():
        torch.testing.assert_close(gradient, without[name] + expected[name], rtol=1e-3, atol=1e-4, msg=name)
    assert Totals.read(heavy.totals).loss == Totals.read(faint.totals).loss


@pytest.mark.parametrize(
    ("layers", "taps", "expected"), [(5, 10, [3, 5, 6, 8, 9]), (2, 10, [6, 9]), (1, 10, [9]), (3, 1, [0, 0, 0])]
)
def test_deeper_layers_predict_deeper_taps(layers, taps, expected):
    columns = predicted_columns(make_spec(windows=[None] * layers, target_layer_ids=list(range(taps))))
    assert columns == [slice(32 * tap, 32 * tap + 32) for tap in expected]


def test_the_readouts_start_silent_count_as_trained_and_are_not_exported(tmp_path):
    spec, train = make_spec(), make_learner(make_spec(), feature_loss=1.0).train
    drafter = Drafter(spec, reads_out=True)
    assert not any(each.any() for each in drafter.readouts.parameters())
    assert parameter_count(spec, train) == parameter_count(spec) + 2 * 32**2
    export_to(tmp_path / "drafter", spec, drafter.state_dict())
    assert load_file(tmp_path / "drafter/model.safetensors").keys() == Drafter(spec).state_dict().keys()


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.05), ("fp8", 0.25)])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_in_fewer_bits_its_gradients_are_close_to_those_of_float32(device, precision, tolerance):
    spec, keys = make_spec(vocab_size=112, mlp_size=64), dict(device=device, feature_loss=50.0)
    exact = make_learner(spec, 32, **keys)
    ours = make_learner(spec, 32, torch.bfloat16, compiled=device == "cuda", precision=precision, **keys)
    for learner in (exact, ours):
        learn(learner, make_row([(9, 60), (5, 40)], 128))
    found, expected = gradients(ours), gradients(exact)
    for name in ("readouts.0.weight", "readouts.1.weight", "layers.1.mlp.down_proj.weight", "fc.weight"):
        assert (found[name] - expected[name]).norm() < tolerance * expected[name].norm(), name
