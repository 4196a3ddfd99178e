"""Measure a drafter's acceptance length, and its speedup in a server. Each result is kept in evaluations/.

The target and the thinking mode are those that the export records, unless you give them.

python -m dflash_ddp.evaluate output_dir=runs/Qwen3-8B 'evaluate.suites=[gsm8k,humaneval,mt_bench]'
python -m dflash_ddp.evaluate output_dir=runs/Qwen3-8B evaluate.url=http://localhost:8000
python -m dflash_ddp.evaluate output_dir=runs/Qwen3-8B evaluate.baseline_url=http://localhost:8001
python -m dflash_ddp.evaluate drafter.path=my/drafter evaluate.path=prompts.jsonl evaluate.temperature=1
"""

from dflash_ddp.cli.arguments import Reads
from dflash_ddp.cli.command import run
from dflash_ddp.config import Settings

KEYS = ("output_dir", "seed", "device", "drafter.path", "evaluate", "target", "data.thinking", "data.template_kwargs")
COMMON_KEYS = (
    "output_dir",
    "drafter.path",
    "evaluate.suites",
    "evaluate.path",
    "evaluate.prompts",
    "evaluate.max_new_tokens",
    "evaluate.temperature",
    "evaluate.url",
    "evaluate.baseline_url",
)


def main(settings: Settings) -> None:
    from dflash_ddp.evaluation.command import evaluate

    evaluate(settings, owns_process=True)


if __name__ == "__main__":
    run(main, __doc__, KEYS, Reads(export=True), common=COMMON_KEYS)
