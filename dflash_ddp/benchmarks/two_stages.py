"""The real `capture` and `train`, at Qwen3-8B's shape with random weights, as recipe=auto has them on a 24 GB GPU."""

import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dflash_ddp.benchmarks.timing import peak_gib, start_afresh
from dflash_ddp.benchmarks.workloads import WORKLOADS
from dflash_ddp.config import Settings
from dflash_ddp.core.devices import Gpu
from dflash_ddp.planning.auto import auto_values
from dflash_ddp.reporting.metrics import read_metrics
from dflash_ddp.stages.capture import capture
from dflash_ddp.stages.pipeline import train
from dflash_ddp.training.models import random_model

SMALL_GPU = Gpu((8, 9), int(23.5 * 2**30))
CONVERSATIONS, LENGTH, STEPS = 48, 1024, 10


def measure_two_stages(given: Settings, device: torch.device) -> dict[str, Any]:
    """It needs 60 GB in the temporary folder. The states are still in the page cache when they are read."""
    config = WORKLOADS["8b"].config()
    with tempfile.TemporaryDirectory() as scratch:
        settings = Settings(recipe="auto", output_dir=f"{scratch}/run", compile=given.compile)
        settings = settings.with_values(auto_values(settings, (), config, SMALL_GPU))
        paths = {
            "target.name": f"{scratch}/target",
            "data.path": f"{scratch}/ids.jsonl",
            "features.path": f"{scratch}/h",
        }
        brief = {"train.steps": STEPS, "data.holdout": 0, "validation.every": 0, "checkpoint.keep": 1}
        # Random layers amplify FP8's rounding.
        settings = settings.with_values(paths | brief | {"evaluate.prompts": 0, "target.fp8_tolerance": None})
        _write_inputs(settings, config, device)

        results: dict[str, Any] = {"row_tokens": settings.data.row_tokens, "anchors": settings.train.anchors_per_row}
        for stage in (capture, train):
            start_afresh()
            stage(settings)
            results[f"{stage.__name__}_peak_gib"] = peak_gib()
        steady = read_metrics(settings.run_dir.metrics)[2:]
    return results | {
        "drafter_wait": statistics.fmean(each["drafter_wait"] for each in steady),
        "tokens_per_second": steady[-1]["tokens_per_second"],
    }


def _write_inputs(settings: Settings, config: Any, device: torch.device) -> None:
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    random_model(config, config.num_hidden_layers, device).save_pretrained(settings.target.name)
    letters = Tokenizer(models.BPE({chr(code): code for code in range(128)}, []))
    template = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}\0{% endfor %}"
    template += "{{ 'assistant: ' if add_generation_prompt }}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="\0", chat_template=template)
    tokenizer.save_pretrained(settings.target.name)
    drawn = np.random.default_rng(0).integers(128, size=(CONVERSATIONS, LENGTH)).tolist()
    lines = (json.dumps({"input_ids": ids, "loss_mask": [0] + [1] * (LENGTH - 1)}) + "\n" for ids in drawn)
    Path(settings.data.path).write_text("".join(lines))
