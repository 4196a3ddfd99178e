"""Which rank does what, and on which GPU."""

import os

import pytest
import torch
from harness import settings_from

from dflash_ddp.core.errors import UserError
from dflash_ddp.distributed import topology
from dflash_ddp.distributed.topology import Launch, Split, claim_device


@pytest.mark.parametrize(
    ("world", "overrides", "drafters", "senders"),
    [
        (8, [], 3, [3, 4, 5, 6, 7]),
        (1, [], 1, [0]),
        (2, [], 1, [1]),
        (8, ["topology.drafters=7"], 7, [7]),
        (8, ["topology.drafters='7'"], 7, [7]),
        (8, ["topology.drafters=all"], 8, list(range(8))),
        (8, ["target.gpus=2"], 4, [4, 6]),
    ],
)
def test_drafters_are_the_first_ranks(world, overrides, drafters, senders):
    split = Split.choose(settings_from(*overrides), world)
    assert (split.drafters, list(split.senders)) == (drafters, senders)


@pytest.mark.parametrize(
    ("nodes", "overrides", "roles"),
    [
        ((8, 8), [], "dddttttt dddttttt"),
        ((8, 8), ["target.gpus=2"], "ddddtttt ddddtttt"),
        ((8, 8), ["target.gpus=8"], "dddddddd tttttttt"),
        ((8, 4), [], "dddttttt dttt"),
        ((1, 1, 1), [], "d t t"),
        ((2, 2, 2), ["target.gpus=4"], "dd tt tt"),
    ],
)
def test_each_node_gets_its_share_of_both_roles_where_a_target_fits_inside_one(nodes, overrides, roles):
    split = Split.choose(settings_from(*overrides), sum(nodes), nodes)
    assert "".join(split.role(rank)[0] for rank in range(sum(nodes))) == roles.replace(" ", "")


@pytest.mark.parametrize(
    ("world", "override"),
    [
        (8, "topology.drafters=8"),
        (1, "topology.drafters=2"),
        (2, "target.gpus=2"),
        (1, "target.gpus=2"),
        (8, "topology.drafters=some"),
        (8, "topology.drafters=0"),
        (8, "topology.drafters=all target.gpus=2"),
        (2, "topology.generators=1"),
        (8, "topology.generators=1 topology.drafters=all"),
        (8, "topology.generators=5 topology.drafters=3"),
        (8, "topology.generators=3 target.gpus=2"),
    ],
)
def test_a_split_with_no_room_for_the_target_is_refused(world, override):
    with pytest.raises(UserError, match=override.split()[0]):
        Split.choose(settings_from(*override.split()), world)


@pytest.mark.parametrize(
    ("split", "roles"),
    [
        (Split(8, 3, generators=4), "dddtgggg"),
        (Split(16, 6, nodes=(8, 8), generators=6), "dddttggg dddttggg"),
        (Split(8, 2, target_gpus=2, generators=4), "ddttgggg"),
        (Split(3, 3), "bbb"),
    ],
)
def test_generators_are_whole_replicas_spread_over_the_nodes(split, roles):
    assert "".join(split.role(rank)[0] for rank in range(split.world)) == roles.replace(" ", "")
    assert {split.role(rank) for rank in split.senders} <= {"target", "both"}


@pytest.mark.parametrize("listed", [None, "7,6,5,4,3,2,1,0", ",".join(f"GPU-{letter}" for letter in "abcdefgh")])
def test_each_of_eight_ranks_sees_its_own_gpu_first_and_its_peers_after(listed, monkeypatch):
    settings = settings_from()
    gpus = (listed or "0,1,2,3,4,5,6,7").split(",")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    for rank in range(8):
        monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": listed} if listed else {})
        assert claim_device(settings, Launch(8 + rank, 16, 1, rank, 8)) == torch.device("cuda:0")
        visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        assert (visible[0], sorted(visible), os.environ["LOCAL_RANK"]) == (gpus[rank], sorted(gpus), "0")
    with pytest.raises(UserError, match="9 ranks"):
        claim_device(settings, Launch(0, 9, 0, 0, 9))


def test_a_gpu_that_torch_cannot_use_is_an_error_unless_the_cpu_is_asked_for(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(topology, "_machine_has_gpu", lambda: True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(UserError, match="device=cpu"):
        claim_device(settings_from(), Launch())
    assert claim_device(settings_from("device=cpu"), Launch()).type == "cpu"
