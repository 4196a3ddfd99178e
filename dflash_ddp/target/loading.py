"""Loading the target's weights: the whole model onto this rank's device, or a few of its matrices onto the host.

A target that is a LoRA adapter is merged into its base once. Everything then loads, and serves, the merged copy.
"""

import logging
import os
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.core.console import counted, log
from dflash_ddp.core.devices import Gpu, compute_dtype, free_memory
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import atomic_folder, checksum, digest, wait_for_lock, writing
from dflash_ddp.core.ops import rms_norm
from dflash_ddp.core.pretrained import (
    ADAPTER,
    TargetFacts,
    base_of,
    from_pretrained,
    is_adapter,
    load_config,
    load_tokenizer,
    loading,
)
from dflash_ddp.core.records import Vocabulary
from dflash_ddp.images.processor import FAMILIES as IMAGE_FAMILIES
from dflash_ddp.target.checkpoint_files import (
    MATRIX_NAMES,
    fetch,
    map_tensors,
    quantization_of,
    read_matrix,
    stamp_of,
    weight_files,
)
from dflash_ddp.target.piecewise import KeptInFp8, empty_model, read_piecewise
from dflash_ddp.target.sharding import Sharding
from dflash_ddp.target.taps import decoder_of

_FINAL_NORM = r"((model|language_model|backbone)\.)*(norm|norm_f|final_layernorm|embedding_norm)\.weight"
_NORM_MINUS_ONE = ("gemma2", "gemma3", "qwen3_5", "qwen3_next")  # These families store each norm's weight minus one.
# The files in an adapter's folder that its merged copy depends on have names that start like this.
_ADAPTER_FILES = ("adapter_", "tokenizer", "chat_template", "config.json", "generation_config")


# The whole model.


def load_model(
    target: TargetSettings, device: torch.device, group: ProcessGroup | None = None, for_fast_path: bool = False
) -> Any:
    """Load transformers' own model, frozen.

    If target.gpus is above 1, `group` holds the ranks that share this replica, and all of them must call this.
    """
    if target.gpus > 1 and group is None:
        raise UserError(f"target.gpus={target.gpus} needs that many ranks under torchrun; or set target.gpus=1.")
    check_loadable(target)
    if device.type == "cpu":
        hide_gpu_kernels()
    plain = merged(target)
    dtype = compute_dtype(device)
    quantization = quantization_of(load_config(plain))
    try:
        if group is not None and group.size() > 1:
            model = _read(plain, torch.device("cpu"), dtype, Sharding(device, group)).to(device)
        elif quantization.get("quant_method") == "fp8" and (for_fast_path or _too_large_in_bf16(plain, device)):
            model = _read(plain, device, dtype, KeptInFp8(quantization))
            free_memory()
        else:
            model = _read(plain, device, dtype)
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"target.name={target.name} does not fit on target.gpus={target.gpus} of these GPUs. "
            "Raise target.gpus, or free the memory that other programs hold."
        ) from error
    return model.eval().requires_grad_(False)


def load_tower(target: TargetSettings, device: torch.device) -> Any:
    """Load transformers' model for images and text, frozen, and without its language model and its head."""
    from transformers import AutoModelForImageTextToText

    if device.type == "cpu":
        hide_gpu_kernels()
    source = merged(target)
    if not hasattr(load_config(source), "vision_config"):
        source = base_of(target)  # An adapter of the language model was merged into that alone.
    config = _without_layers(load_config(source), "text_config")
    options = _loading_options(config, torch.device("cpu"), compute_dtype(device))
    with _without_load_report():
        wrapper, report = from_pretrained(
            AutoModelForImageTextToText, source, config=config, output_loading_info=True, **options
        )
    _refuse_unread_tensors(target, report | {"unexpected_keys": []})
    setattr(wrapper.model, language_model_name(wrapper), None)
    wrapper.lm_head = None
    return wrapper.to(device).eval().requires_grad_(False)


def language_model_name(wrapper: Any) -> str:
    return "text_model" if hasattr(wrapper.model, "text_model") else "language_model"


def _without_layers(config: Any, part: str) -> Any:
    """Change a config for images and text, so that one part of its model has no layers to load."""
    sizes = getattr(config, part)
    setattr(sizes, "depth" if hasattr(sizes, "depth") else "num_hidden_layers", 0)
    if hasattr(sizes, "deepstack_visual_indexes"):
        sizes.deepstack_visual_indexes = []
    if config.model_type == "gemma4":
        config.audio_config = None
        if part == "text_config":
            sizes.hidden_size_per_layer_input = 0
    return config


@contextmanager
def _without_load_report() -> Iterator[None]:
    """transformers would list the tensors that we leave out on purpose. We report any others ourselves."""
    logger = logging.getLogger("transformers.modeling_utils")

    def is_not_the_report(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in record.getMessage()

    logger.addFilter(is_not_the_report)
    try:
        yield
    finally:
        logger.removeFilter(is_not_the_report)


def check_loadable(target: TargetSettings) -> None:
    """Refuse, from its config alone, a quantized target that cannot run here.

    We dequantize FP8 and MXFP4. Any other format needs a package with which transformers can run it.
    """
    from transformers.quantizers import AutoHfQuantizer

    quantization = quantization_of(load_config(target))
    if not quantization and fetch(target, "hf_quant_config.json"):
        quantization = {"quant_method": "modelopt"}
    if not quantization or quantization.get("quant_method") in ("fp8", "mxfp4"):
        return
    try:
        AutoHfQuantizer.from_config(quantization, pre_quantized=True).validate_environment(device_map={"": 0})
    except (ImportError, ValueError, RuntimeError) as error:
        raise UserError(
            f"target.name={target.name} is quantized with {quantization.get('quant_method')}, which transformers "
            "cannot run here. Let vLLM run it: launch/vllm.sh starts the servers and sets features.url. To generate "
            "answers, set regenerate.engine=vllm."
        ) from error


def weight_bytes(target: TargetSettings, layers: int | None = None, in_fp8: bool = False) -> int:
    """Return the least memory that one rank needs for the whole model's weights, or for its first `layers` alone."""
    config = load_config(target)
    target = base_of(target)
    method = quantization_of(config).get("quant_method")
    if in_fp8 or (method == "fp8" and target.gpus == 1):
        bits = 8
    elif method in (None, "fp8", "mxfp4"):
        bits = 16
    else:
        bits = 2  # Another package's format may be packed this tightly.
    model = empty_model(_auto_class(target, config), target)
    layer_parameters = sum(each.numel() for each in decoder_of(model).layers[:layers].parameters())
    layer_bytes = layer_parameters * bits // 8 // target.gpus
    if layers:
        return layer_bytes
    return layer_bytes + 2 * (model.num_parameters() - layer_parameters)


def empty_decoder(target: TargetSettings) -> Any:
    """Return the decoder's modules and shapes as a GPU would hold them, with no weights."""
    model = empty_model(_auto_class(base_of(target), load_config(target)), base_of(target))
    return decoder_of(model).to(torch.bfloat16)


def hide_gpu_kernels() -> None:
    """Keep transformers from importing these packages for a hybrid model, since it would call them on CPU tensors."""
    for package in ("fla", "causal_conv1d"):
        sys.modules.setdefault(package, None)  # type: ignore[arg-type]


def vocabulary_of(model: Any, facts: TargetFacts) -> Vocabulary:
    embedding = model.get_input_embeddings().weight.detach()
    head = model.get_output_embeddings().weight.detach()
    return Vocabulary(embedding, head, facts.embedding_scale, facts.logit_scale, facts.logit_cap)


def _too_large_in_bf16(target: TargetSettings, device: torch.device) -> bool:
    if device.type != "cuda" or 2 * weight_bytes(target) < 0.9 * Gpu.of(device).memory:
        return False
    log.warning("The target fits this GPU only in FP8, so each matrix is dequantized at every use, which is slow.")
    return True


def _auto_class(target: TargetSettings, config: Any) -> Any:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

    has_text_only_class = config.get_text_config() is config or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    return AutoModelForCausalLM if has_text_only_class or target.trust_remote_code else AutoModelForImageTextToText


def _read(
    target: TargetSettings, device: torch.device, dtype: torch.dtype, shrinker: Sharding | KeptInFp8 | None = None
) -> Any:
    config = load_config(target)
    auto_class = _auto_class(target, config)
    options = _loading_options(config, device, dtype)
    if shrinker:
        model, report = read_piecewise(auto_class, target, shrinker.keeping, **options)
        shrinker.finish()
    elif config.model_type in IMAGE_FAMILIES and not config.model_type.startswith("qwen3_5"):
        # These have no class for text alone. `load_tower` loads the tower if an image comes.
        options["config"] = _without_layers(config, "vision_config") if config.vision_config else config
        with _without_load_report():
            model, report = from_pretrained(auto_class, target, output_loading_info=True, **options)
    else:
        model, report = from_pretrained(auto_class, target, output_loading_info=True, **options)
    _refuse_unread_tensors(target, report)
    # Newer releases may copy each token's experts in order to save kernel launches, which our CUDA graphs save anyway.
    text_config = model.config.get_text_config()
    if text_config._experts_implementation == "auto":
        text_config._experts_implementation = "grouped_mm"
    stays_quantized = isinstance(shrinker, KeptInFp8) or getattr(model, "is_quantized", False)
    if dtype == torch.float32 and not stays_quantized:
        return model.float()  # MXFP4 is dequantized to bf16, whatever dtype was asked for.
    return model


def _loading_options(config: Any, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    from transformers import FineGrainedFP8Config, Mxfp4Config

    options: dict[str, Any] = {
        "dtype": dtype,
        "device_map": {"": device},
        "ignore_mismatched_sizes": True,  # We report those ourselves.
        "use_kernels": False,  # Newer releases would download kernels from the hub, and run them unasked.
    }
    # Published FP8 and MXFP4 weights are dequantized as they load, which works on any GPU and needs no kernel.
    method = quantization_of(config).get("quant_method")
    if method == "fp8":
        options["quantization_config"] = FineGrainedFP8Config(dequantize=True)
    elif method == "mxfp4":
        options["quantization_config"] = Mxfp4Config(dequantize=True)
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # The default, SDPA, leaves out the cap that serving engines apply.
    return options


def _refuse_unread_tensors(target: TargetSettings, report: dict[str, Any]) -> None:
    """transformers fills missing tensors at random, and drops the scales of a format that it does not know."""
    unread = set(report["missing_keys"])
    unread |= {name for name, *_ in report["mismatched_keys"]}
    unread |= {name for name in report["unexpected_keys"] if name.endswith((".weight_scale", ".weight_scale_inv"))}
    if unread:
        raise UserError(
            f"The weights of target.name={target.name} do not match its config.json: "
            f"{counted(len(unread), 'tensor is', 'tensors are')} missing, misshapen or quantized in an unknown way, "
            f"such as {min(unread)}. Use the original checkpoint."
        )


# Parts of the model, which are read from its files without building it.


class FinalNorm(NamedTuple):
    weight: Tensor
    eps: float

    def __call__(self, hidden: Tensor) -> Tensor:
        return rms_norm(hidden, self.weight.to(hidden.device), self.eps)


def read_vocabulary(target: TargetSettings, facts: TargetFacts) -> Vocabulary:
    """Read the embedding and the head. Families have various names for them, so they are found by their shape."""
    stored = _all_tensors(target)
    matrices = {}
    for name, tensor in stored.items():
        module, _, kind = name.rpartition(".")
        is_in_a_layer = {"layers", "mtp"} & set(name.split("."))  # Multi-token prediction may have copies of its own.
        if is_in_a_layer or facts.vocab_size not in tensor.shape:
            continue
        matrix = read_matrix(stored, module) if kind in (*MATRIX_NAMES, "scales") else tensor
        if matrix.shape == (facts.vocab_size, facts.hidden_size):
            matrices[module] = matrix
    if len(matrices) not in (1, 2):
        raise UserError(
            f"target.name={target.name} stores {len(matrices)} matrices of {facts.vocab_size} by {facts.hidden_size}, "
            "where an embedding and perhaps a head were expected. docs/targets.md lists the families that work."
        )
    embedding_first = sorted(matrices, key=_sounds_like_a_head)
    embedding = matrices[embedding_first[0]]
    head = matrices[embedding_first[-1]]  # A tied head is stored only once, as the embedding.
    return Vocabulary(embedding, head, facts.embedding_scale, facts.logit_scale, facts.logit_cap)


def _sounds_like_a_head(module: str) -> bool:
    return "head" in module or not ("embed" in module or "wte" in module)


def read_final_norm(target: TargetSettings) -> FinalNorm:
    config = load_config(target).get_text_config()
    found = [tensor for name, tensor in _all_tensors(target).items() if re.fullmatch(_FINAL_NORM, name)]
    eps = getattr(config, "rms_norm_eps", None) or getattr(config, "norm_eps", None)
    if len(found) != 1 or not eps:
        raise UserError(
            f"target.name={target.name} does not end in an RMS norm as Llama does, so features.url cannot supply its "
            "last hidden state. docs/targets.md lists the families that work."
        )
    weight = found[0].to(torch.float32, copy=True)
    if config.model_type.startswith(_NORM_MINUS_ONE):
        weight += 1
    return FinalNorm(weight, eps)


def read_layer(target: TargetSettings, index: int, names: Collection[str]) -> dict[str, Tensor]:
    """Read those of a layer's weights that have these names within the layer, such as "mlp.up_proj.weight"."""
    stored = _all_tensors(target)
    found = {}
    for name in stored:
        module, _, kind = name.rpartition(".")
        prefix, _, name_in_layer = f"{module}.weight".partition(f"layers.{index}.")
        is_text_model = not re.search("vis|audio|mtp", prefix)  # Those other parts have numbered layers too.
        if kind in MATRIX_NAMES and name_in_layer in names and is_text_model:
            found[name_in_layer] = read_matrix(stored, module)
    return found


def _all_tensors(target: TargetSettings) -> dict[str, Tensor]:
    """Map all files at once, since a matrix's scales may lie in another file."""
    target = merged(target)
    tensors: dict[str, Tensor] = {}
    for file in weight_files(target):
        tensors |= map_tensors(target, file)
    return tensors


# Adapters.


def merged(target: TargetSettings) -> TargetSettings:
    """Return the target itself, or for an adapter its merged copy, which is made if it does not exist yet."""
    if not is_adapter(target.name):
        return target
    folder = Path(target.name).expanduser().resolve()
    base = base_of(target)
    if quantization_of(load_config(base)):
        raise UserError(
            f"The adapter in {folder} cannot be merged into {base.name}, which is quantized. Name the unquantized "
            f"model as base_model_name_or_path in its {ADAPTER}."
        )
    checksums = {file.name: checksum(file) for file in sorted(folder.iterdir()) if file.name.startswith(_ADAPTER_FILES)}
    version = digest([checksums, stamp_of(weight_files(base))])
    home = Path(target.merged_dir or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "dflash_ddp", "merged"))
    copy = home.expanduser().resolve() / f"{folder.name}-{version}"
    if not copy.is_dir():
        with writing(copy, "Set target.merged_dir to a folder that you can write to"):
            copy.parent.mkdir(parents=True, exist_ok=True)
            lock = (copy.parent / ".lock").open("a")
        with lock:
            wait_for_lock(lock)
            if not copy.is_dir():  # Another process may have made it while we waited.
                log.info(f"Merging the adapter in {folder} with the weights of {base.name}, into {copy}.")
                _merge(target, base, copy)
    return replace(target, name=str(copy), revision=None)


def _merge(target: TargetSettings, base: TargetSettings, copy: Path) -> None:
    from peft import PeftConfig, PeftModel, load_peft_weights
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig

    with loading(target) as folder:
        adapter = PeftConfig.from_pretrained(folder)
        names = list(load_peft_weights(folder, device="cpu"))
    trained_in_multimodal_wrapper = any("language_model." in name for name in names)
    auto_class = AutoModelForImageTextToText if trained_in_multimodal_wrapper else AutoModelForCausalLM
    dtype = load_config(base).dtype or torch.float32
    model, report = read_piecewise(auto_class, base, lambda _: {}, dtype=dtype, use_kernels=False)
    try:
        tuned = PeftModel(model, adapter)
        loaded = tuned.load_adapter(folder, "default", torch_device="cpu")
        unmatched = [*report["missing_keys"], *loaded.missing_keys, *loaded.unexpected_keys]
        if unmatched:
            count = counted(len(unmatched), "tensor has", "tensors have")
            raise ValueError(f"{count} no counterpart, such as {min(unmatched)}")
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
        # Engines need these files to load a model with a multimodal wrapper.
        for name in ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"):
            file = fetch(base, name)
            if file:
                (scratch / name).write_bytes(file.read_bytes())
