"""Fill the compile cache ahead of a run, for any split. It needs the target's config.json, and no weights or data.

python -m dflash_ddp.warmup recipe=qwen3_6_27b
python -m dflash_ddp.warmup recipe=qwen3_8b compile.cache_dir=/scratch/compiled
"""

from dflash_ddp import cli
from dflash_ddp.config import Settings
from dflash_ddp.console import log
from dflash_ddp.errors import UserError

KEYS = ("recipe", "device", "target.name", "data.row_tokens", "drafter", "train.anchors_per_row", "compile")


def main(settings: Settings) -> None:
    from dflash_ddp.drafter.spec import DrafterSpec
    from dflash_ddp.pipeline.transport import feature_buffer
    from dflash_ddp.pipeline.warming import blank_vocabulary, describe_warm_up, new_learner, warm_up
    from dflash_ddp.pretrained import load_facts
    from dflash_ddp.ranks.compile_cache import CompileCache
    from dflash_ddp.ranks.topology import Launch, claim_device

    if not settings.compile.enabled:
        raise UserError("compile.enabled=false leaves nothing to warm up.")
    device = claim_device(settings, Launch.from_environment())
    # The mask token is data to the compiled graphs, so any will do.
    spec = DrafterSpec.for_target(settings.drafter, load_facts(settings.target), settings.drafter.mask_token_id or 0)
    log.info(f"Warming up {CompileCache(settings.compile).folder} for recipe {settings.recipe} on {device.type}.")
    learner = new_learner(settings, spec, blank_vocabulary(spec, device))
    features = feature_buffer((settings.data.row_tokens, spec.feature_size), device)
    log.info(describe_warm_up(warm_up(settings, learner, features, fill=True)))


if __name__ == "__main__":
    cli.run(main, __doc__, KEYS)
