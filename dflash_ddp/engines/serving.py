"""The commands that serve an export."""

import json
import shlex

from dflash_ddp.core.files import read_json
from dflash_ddp.core.run_dir import ExportDir


def serving_commands(export: ExportDir, target: str, drafter: str) -> dict[str, str]:
    """By engine. vLLM counts drafts; SGLang counts a DFlash block's slots, but DSpark's drafts."""
    config = read_json(export.config)
    dspark, drafts = "markov_rank" in config, config["block_size"] - (not config.get("sample_from_anchor"))
    method = "dspark" if dspark else "dflash"
    revision = ["--revision", pinned] if (pinned := read_json(export.provenance).get("revision")) else []
    speculation = json.dumps({"method": method, "model": drafter, "num_speculative_tokens": drafts})
    sglang = ["python", "-m", "sglang.launch_server", "--model-path", target, *revision]
    sglang += ["--speculative-algorithm", method.upper(), "--speculative-draft-model-path", drafter]
    sglang += ["--speculative-dspark-block-size" if dspark else "--speculative-num-draft-tokens"]
    return {
        "vLLM": shlex.join(["vllm", "serve", target, *revision, "--speculative-config", speculation]),
        "SGLang": shlex.join([*sglang, str(drafts if dspark else drafts + 1)]),
    }
