"""Check a new cluster in under two minutes. Use the launch script and the keys of the run that you plan.

COMMAND=check NODES=2 HEAD=first-host:29400 launch/nodes.sh target.name=Qwen/Qwen3-8B output_dir=/shared/run
torchrun --nproc_per_node 8 -m dflash_ddp.check target.name=Qwen/Qwen3-8B
"""

from dflash_ddp.cli.arguments import Reads
from dflash_ddp.cli.command import run
from dflash_ddp.config import Settings

KEYS = (
    "recipe",
    "output_dir",
    "device",
    "target.name",
    "target.gpus",
    "data.cache_dir",
    "compile.cache_dir",
    "topology",
    "distributed",
)
COMMON_KEYS = ("target.name", "output_dir", "target.gpus", "topology.drafters")


def main(settings: Settings) -> None:
    from dflash_ddp.stages.cluster_check import check_cluster

    check_cluster(settings)


if __name__ == "__main__":
    run(main, __doc__, KEYS, Reads(init=True), common=COMMON_KEYS)
