"""Whether FP8 costs the drafter anything: real runs in each precision, for a small target that is trained here."""

import subprocess
import sys
import tempfile
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dflash_ddp.config import Settings
from dflash_ddp.core.files import read_json
from dflash_ddp.core.overrides import overrides
from dflash_ddp.core.pretrained import load_tokenizer
from dflash_ddp.core.run_dir import RunDir
from dflash_ddp.data.preparation import prepare_corpus
from dflash_ddp.data.readers.paths import data_path
from dflash_ddp.reporting.metrics import read_metrics
from dflash_ddp.training.compile_cache import CompileCache

TARGET = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8, "head_dim": 64}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4}
RUN = (
    "recipe=qwen3_8b drafter.layers=2 drafter.block_size=8 data.max_length=384 data.row_tokens=1536 data.holdout=64 "
    "train.rows_per_step=1 train.anchors_per_row=512 train.steps=300 evaluate.prompts=32 evaluate.max_new_tokens=64"
)
VARIANTS = ("seed=0", "train.precision=fp8", "target.precision=fp8", "seed=1")  # The first is the bf16 run.


def measure_precision(settings: Settings, device: torch.device) -> dict[str, Any]:
    """The text is that of data.path, in the tokens of target.name. `seed=1` shows how much is noise."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, runs = Path(scratch), {}
        results: dict[str, Any] = {"target_loss": _train_target(settings, device, folder)}
        for number, variant in enumerate(VARIANTS):
            # A cache each, so that they compile side by side.
            cache = CompileCache(settings.compile).folder.parent / f"precision_{number}"
            paths = {"target.name": folder / "target", "output_dir": folder / str(number), "compile.cache_dir": cache}
            given = overrides({name: str(path) for name, path in paths.items()})
            given += overrides({"data.path": data_path(settings), "device": device.type})
            line = [sys.executable, "-m", "dflash_ddp.train", *RUN.split(), *given, variant]
            runs[variant] = subprocess.Popen(line, stdout=subprocess.DEVNULL)
        failed = [variant for variant, process in runs.items() if process.wait()]
        assert not failed, f"the runs with {failed} failed"
        for number, variant in enumerate(runs):
            run = RunDir(folder / str(number))
            last = read_metrics(run.metrics)[-1]
            results[variant] = {
                "held_out_loss": last["validation_loss"],
                "estimated_acceptance": last["validation_acceptance"],
                "acceptance_length": read_json(run.evaluation)["acceptance_length"],
            }
        return results


def _train_target(settings: Settings, device: torch.device, folder: Path, steps: int = 500) -> float:
    """On all conversations, until their answers are close to its own."""
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = load_tokenizer(settings.target)
    data = replace(settings.data, max_length=384, row_tokens=384, cache_dir=str(folder))
    chats = [torch.from_numpy(ids) for ids, _ in prepare_corpus(replace(settings, data=data), tokenizer).kept()]
    words = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "tie_word_embeddings": True}
    torch.manual_seed(settings.seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", **TARGET, **HEADS, **words)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=steps, pct_start=0.1)
    order = cycle(np.random.default_rng(settings.seed).permutation(len(chats)))
    for _ in range(steps):
        labels = torch.nn.utils.rnn.pad_sequence([chats[i] for i in islice(order, 16)], True, -100)
        labels = torch.nn.functional.pad(labels, (0, -labels.shape[1] % 128), value=-100).to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = model(labels.clamp(min=0), labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        rates.step()
    model.save_pretrained(folder / "target")
    tokenizer.save_pretrained(folder / "target")
    return loss.item()
