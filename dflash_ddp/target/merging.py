"""A target that is a LoRA adapter is merged into its base once. Everything then runs, and serves, the merged copy."""

import os
from dataclasses import replace
from pathlib import Path

import torch

from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import atomic_folder, checksum, digest, wait_for_lock, writing
from dflash_ddp.core.pretrained import ADAPTER, base_of, is_adapter, load_config, load_tokenizer, loading
from dflash_ddp.target.checkpoint_files import fetch, stamp_of, weight_files
from dflash_ddp.target.piecewise import read_piecewise
from dflash_ddp.target.quantized import quantization_of

_COPIED = ("adapter_", "tokenizer", "chat_template", "config.json", "generation_config")


def merged(target: TargetSettings) -> TargetSettings:
    """The target itself, unless it is an adapter's folder."""
    if not is_adapter(target.name):
        return target
    folder, base = Path(target.name).expanduser().resolve(), base_of(target)
    if quantization_of(load_config(base)):
        raise UserError(
            f"The adapter in {folder} cannot be merged into {base.name}, which is quantized. Name the unquantized "
            f"model as base_model_name_or_path in its {ADAPTER}."
        )
    own = {file.name: checksum(file) for file in sorted(folder.iterdir()) if file.name.startswith(_COPIED)}
    home = Path(target.merged_dir or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "dflash_ddp", "merged"))
    copy = home.expanduser().resolve() / f"{folder.name}-{digest([own, stamp_of(weight_files(base))])}"
    if not copy.is_dir():
        with writing(copy, "Set target.merged_dir to a folder that you can write to"):
            copy.parent.mkdir(parents=True, exist_ok=True)
            lock = (copy.parent / ".lock").open("a")
        with lock:
            wait_for_lock(lock)
            if not copy.is_dir():
                log.info(f"Merging the adapter in {folder} with the weights of {base.name}, into {copy}.")
                _merge(target, base, copy)
    return replace(target, name=str(copy), revision=None)


def refuse_adapter_on_the_hub(target: TargetSettings) -> None:
    if not is_adapter(target.name) and fetch(target, ADAPTER):
        raise UserError(f"target.name={target.name} holds an adapter. Download it, and give its folder.")


def _merge(target: TargetSettings, base: TargetSettings, copy: Path) -> None:
    from peft import PeftConfig, PeftModel, load_peft_weights
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig

    with loading(target) as folder:
        adapter, names = PeftConfig.from_pretrained(folder), list(load_peft_weights(folder, device="cpu"))
    # Its names say whether it was trained inside a multimodal wrapper.
    auto_class = AutoModelForImageTextToText if "language_model." in " ".join(names) else AutoModelForCausalLM
    dtype = load_config(base).dtype or torch.float32
    model, report = read_piecewise(auto_class, base, lambda _: {}, dtype=dtype, use_kernels=False)
    try:
        tuned = PeftModel(model, adapter)
        loaded = tuned.load_adapter(folder, "default", torch_device="cpu")
        if unmatched := [*report["missing_keys"], *loaded.missing_keys, *loaded.unexpected_keys]:
            raise ValueError(f"{len(unmatched)} tensors have no counterpart, such as {min(unmatched)}")
        model = tuned.merge_and_unload(safe_merge=True)
    except (ValueError, RuntimeError, AttributeError) as error:
        raise UserError(
            f"The adapter in {folder} does not fit {base.name}: {' '.join(str(error).split())[:300]}. "
            "Merge it yourself, and give the merged model as target.name."
        ) from error
    if fetch(target, "generation_config.json"):
        model.generation_config = GenerationConfig.from_pretrained(folder)
    with atomic_folder(copy) as scratch:
        model.save_pretrained(scratch)
        load_tokenizer(target).save_pretrained(scratch)
        for name in ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"):
            if file := fetch(base, name):  # Engines want them with a multimodal wrapper.
                (scratch / name).write_bytes(file.read_bytes())
