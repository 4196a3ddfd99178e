"""The optimizers, whole and in shards, and the schedules of the learning rate."""

import pytest
import torch
from drafters import KINDS, gradients, learn, make_learner, make_row, make_spec
from peers import speculators

from dflash_ddp.benchmarks.workloads import WORKLOADS
from dflash_ddp.config import Settings
from dflash_ddp.config.sections import TrainSettings
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.drafter.optimizer import Optimizer, learning_rate


def test_steps_equal_plain_adamw_on_the_clipped_mean_gradient():
    train = TrainSettings(weight_decay=0.1, max_grad_norm=0.5)
    learner = make_learner(make_spec())
    optimizer = Optimizer(learner.drafter, train)
    plain = [parameter.detach().clone() for parameter in learner.drafter.parameters()]
    adamw = torch.optim.AdamW([{"params": [each], "weight_decay": 0.1 * (each.ndim - 1)} for each in plain], 1e-2)
    for step in range(3):
        learn(learner, make_row([(3, 20)], 32, step))
        learn(learner, make_row([(9, 2)], 32, step))
        weight = learner.totals[1].item()
        for each, gradient in zip(plain, gradients(learner).values(), strict=True):
            each.grad = gradient / weight
        assert torch.nn.utils.clip_grad_norm_(plain, 0.5) > 0.5
        adamw.step()
        optimizer.step(1e-2, weight, optimizer.gradient_norm().item() / weight)
        learner.clear()
    torch.testing.assert_close([each.detach() for each in learner.drafter.parameters()], plain, atol=1e-4, rtol=0)


def test_small_updates_move_norm_weights_under_bf16_compute():
    learner = make_learner(make_spec(), dtype=torch.bfloat16)
    optimizer, before = Optimizer(learner.drafter, TrainSettings()), learner.drafter.norm.weight.detach().clone()
    learn(learner, make_row([(3, 20)], 32))
    optimizer.step(1e-4, 1.0, 1.0)
    assert (learner.drafter.norm.weight - before).abs().tolist() == pytest.approx([1e-4] * 32, rel=0.01)
    assert {tensor.dtype for tensor in optimizer.state().values()} == {torch.float32}


def test_learning_rate_rises_then_falls_along_a_cosine_and_wastes_no_step():
    rates = [learning_rate(TrainSettings(lr=2.0), step, 100, warmup=4) for step in range(1, 101)]
    assert rates[:5] == [0.5, 1.0, 1.5, 2.0, 2.0]
    assert rates[52] == pytest.approx(1.0)
    assert rates[4:] == sorted(rates[4:], reverse=True) and 0 < rates[-1] < 1e-3


@pytest.mark.parametrize("kind", KINDS)
def test_muon_takes_the_matrices_that_speculators_gives_it_and_steps_as_torch_does(kind):
    learner = make_learner(make_spec(**KINDS[kind]))
    optimizer = Optimizer(learner.drafter, TrainSettings(optimizer="muon", max_grad_norm=1e9))
    for_muon = dict(speculators("train.optimizers").split_named_params_for_muon(learner.drafter)[0])
    assert {name.removesuffix(".momentum_buffer") for name in optimizer.state() if "momentum" in name} == set(for_muon)

    learn(learner, make_row([(3, 20)], 32))
    before, plain = learner.drafter.fc.weight.detach().clone(), learner.drafter.fc.weight.detach().clone()
    plain.grad = learner.drafter.fc.weight.grad.clone()
    torch.optim.Muon([plain], 1e-2, weight_decay=0, adjust_lr_fn="match_rms_adamw").step()
    optimizer.step(1e-2, 1.0, 1.0)
    assert (learner.drafter.fc.weight - plain).norm() < 0.2 * (plain - before).norm()  # torch's own is in bf16.


def test_wsd_holds_its_peak_so_a_run_made_longer_has_had_the_same_rates():
    train = TrainSettings(lr=2.0, schedule="wsd")
    short, long = ([learning_rate(train, step, steps, 4) for step in range(1, steps + 1)] for steps in (100, 300))
    assert short[:81] == long[:81] == [0.5, 1.0, 1.5] + [2.0] * 78
    assert short[90] == pytest.approx(1.1) and short[-1] == pytest.approx(0.2, abs=0.02)


def test_a_trapezoid_holds_its_peak_and_then_falls_along_a_line_to_zero():
    train = TrainSettings(lr=6.0, schedule="trapezoid", decay_share=0.6)
    assert [learning_rate(train, step, 10, 2) for step in range(1, 11)] == pytest.approx([3, 6, 6, 6, 6, 5, 4, 3, 2, 1])


@pytest.mark.parametrize(("steps", "peak"), [(50, 6), (100, 6), (800, 3), (2700, 2)])
def test_a_run_longer_than_lr_steps_has_a_lower_peak(steps, peak):
    train = TrainSettings(lr=6.0, lr_steps=100)
    assert max(learning_rate(train, step, steps, 4) for step in range(1, steps + 1)) == pytest.approx(peak)


@pytest.mark.parametrize("shards", [3, 64])
@pytest.mark.parametrize("name", ["adamw", "muon", "normuon"])
def test_shards_together_make_the_steps_and_hold_the_state_of_one_optimizer(name, shards):
    train, results = TrainSettings(optimizer=name, weight_decay=0.1), []
    for count in (1, shards):
        learner = make_learner(make_spec(**KINDS["dflash2"]))
        optimizers = [Optimizer(learner.drafter, train, shard, count) for shard in range(count)]
        for seed in range(3):
            learn(learner, make_row([(3, 20)], 32), seed)
            for optimizer in optimizers:
                optimizer.step(1e-2, 7, 3)
            learner.clear()
        state = [each for optimizer in optimizers for each in optimizer.state().items()]
        assert sorted((key, each.shape) for key, each in state) == sorted(optimizers[0].state_shapes.items())
        results.append(learner.drafter.state_dict() | dict(state))
    torch.testing.assert_close(*results)


def test_at_the_27b_shape_each_of_three_holds_8_gib_less_and_does_a_third_of_muons_work():
    with torch.device("meta"):
        drafter = Drafter(WORKLOADS["27b"].fitted(Settings())[1])

    def gib(*shard):
        return sum(each.nbytes for each in Optimizer(drafter, TrainSettings(), *shard).state().values()) / 2**30

    def flops(*shard):
        return Optimizer(drafter, TrainSettings(optimizer="normuon"), *shard).normuon.flops()

    assert all(gib(shard, 3) < gib() - 8 and flops(shard, 3) < 0.37 * flops() for shard in range(3))
