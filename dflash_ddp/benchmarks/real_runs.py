"""Benchmarks that run the real commands: `capture` and `train` on a small GPU's budget, and training in FP8."""

import json
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dflash_ddp.benchmarks.timing import peak_gib, reset_peak
from dflash_ddp.benchmarks.workloads import WORKLOADS
from dflash_ddp.config import Settings
from dflash_ddp.core.command_lines import overrides
from dflash_ddp.core.compile_cache import CompileCache
from dflash_ddp.core.devices import Gpu
from dflash_ddp.core.files import read_json
from dflash_ddp.core.pretrained import load_tokenizer
from dflash_ddp.core.run_dir import RunDir
from dflash_ddp.data.preparation import prepare_corpus
from dflash_ddp.data.readers.paths import data_path
from dflash_ddp.planning.auto import auto_values
from dflash_ddp.reporting.metrics import read_metrics
from dflash_ddp.stages.capture import capture
from dflash_ddp.stages.pipeline import train
from dflash_ddp.training.models import random_model

SMALL_GPU = Gpu((8, 9), int(23.5 * 2**30))
STORED_CONVERSATIONS = 48
STORED_LENGTH = 1024

SMALL_TARGET = {
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 8,
    "head_dim": 64,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "tie_word_embeddings": True,
}
PRECISION_RUN = (
    "recipe=qwen3_8b drafter.layers=2 drafter.block_size=8 data.max_length=384 data.row_tokens=1536 data.holdout=64 "
    "train.rows_per_step=1 train.anchors_per_row=512 train.steps=300 evaluate.prompts=32 evaluate.max_new_tokens=64"
)
# The first variant is the run in bf16, and the last shows how much of a difference is noise.
PRECISION_VARIANTS = ("seed=0", "train.precision=fp8", "target.precision=fp8", "seed=1")


def measure_two_stages(given: Settings, device: torch.device) -> dict[str, Any]:
    """Runs `capture` and then `train` at Qwen3-8B's shape, with the choices of recipe=auto for a 24 GB GPU.

    It needs 60 GB in the temporary folder. The hidden states are still in the page cache when training reads them.
    """
    config = WORKLOADS["8b"].config()
    with tempfile.TemporaryDirectory() as scratch:
        settings = Settings(recipe="auto", output_dir=f"{scratch}/run", compile=given.compile)
        settings = settings.with_values(auto_values(settings, (), config, SMALL_GPU))
        changes = {
            "target.name": f"{scratch}/target",
            "target.fp8_tolerance": None,  # Random layers amplify FP8's rounding.
            "data.path": f"{scratch}/ids.jsonl",
            "data.holdout": 0,
            "features.path": f"{scratch}/h",
            "train.steps": 10,
            "validation.every": 0,
            "checkpoint.keep": 1,
            "evaluate.prompts": 0,
        }
        settings = settings.with_values(changes)
        write_random_target(settings.target.name, config, device)
        _write_random_conversations(Path(settings.data.path))

        results: dict[str, Any] = {"row_tokens": settings.data.row_tokens, "anchors": settings.train.anchors_per_row}
        reset_peak()
        capture(settings)
        results["capture_peak_gib"] = peak_gib()
        reset_peak()
        train(settings)
        results["train_peak_gib"] = peak_gib()
        steady_steps = read_metrics(settings.run_dir.metrics)[2:]
    results["drafter_wait"] = statistics.fmean(step["drafter_wait"] for step in steady_steps)
    results["tokens_per_second"] = steady_steps[-1]["tokens_per_second"]
    return results


def write_random_target(folder: str, config: Any, device: torch.device) -> None:
    """Writes a model with random weights, and a tokenizer that has one token for each ASCII character."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    random_model(config, config.num_hidden_layers, device).save_pretrained(folder)
    characters = Tokenizer(models.BPE({chr(code): code for code in range(128)}, []))
    template = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}\0{% endfor %}"
    template += "{{ 'assistant: ' if add_generation_prompt }}"
    PreTrainedTokenizerFast(tokenizer_object=characters, eos_token="\0", chat_template=template).save_pretrained(folder)


def _write_random_conversations(path: Path) -> None:
    conversations = np.random.default_rng(0).integers(128, size=(STORED_CONVERSATIONS, STORED_LENGTH)).tolist()
    loss_mask = [0] + [1] * (STORED_LENGTH - 1)
    path.write_text("".join(json.dumps({"input_ids": ids, "loss_mask": loss_mask}) + "\n" for ids in conversations))


def measure_precision(settings: Settings, device: torch.device) -> dict[str, Any]:
    """Measures whether FP8 costs a drafter any quality, for a small target that is trained first.

    The text is that of data.path, and the tokenizer is that of target.name.
    """
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        results: dict[str, Any] = {"target_loss": _train_small_target(settings, device, folder)}
        processes = {}
        for number, variant in enumerate(PRECISION_VARIANTS):
            values = {
                "target.name": str(folder / "target"),
                "output_dir": str(folder / str(number)),
                # Each run has its own cache, so that they can compile side by side.
                "compile.cache_dir": str(CompileCache(settings.compile).folder.parent / f"precision_{number}"),
                "data.path": data_path(settings),
                "device": device.type,
            }
            command = [sys.executable, "-m", "dflash_ddp.train", *PRECISION_RUN.split(), *overrides(values), variant]
            processes[variant] = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        failed = [variant for variant, process in processes.items() if process.wait()]
        assert not failed, f"the runs with {failed} failed"
        for number, variant in enumerate(PRECISION_VARIANTS):
            run = RunDir(folder / str(number))
            last_step = read_metrics(run.metrics)[-1]
            results[variant] = {
                "held_out_loss": last_step["validation_loss"],
                "estimated_acceptance": last_step["validation_acceptance"],
                "acceptance_length": read_json(run.evaluation)["acceptance_length"],
            }
        return results


def _train_small_target(settings: Settings, device: torch.device, folder: Path, steps: int = 500) -> float:
    """Trains a target on all conversations, until their answers are close to its own. Returns its last loss."""
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = load_tokenizer(settings.target)
    data = replace(settings.data, max_length=384, row_tokens=384, cache_dir=str(folder))
    corpus = prepare_corpus(replace(settings, data=data), tokenizer)
    conversations = [torch.from_numpy(token_ids) for token_ids, _ in corpus.kept()]
    torch.manual_seed(settings.seed)
    config = AutoConfig.for_model(
        "qwen3", **SMALL_TARGET, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id
    )
    model = AutoModelForCausalLM.from_config(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=steps, pct_start=0.1)
    order = cycle(np.random.default_rng(settings.seed).permutation(len(conversations)))
    for _ in range(steps):
        batch = [conversations[index] for index in islice(order, 16)]
        labels = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_value=-100)
        labels = torch.nn.functional.pad(labels, (0, -labels.shape[1] % 128), value=-100).to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = model(labels.clamp(min=0), labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    model.save_pretrained(folder / "target")
    tokenizer.save_pretrained(folder / "target")
    return loss.item()
