"""Fill the compile cache ahead of a run, for any split. It needs the target's config.json, and no weights or data.

python -m dflash_ddp.warmup recipe=qwen3_6_27b
python -m dflash_ddp.warmup recipe=qwen3_8b compile.cache_dir=/scratch/compiled
"""

from dflash_ddp import cli
from dflash_ddp.config import Settings
from dflash_ddp.console import log
from dflash_ddp.errors import UserError
from dflash_ddp.pipeline import adopt

KEYS = ("recipe", "device", "target", "data.row_tokens", "drafter", "compile")
KEYS_OF_TRAINING = ("train.anchors_per_row", "train.loss", "train.precision")


def main(settings: Settings) -> None:
    from dflash_ddp.pipeline import warming
    from dflash_ddp.pipeline.transport import feature_buffer
    from dflash_ddp.pretrained import load_config
    from dflash_ddp.ranks.compile_cache import CompileCache
    from dflash_ddp.ranks.topology import Launch, claim_device
    from dflash_ddp.target.fast import why_not_fast

    if not settings.compile.enabled:
        raise UserError("compile.enabled=false leaves nothing to warm up.")
    device, cache = claim_device(settings, Launch.from_environment()), CompileCache(settings.compile)
    spec = warming.planned_spec(settings)
    warming.check_precision(settings, spec, device)
    log.info(f"Warming up {cache.folder} for recipe {settings.recipe} on {device.type}.")
    with cache.use(fill=True):
        if not why_not_fast(load_config(settings.target), settings, device):
            warming.warm_up_fast_target(settings, device)
        learner = warming.new_learner(settings, spec, warming.blank_vocabulary(spec, device))
        width = len(spec.taps_for(settings.train.loss)) * spec.hidden_size
        record = warming.warm_up(learner, feature_buffer((settings.data.row_tokens, width), device))
    log.info(warming.describe_warm_up(record))


if __name__ == "__main__":
    cli.run(main, __doc__, KEYS + KEYS_OF_TRAINING, adopt)
