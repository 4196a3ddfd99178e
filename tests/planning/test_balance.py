"""The advice on the split."""

import pytest

from dflash_ddp.distributed.topology import Split
from dflash_ddp.planning.balance import advice


@pytest.mark.parametrize(
    ("drafters", "waits", "said"),
    [
        (3, (0.8, 0.0), "topology.drafters=1 should be 1.40x"),
        (1, (0.0, 0.7), "topology.drafters=3"),
        (1, (0.6, 0.0), "train.replay=2"),
        (3, (0.05, 0.1), None),
    ],
)
def test_a_role_that_waits_gets_the_better_split_named(drafters, waits, said):
    advised = advice(Split(8, drafters), 6, 1, *waits)
    assert advised is None if said is None else said in advised
