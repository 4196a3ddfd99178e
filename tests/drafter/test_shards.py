import pytest
import torch
from drafters import KINDS, learn, make_learner, make_row, make_spec

from dflash_ddp.benchmarks.workloads import WORKLOADS
from dflash_ddp.config import Settings
from dflash_ddp.config.sections import TrainSettings
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.drafter.optimizer import Optimizer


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
